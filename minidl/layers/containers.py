"""Modules that hold other modules, or parameters."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from minidl.layers.module import Module
from minidl.layers.parameter import Parameter
from minidl.tensor import Tensor


class ModuleList(Module):
    """A list of modules, named "0", "1", and so on."""

    def __init__(self, modules: Iterable[Module] = ()) -> None:
        self.extend(modules)

    def _names(self) -> list[str]:
        return [name for name, value in vars(self).items() if isinstance(value, Module)]

    def append(self, module: Module) -> Self:
        number = len(self)
        while hasattr(self, str(number)):  # a slice keeps its modules' old names
            number += 1
        self.add_module(str(number), module)
        return self

    def insert(self, index: int, module: Module) -> Self:
        modules = list(self.append(module))
        modules.insert(index if index >= 0 else index - 1, modules[-1])
        return self._renumbered(modules[:-1])

    def _renumbered(self, modules: list[Module]) -> Self:
        for name in self._names():
            delattr(self, name)
        return self.extend(modules)

    def __delitem__(self, index: int | slice) -> None:
        modules = list(self)
        del modules[index]
        self._renumbered(modules)

    def __iadd__(self, modules: Iterable[Module]) -> Self:
        return self.extend(modules)

    def extend(self, modules: Iterable[Module]) -> Self:
        for module in list(modules):
            self.append(module)
        return self

    def __len__(self) -> int:
        return len(self._names())

    def __iter__(self) -> Iterator[Module]:
        return iter([value for value in vars(self).values() if isinstance(value, Module)])

    def __getitem__(self, index: int | slice) -> Any:
        return ModuleList(list(self)[index]) if isinstance(index, slice) else list(self)[index]

    def __setitem__(self, index: int, module: Module) -> None:
        self.add_module(self._names()[index], module)


class Sequential(ModuleList):
    """Feeds each module's output to the next. Takes the modules, or one dict of them by name."""

    def __init__(self, *modules: Any) -> None:
        named = modules[0].items() if len(modules) == 1 and isinstance(modules[0], Mapping) else enumerate(modules)
        for name, module in named:
            self.add_module(str(name), module)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return Sequential({name: getattr(self, name) for name in self._names()[index]})
        return super().__getitem__(index)

    def forward(self, x: Any) -> Any:
        for layer in self:
            x = layer(x)
        return x


class ModuleDict(Module):
    """Modules by name."""

    def __init__(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]] = ()) -> None:
        for name, module in dict(modules).items():
            self[name] = module

    def __setitem__(self, name: str, module: Module) -> None:
        if hasattr(self, name) and name not in self:
            raise ValueError(f"{name!r} is an attribute of ModuleDict; choose another key")
        self.add_module(name, module)

    def __getitem__(self, name: str) -> Any:
        return dict(self.items())[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __len__(self) -> int:
        return len(self.items())

    def items(self) -> list[tuple[str, Module]]:
        return self._members(Module)

    def keys(self) -> list[str]:
        return [name for name, _ in self.items()]

    def values(self) -> list[Module]:
        return [module for _, module in self.items()]


class ParameterList(Module):
    """A list of parameters, named "0", "1", and so on."""

    def __init__(self, values: Iterable[Tensor] = ()) -> None:
        for value in values:
            self.append(value)

    def append(self, value: Tensor) -> Self:
        setattr(self, str(len(self)), value if isinstance(value, Parameter) else Parameter(value))
        return self

    def __iter__(self) -> Iterator[Parameter]:
        return (parameter for _, parameter in self._members(Parameter))

    def __len__(self) -> int:
        return len(self._members(Parameter))

    def __getitem__(self, index: int) -> Parameter:
        return [*self][index]
