"""Walking through nested lists, tuples and dicts."""

import copy
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

Path = tuple[Any, ...]  # the keys and positions that lead to a value


def leaves(tree: Any, is_leaf: Callable[[Any], bool] | None = None, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each value in `tree` that is no container, or that passes `is_leaf`, with its path."""
    if not isinstance(tree, list | tuple | deque | dict) or (is_leaf and is_leaf(tree)):
        yield path, tree
        return
    for key, item in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield from leaves(item, is_leaf, (*path, key))


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """New containers of the same types, with `function(leaf)` in place of each leaf."""
    if isinstance(tree, dict):
        twin = copy.copy(tree)
        twin.update({key: map_leaves(function, item) for key, item in tree.items()})
        return twin
    if isinstance(tree, deque):
        return deque((map_leaves(function, item) for item in tree), tree.maxlen)
    if isinstance(tree, list | tuple):
        return getattr(tree, "_make", type(tree))([map_leaves(function, item) for item in tree])  # a named tuple's
    return function(tree)
