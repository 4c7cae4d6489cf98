"""`torch.autograd.profiler`: the host's time in each op."""

import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Self

from minidl.explain.table import aligned
from minidl.tensor.modes import OpSettings, Watcher, watchers


class profile(Watcher):
    """It times the ops of its `with` block, one by one and uncompiled."""

    def __init__(self, enabled: bool = True, **hints: Any) -> None:
        self._starts: list[float] = []
        self._seconds: dict[str, list[float]] = defaultdict(list)

    def __enter__(self) -> Self:
        self._token = watchers.set((*watchers.get(), self))
        return self

    def __exit__(self, *_: object) -> None:
        watchers.reset(self._token)

    def stand_in(self, op: Any, inputs: Sequence[Any], settings: OpSettings) -> None:
        self._starts.append(time.perf_counter())

    def computed(self, op: Any, inputs: Sequence[Any], settings: OpSettings, outputs: list[Any]) -> None:
        self._seconds[op.name].append(time.perf_counter() - self._starts.pop())

    def key_averages(self) -> Self:
        return self

    def table(self, sort_by: str | None = None, row_limit: int = 100) -> str:
        """A row for each op. Whatever `sort_by` says, the one that took longest comes first."""
        ranked = sorted(self._seconds.items(), key=lambda each: -sum(each[1]))[: row_limit if row_limit > 0 else None]
        rows = [[name, f"{1e3 * sum(times):.3f}", str(len(times))] for name, times in ranked]
        return "\n".join(aligned([["op", "total ms", "calls"], *rows]))

    __str__ = table
