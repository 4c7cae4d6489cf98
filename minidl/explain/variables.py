"""Calling tensors and layers what the program calls them."""

import inspect
import itertools
import sys
import weakref
from types import FrameType


def variables(frame: FrameType, kind: type) -> dict[int, str]:
    """By its id, the name of each object of this kind that the frame's code sees as a variable."""
    local = frame.f_locals
    named = itertools.chain(list(frame.f_globals.items()), list(local.items()))
    found = {id(x): name for name, x in reversed([*named]) if issubclass(type(x), kind) and name[:1].isalpha()}
    if sys.version_info < (3, 13) and frame.f_code.co_flags & inspect.CO_OPTIMIZED and sys.gettrace() is None:
        local.clear()  # it is a copy that would keep tensors alive, and that only a debugger writes back
    return found


class Labels:
    """No two tensors get one label. After `h = f(h)`, there are h and h_2."""

    def __init__(self) -> None:
        self.owners: dict[str, weakref.ref[object]] = {}
        self._counts: dict[str, int] = {}

    def claim(self, name: str, owner: object) -> str:
        label = name
        while label in self.owners and not (label == name and self.owners[name]() is owner):
            self._counts[name] = self._counts.get(name, 1) + 1
            label = f"{name}_{self._counts[name]}"
        self.owners[label] = weakref.ref(owner)
        return label
