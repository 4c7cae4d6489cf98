"""Finding the layers and parameters that a module holds in plain lists, tuples and dicts."""

from collections.abc import Iterator
from typing import Any


def contents(name: str, container: Any, kind: type) -> Iterator[tuple[str, Any]]:
    """Everything of this kind in `container`, at any depth, with its dotted name."""
    for key, value in container.items() if isinstance(container, dict) else enumerate(container):
        if isinstance(value, kind):
            yield f"{name}.{key}", value
        elif isinstance(value, list | tuple | dict):
            yield from contents(f"{name}.{key}", value, kind)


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
