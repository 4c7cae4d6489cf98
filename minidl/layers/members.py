"""A module's members: one name for each, although it may be reached in several ways, and views of them by kind."""

from collections.abc import Callable, Iterator, MutableMapping
from typing import Any


def directly_held(holder: Any) -> set[int]:
    """The ids of all that can be reached from `holder` through the attributes of modules alone."""
    held, frontier = {id(holder)}, [holder]
    while frontier:
        for value in vars(frontier.pop()).values():
            if hasattr(type(value), "named_children") and id(value) not in held:
                frontier.append(value)
            held.add(id(value))
    return held


def once_each(pairs: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """The pairs of a name and an object, without the later names of an object."""
    seen = set()
    for name, value in pairs:
        if id(value) not in seen:
            seen.add(id(value))
            yield name, value


class MemberView(MutableMapping[str, Any]):
    """Those of a module's attributes that pass `belongs`, as a dict. A write to it changes the module."""

    def __init__(self, module: Any, belongs: Callable[[str, Any], bool], register: Callable[[str, Any], None]) -> None:
        self._module, self._belongs, self._register = module, belongs, register

    def __getitem__(self, name: str) -> Any:
        if not self._belongs(name, value := vars(self._module)[name]):
            raise KeyError(name)
        return value

    def __setitem__(self, name: str, value: Any) -> None:
        self._register(name, value)

    def __delitem__(self, name: str) -> None:
        if name not in self:
            raise KeyError(name)
        delattr(self._module, name)

    def __iter__(self) -> Iterator[str]:
        return iter([name for name, value in vars(self._module).items() if self._belongs(name, value)])

    def __reversed__(self) -> Iterator[str]:
        return reversed(list(self))

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __repr__(self) -> str:
        return repr(dict(self))
