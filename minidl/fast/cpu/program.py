"""A Program is a table of kernel calls over planned memory. One call from Python runs all of it."""

import array
import bisect
import contextvars
import functools
import math
import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from minidl.backend import seam
from minidl.backend.threads import compiling, get_num_threads
from minidl.fast.cpu import buffers
from minidl.fast.cpu.kernels import kernel
from minidl.fast.cpu.language import WORDS, View, loop
from minidl.fast.cpu.layout import copied
from minidl.fast.cpu.planned import Address, Launch, Memory, Planned, empty, given, recording
from minidl.fast.cpu.team import code_of, row_of, run_table
from minidl.tensor.places import dense

T = TypeVar("T")
_BYTE = np.dtype(np.uint8)
_scratch = threading.local()  # all programs of a thread share one block, which is therefore often in the cache
seam.memory_releasers.append(lambda: vars(_scratch).clear())


@kernel
def _fill_in_addresses() -> None:
    """A Program's first call. The table ends with the ids of its arrays, whose addresses this adds to the offsets."""
    pairs, count, table = View.at(WORDS[0], "i64"), WORDS[1], WORDS.seen_as([0], [1], -4)
    for i in loop(count):
        table[pairs[2 * i]] += View.of_object(table[pairs[2 * i + 1]]).address()


class Program:
    """Call it with an array for each of `inputs`, to get one for each of `outputs`. All other memory is scratch."""

    def __init__(
        self,
        launches: Sequence[Launch],
        inputs: Sequence[Planned],
        outputs: Sequence[Planned],
        spent: Memory | None = None,
    ) -> None:
        """`spent` is an input from `in_one_block`, whose parts may serve as scratch once they have been read."""
        numbers = {x.memory: i for i, x in enumerate([*inputs, *outputs])}
        homes, self.scratch_size = _homes(launches, numbers, spent)
        table: list[Any] = [0, *row_of(code_of(_fill_in_addresses), 1, [0, 0])]
        owners: dict[int, int] = {}  # for each address in the table, the number of its array
        for launch in launches:
            start = len(table)
            table += row_of(*launch)
            for place in [i for i in range(start, len(table)) if type(table[i]) is Address]:
                own, offset = table[place]
                memory, inside = homes.get(own) or own.inside or (own, 0)
                owners[place], table[place] = numbers.get(memory, len(inputs) + len(outputs)), offset + inside
        self._pairs = array.array("q", [n for place, owner in owners.items() for n in (place, len(table) + 1 + owner)])
        table[4:6] = self._pairs.buffer_info()[0], len(owners)
        self._table = array.array("q", [*table, 0])
        self._most_parts = max([launch.parts for launch in launches], default=1)
        self._outputs = [buffers.maker(x.shape, x.dtype, None if x.flags.c_contiguous else x.strides) for x in outputs]

    def __call__(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        outputs = [make() for make in self._outputs]
        if len(block := getattr(_scratch, "block", b"")) <= self.scratch_size:
            _scratch.block = block = b""  # so that the old one goes first
            block = np.empty(self.scratch_size + 65, _BYTE)
            _scratch.block = block = block[-block.ctypes.data % 64 :]
        table = self._table + array.array("q", map(id, [*arrays, *outputs, block]))
        run_table(table, self._most_parts)
        return outputs


def _room_for(memory: Memory) -> int:
    """Whole cache lines, and a few more, so that large arrays that are read side by side fall in different sets."""
    return -(-memory.size // 64) * 64 + 320 * (memory.size >= 4096)


def _homes(
    launches: Sequence[Launch], others: Collection[Memory], spent: Memory | None
) -> tuple[dict[Memory, Address], int]:
    """Where each scratch block lies, and how much room they need. One takes the place of another that is done with."""
    uses = [[memory for memory in dict.fromkeys(each.memories()) if memory not in others] for each in launches]
    last_uses = {memory: turn for turn, memories in enumerate(uses) for memory in memories}
    homes, room = dict[Memory, Address](), Memory(0)
    edges: dict[Any, list[Any]] = {spent: [], room: [0, math.inf]}  # the start and stop of each gap, in turn
    for turn, memories in enumerate(uses):
        for memory in memories:
            if memory not in homes and not memory.inside:
                size = _room_for(memory)
                gaps = ((block, *own[i : i + 2]) for block, own in edges.items() for i in range(0, len(own), 2))
                homes[memory] = block, start = next(
                    Address(b, start) for b, start, stop in gaps if stop - start >= size
                )
                room.size = max(room.size, start + size) if block is room else room.size
                _toggle(edges[block], start, size)
        for memory in memories:
            block, start = homes.get(memory) or memory.inside  # type: ignore[misc]
            if last_uses[memory] == turn and block in edges:
                _toggle(edges[block], start, _room_for(memory))
    return homes, room.size


def _toggle(edges: list[int], start: int, length: int) -> None:
    """Take a range out of the gaps, or give it back."""
    for edge in (start, start + length):
        i = bisect.bisect_left(edges, edge)
        if edges[i : i + 1] == [edge]:
            del edges[i]
        else:
            edges.insert(i, edge)


def recorded(work: Callable[[], T]) -> tuple[T, list[Launch]]:
    """The result of `work()` and its launches. It runs away from the caller's modes and watchers."""
    context, launches = contextvars.Context(), list[Launch]()
    context.run(recording.set, launches)
    with compiling:
        return context.run(work), launches


def memories_of(launches: Iterable[Launch]) -> list[Memory]:
    return list(dict.fromkeys(memory for launch in launches for memory in launch.memories()))


def in_one_block(memories: Iterable[Memory]) -> Planned:
    """An array that holds all these, so that one Program can hand them on to another."""
    block = empty(0, dtype=_BYTE).memory
    for memory in memories:
        memory.inside = Address(block, block.size)
        block.size += _room_for(memory)
    return Planned(block, dense((block.size,)), _BYTE)


def as_outputs(arrays: Iterable[Planned | None], taken: Iterable[Memory]) -> list[Any]:
    """A Program's output must fill memory of its own, which is none of those `taken`. Others are copied."""
    outputs, taken = list[Any](), set(taken)
    for x in arrays:
        if x is not None:
            is_whole = x.place.has_steps_of(dense(x.shape, tuple(x.place.order()))) and x.place.start == 0
            if x.memory in taken or x.memory.inside or not is_whole or x.size * x.itemsize != x.memory.size:
                x = copied(x, x.place.order())
            taken.add(x.memory)
        outputs.append(x)
    return outputs


def _given(layout: Any) -> Any:
    return layout and given(layout[0], layout[2], tuple([stride // layout[2].itemsize for stride in layout[1]]))


class _Kernel:
    """The Programs of one kernel, for arguments of one layout. `tensor/fusable.py` says what a kernel may return."""

    def __init__(self, function: Callable[..., Any], layouts: Sequence[Any], settings: dict[str, Any]) -> None:
        self.inputs = [x for x in map(_given, layouts) if x is not None]
        remaining, taken = iter(self.inputs), [x.memory for x in self.inputs]

        def forward() -> list[Planned]:
            result = function(*[layout and next(remaining) for layout in layouts], **settings)
            values, self.backward = result if isinstance(result, tuple) else (result, None)
            self.has_several = isinstance(values, tuple)
            return as_outputs(values if self.has_several else [values], taken)

        self.outputs, launches = recorded(forward)
        self.taken = taken + [x.memory for x in self.outputs]
        kept = [m for m in memories_of(launches) if self.backward and not m.is_scratch and m not in self.taken]
        self.kept = [in_one_block(kept)] if kept else []
        self.program = Program(launches, self.inputs, self.outputs + self.kept)
        self.backward_programs: dict[Any, tuple[Program, list[bool]]] = {}

    def __call__(self, arrays: list[np.ndarray]) -> Any:
        results = self.program(arrays)
        if self.backward is None:
            return results[0]
        arrays += results[len(self.outputs) :]
        values = tuple(results[: len(self.outputs)]) if self.has_several else results[0]
        return values, functools.partial(self._run_backward, arrays)

    def _run_backward(self, arrays: list[np.ndarray], dy: np.ndarray, wanted: Sequence[bool]) -> list[Any]:
        dy = dy if dy.flags.aligned else dy.copy()
        if (key := (dy.strides, *wanted)) not in self.backward_programs:
            planned = _given((dy.shape, dy.strides, dy.dtype))
            found, launches = recorded(
                lambda: as_outputs(self.backward(planned, wanted), [*self.taken, planned.memory])
            )
            program = Program(launches, [*self.inputs, *self.kept, planned], [x for x in found if x is not None])
            self.backward_programs[key] = program, [x is not None for x in found]
        program, are_found = self.backward_programs[key]
        results = iter(program([*arrays, dy]))
        return [next(results) if is_found else None for is_found in are_found]


@functools.lru_cache(2048)
def _kernel_for(function: Callable[..., Any], threads: int, layouts: Any, *settings: tuple[str, Any]) -> _Kernel:
    return _Kernel(function, layouts, dict(settings))


def offer(name: str, accepts: Callable[..., Any]) -> Callable[[seam.Function], seam.Function]:
    """Offer a kernel to the seam. It sees only Planned arrays: in plain code, it becomes a Program for each layout."""

    def register(function: seam.Function) -> seam.Function:
        def run(*arrays: Any, **settings: Any) -> Any:
            if type(arrays[0]) is not np.ndarray:
                return function(*arrays, **settings)
            layouts = tuple([None if x is None else (x.shape, x.strides, x.dtype) for x in arrays])
            programs = _kernel_for(function, get_num_threads(), layouts, *settings.items())
            return programs([x for x in arrays if x is not None])

        seam.fast(name, "cpu", accepts)(run)
        return function

    return register
