"""Makes the modules `torch`, `torch.nn` and so on. Each only looks its names up in the homes that `table` gives it."""

import importlib
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from minidl.compat.torch_names.absent import MANUAL
from minidl.compat.torch_names.spellings import with_out
from minidl.compat.torch_names.table import HOMES

PACKAGES = ("torch", "torchvision")


def _missing(name: str) -> str:
    return f"minidl has no {name}, and it stands in for PyTorch here. {MANUAL}"


class Finder:
    """For `sys.meta_path`. It answers for all of both packages, so that no part of the real ones gets mixed in."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name in HOMES:
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        if name.partition(".")[0] in PACKAGES:
            raise ModuleNotFoundError(_missing(name))  # given a `name`, `from ... import` would drop the message
        return None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Module(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        homes = HOMES[module.__name__]
        module._homes = [importlib.import_module(home) if isinstance(home, str) else home for home in homes]  # type: ignore[attr-defined]


class _Module(ModuleType):
    _homes: list[Any] = []  # noqa: RUF012

    def __getattr__(self, name: str) -> Any:
        if name == "__all__":
            return [each for each in dir(self) if not each.startswith("_")]
        if (full_name := f"{self.__name__}.{name}") in HOMES:
            return importlib.import_module(full_name)
        for home in self._homes:
            if _offers(home, name):
                found = getattr(home, name)
                is_op = self.__name__ == "torch" and getattr(found, "__module__", "").startswith("minidl.ops.")
                return with_out(found) if is_op and callable(found) else found
        raise AttributeError(_missing(full_name))

    def __setattr__(self, name: str, value: Any) -> None:
        """A setting such as `cudnn.allow_tf32` goes to the property behind it."""
        owners = [home for home in self._homes if isinstance(getattr(type(home), name, None), property)]
        if owners:
            setattr(owners[0], name, value)
        else:
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        parts = [each.rpartition(".") for each in HOMES if each != "torch.utils.tensorboard"]  # which may not import
        inner = [name for parent, _, name in parts if parent == self.__name__]
        return sorted(
            {*vars(self), *inner, *(name for home in self._homes for name in dir(home) if _offers(home, name))}
        )


def _offers(home: Any, name: str) -> bool:
    """Not what a home has as any Python object does, and not minidl's own modules, which differ from PyTorch's."""
    if name.startswith("__") and name != "__version__":
        return False
    if isinstance(home, ModuleType):
        return name in vars(home) and not isinstance(vars(home)[name], ModuleType)
    return hasattr(home, name)
