"""Names that code imports whether or not it uses them. Each can be imported, and refuses when it is called."""

from types import SimpleNamespace
from typing import Any, NoReturn

MANUAL = "docs/pytorch.md in minidl's manual says what it has of PyTorch."
NO_COMPILED_CODE = "it cannot run C++ or CUDA extensions. Use the layer's version in plain tensor ops, if it has one."


def refusing(name: str, reason: str = MANUAL) -> type:
    """A class, so that `isinstance(model, DistributedDataParallel)` has an answer."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"minidl has no {name}: {reason}")

    return type(name.rpartition(".")[2], (), {"__init__": refuse})


def lacking(names: str) -> SimpleNamespace:
    return SimpleNamespace(**{name: refusing(name) for name in names.split()})


class Refusing:
    """A module in which every name is such a one, but for the `answers`."""

    def __init__(self, name: str, reason: str = MANUAL, /, **answers: Any) -> None:
        vars(self).update(answers, _name=name, _reason=reason)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        vars(self)[name] = refusing(f"{self._name}.{name}", self._reason)
        return vars(self)[name]
