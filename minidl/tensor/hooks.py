"""Hooks on tensors and modules live in dicts, and come with a handle that removes them."""

import itertools
from collections.abc import Callable
from typing import Any

_keys = itertools.count()


class Handle:
    """Adds a hook. `remove()`, or the end of a `with` block, takes it away again."""

    def __init__(self, hooks: dict[int, Any], hook: Callable[..., Any]) -> None:
        self._hooks, self._key = hooks, next(_keys)
        hooks[self._key] = hook

    def remove(self) -> None:
        self._hooks.pop(self._key, None)

    def __enter__(self) -> "Handle":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()
