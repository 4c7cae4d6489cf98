"""Giving each layer and parameter one name, although a module may reach it in several ways."""

from collections.abc import Iterator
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
