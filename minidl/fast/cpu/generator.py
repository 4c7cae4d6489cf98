"""From a loop nest to a kernel. Lengths, strides and most numbers are its arguments, so that one serves many shapes."""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from minidl.fast.compiler.nests import C_FUNCTIONS, Buffer, Nest, Position
from minidl.fast.cpu import vector_math
from minidl.fast.cpu.arranging import Job, arranged
from minidl.fast.cpu.kernels import kernel
from minidl.fast.cpu.language import PART, Lanes, View, blocks, loop, shared, vectors
from minidl.fast.cpu.machine_code import REGISTER_LANES
from minidl.fast.cpu.planned import Planned, empty, scratch
from minidl.fast.cpu.team import launch
from minidl.fast.cpu.values import ELEMENTS, LANES, Function, Int, Value, Variable, constant, smaller, where

DTYPES = frozenset(ELEMENTS) - {np.dtype(np.int64)}
_LONGEST_RUN = 64  # terms that a lane adds up in a register, before they go to the thread's share
_TILE = 2048  # values of one array that a tile should span, so that it stays in the first cache
_AHEAD = 2048  # values; the processor's own prefetching falls behind a loop with several streams
_STARTS = {"sum": 0.0, "max": -math.inf, "min": math.inf}
_WRITTEN_IN = (0, 1, -1, 2, 4, 0.5, math.inf, -math.inf)  # LLVM has shortcuts for these numbers
_OPERATIONS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
    "absolute": abs,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "where": where,
}


class Loops:
    """Call it with an array for each of `given`, to get one for each of `made`."""

    def __init__(self, nests: Sequence[Nest], given: Sequence[Buffer], made: Sequence[Buffer]) -> None:
        self.nests, self.given, self.made = [nest.merged() for nest in nests], given, made
        self.own = list({buffer: None for nest in nests for buffer in nest.buffers() if buffer not in given})

    def __call__(self, arrays: Sequence[Planned], resize: Callable[[int], int] = int) -> list[Planned]:
        """`resize` gives the true value of each length, stride and size that the nests were made with."""
        memory = dict(zip(self.given, arrays, strict=True))
        for buffer in self.own:
            memory[buffer] = empty(*map(resize, buffer.shape), dtype=buffer.dtype, order=buffer.order())
        for nest in self.nests:
            lengths = list(map(resize, nest.lengths))
            run_nest(nest.with_loops(lengths, lambda p: Position(p.offset, tuple(map(resize, p.strides)))), memory)
        return [memory[buffer] for buffer in self.made]


def run_nest(nest: Nest, memory: Mapping[Buffer, Planned]) -> None:
    arrays = dict(memory)
    for job in arranged(nest):
        arrays |= {b: scratch(*b.shape, dtype=b.dtype) for b in job.nest.buffers() if b not in arrays}
        _launch(job, arrays)


class _Step(NamedTuple):
    """A nest's Step, with the numbers of the kernel's arguments in place of all that may change."""

    name: str
    dtype: np.dtype
    operands: tuple[int, ...] = ()
    constant: str | int = 0  # as it is written in, or which of the `numbers` it is
    start: int = 0  # which of the `starts`
    position: int = 0  # which of the `strides`
    guards: tuple[tuple[int, int], ...] = ()  # likewise a position, and the number of its offset and length


class _Result(NamedTuple):
    step: int
    dtype: np.dtype  # of its memory
    start: int
    position: int
    combine: str


class _Form(NamedTuple):
    """All of a job that its code depends on."""

    steps: tuple[_Step, ...]
    results: tuple[_Result, ...]
    are_dense: tuple[bool, ...]  # for each position, whether its last stride is 1
    lanes: int  # 0 for a helper
    is_whole: bool  # whether the last loop is whole vectors
    is_narrow: bool


def _launch(job: Job, arrays: dict[Buffer, Planned]) -> None:
    nest, parts = job
    if parts and len(nest.lengths) == 1:
        nest = nest.with_loops((1, *nest.lengths), lambda p: Position(p.offset, (0, *p.strides)))
    starts, positions, numbers = list[Any](), dict[tuple[int, ...], int](), list[Any]()

    def argument(arguments: list[Any], value: Any) -> int:
        arguments.append(value)
        return len(arguments) - 1

    def numbered(access: Any) -> tuple[int, int]:
        """The arguments that hold where a load or result starts, and its strides."""
        offset, strides = access.position
        return argument(starts, arrays[access.buffer].address(offset)), positions.setdefault(strides, len(positions))

    steps = []
    for step in nest.steps:
        if step.name == "constant":
            number = float(step.constant)
            spelled = repr(number) if number in _WRITTEN_IN else argument(numbers, number)
            steps.append(_Step("constant", step.dtype, (), spelled))
        elif step.name == "load":
            guards = [
                (positions.setdefault(p.strides, len(positions)), argument(numbers, (p.offset, length)))
                for p, length in step.guards
            ]
            steps.append(_Step("load", step.dtype, (), 0, *numbered(step), tuple(guards)))
        else:
            steps.append(_Step(step.name, step.dtype, step.operands))
    results = tuple([_Result(r.step, r.buffer.dtype, *numbered(r), r.combine or "") for r in nest.results])
    shares = tuple(r.buffer.shape[0] // parts for r in nest.results if r.combine and parts)

    width = nest.lengths[-1] if nest.lengths else 1
    # One exp is a long chain of steps that wait for each other. Two registers side by side fill those waits.
    is_chained = REGISTER_LANES == LANES and width >= 2 * LANES and any(step.name in C_FUNCTIONS for step in steps)
    lanes = 2 * LANES if is_chained else LANES if parts else 0
    are_dense = tuple(strides[-1:] == (1,) for strides in positions)
    form = _Form(
        tuple(steps),
        results,
        are_dense,
        lanes,
        not parts or width % lanes == 0,
        width <= 2 * LANES,
    )
    tile_rows = max(min(_TILE // width, _LONGEST_RUN), 1 if width > _TILE else 8)
    strides = tuple([tuple([stride or None for stride in each]) for each in positions])
    launch(_nest, parts or 1, nest.lengths, tile_rows, strides, tuple(starts), tuple(numbers), shares, form=form)


@kernel
def _nest(lengths: Any, tile_rows: Int, strides: Any, starts: Any, numbers: Any, shares: Any, *, form: _Form) -> None:
    Function.current.flags = ""  # the backward pass computes values again, and must get the same bits
    writer = _Writer(form, len(lengths), strides, starts, numbers)
    if form.lanes:
        writer.open_shares(shares)
        writer.write_tiles(lengths, tile_rows)
    else:
        writer.write_helper(lengths)


class _Writer:
    def __init__(self, form: _Form, depth: int, strides: Any, starts: Any, numbers: Any) -> None:
        self.form, self.starts, self.numbers = form, list(starts), numbers
        accesses: list[Any] = [*(step for step in form.steps if step.name == "load"), *form.results]
        for access in accesses:
            self.starts[access.start] = View.at(starts[access.start], ELEMENTS[access.dtype])
        self.strides: list[Any] = [
            [*each[:-1], 1] if dense else each for each, dense in zip(strides, form.are_dense, strict=True)
        ]
        self.counters: list[Any] = [None] * depth  # of the loops that are open
        self.reductions = [result for result in form.results if result.combine]
        self.stores = [result for result in form.results if not result.combine]

    def open_shares(self, shares: Sequence[Value]) -> None:
        """Go to this thread's part of each buffer of partial results, and clear it."""
        for result, size in zip(self.reductions, shares, strict=True):
            share = self.starts[result.start].seen_as([size], [1], PART * size)
            self.starts[result.start] = share
            for i in vectors(size, is_whole=True):
                share[i] = _STARTS[result.combine]

    def moves(self, access: Any, loop: int) -> bool:
        return self.strides[access.position][loop] is not None

    # The loops

    def write_helper(self, lengths: Sequence[Value], depth: int = 0, totals: Any = None) -> None:
        """Scalar loops, of which the last ones combine."""
        if totals is None and (depth == len(lengths) or not self.moves(self.form.results[0], depth)):
            totals = self.cleared(self.reductions, 0)
            self.write_helper(lengths, depth, totals)
            for result, total in zip(self.reductions, totals, strict=True):
                self.place(result)[0] = total
        elif depth == len(lengths):
            self.write_body(self.evaluate({}, 0), self.stores, self.reductions, totals, None)
        else:
            for counter in loop(lengths[depth]):
                self.counters[depth] = counter
                self.write_helper(lengths, depth + 1, totals)
            self.counters[depth] = None

    def write_tiles(self, lengths: Sequence[Value], tile_rows: Int) -> None:
        """The threads share out tiles. A tile is a block of the last two loops: some rows, each of some vectors."""
        *outer, height, width = lengths
        known, tile_width = self.evaluate({}, self.form.lanes), _LONGEST_RUN * self.form.lanes
        # Sums stay in registers along the innermost loop, so that should be one that they run along.
        down = [r for r in self.reductions if self.moves(r, -1) and not self.moves(r, -2)]
        across = [r for r in self.reductions if r not in down]
        are_stores_down = bool(down) or (self.form.is_narrow and not across)
        for *self.counters[:-2], row, column in shared(*outer, blocks(height, tile_rows), blocks(width, tile_width)):
            rows = row * tile_rows, smaller((row + 1) * tile_rows, height)
            columns = column * tile_width, smaller((column + 1) * tile_width, width)
            if across or not are_stores_down:
                self.sweep_across(known, rows, columns, [] if are_stores_down else self.stores, across)
            if are_stores_down:
                self.sweep_down(known, rows, columns, self.stores, down)

    def sweep_across(
        self, known: Any, rows: tuple[Int, Int], columns: tuple[Int, Int], stores: Any, reductions: list[_Result]
    ) -> None:
        size = self.form.lanes
        along, others = ([r for r in reductions if self.moves(r, -1) == moves] for moves in (False, True))
        for self.counters[-2] in loop(*rows):
            for_row, totals = self.evaluate(known, size), self.cleared(along, size)
            for lanes in vectors(*columns, size, self.form.is_whole):
                self.counters[-1] = lanes.start
                values = self.evaluate(for_row, size, lanes)
                self.write_body(values, stores, along, totals, lanes)
                for result in others:
                    self.add_to_share(result, values[result.step], lanes.at(0))
            self.counters[-1] = None
            for result, total in zip(along, totals, strict=True):
                self.add_to_share(result, total.fold(functools.partial(_combined, result)), 0)
        self.counters[-2] = None

    def sweep_down(
        self, known: Any, rows: tuple[Int, Int], columns: tuple[Int, Int], stores: Any, reductions: list[_Result]
    ) -> None:
        size = self.form.lanes
        for lanes in vectors(*columns, size, self.form.is_whole):
            self.counters[-1] = lanes.start
            for_column, totals = self.evaluate(known, size, lanes), self.cleared(reductions, size)
            for self.counters[-2] in loop(*rows):
                self.write_body(self.evaluate(for_column, size, lanes), stores, reductions, totals, lanes)
            self.counters[-2] = None
            for result, total in zip(reductions, totals, strict=True):
                self.add_to_share(result, total, lanes.at(0))
        self.counters[-1] = None

    def cleared(self, reductions: Sequence[_Result], size: int) -> list[Variable]:
        elements = [ELEMENTS[self.form.steps[result.step].dtype] for result in reductions]
        return [Variable(constant(_STARTS[r.combine], e, size)) for r, e in zip(reductions, elements, strict=True)]

    def write_body(self, values: Any, stores: Any, reductions: Any, totals: Any, lanes: Lanes | None) -> None:
        for result in stores:
            self.place(result, lanes)[lanes.at(0) if lanes else 0] = values[result.step]
        for result, total in zip(reductions, totals, strict=True):
            value = lanes.elsewhere(values[result.step], _STARTS[result.combine]) if lanes else values[result.step]
            total.set(_combined(result, total, value))

    def add_to_share(self, result: _Result, total: Value, index: Lanes | int) -> None:
        share = self.place(result)
        share[index] = _combined(result, share[index], total.to(share.element))

    # The steps

    def evaluate(self, known: dict[int, Value], size: int, lanes: Lanes | None = None) -> dict[int, Value]:
        """`known`, and every other step that depends only on loops that are open."""
        values = dict(known)
        for i, step in enumerate(self.form.steps):
            if i in values or not all(operand in values for operand in step.operands):
                continue
            operands, element = [values[operand] for operand in step.operands], ELEMENTS[step.dtype]
            if step.name == "load":
                positions = [step.position, *(position for position, _ in step.guards)]
                pairs = [pair for p in positions for pair in zip(self.strides[p], self.counters, strict=True)]
                if all(stride is None or counter is not None for stride, counter in pairs):
                    values[i] = self.load(step, size, lanes)
            elif step.name == "constant" and isinstance(step.constant, str):
                values[i] = constant(float(step.constant), element, size)
            elif step.name == "constant":
                values[i] = self.numbers[step.constant].to(element).repeated(size)
            elif step.name == "cast":
                values[i] = operands[0].to(element)
            elif step.name in _OPERATIONS:
                values[i] = _OPERATIONS[step.name](*operands)
            elif step.name in C_FUNCTIONS:
                values[i] = vector_math.function(step.name, *operands)
            else:
                values[i] = operands[0].intrinsic(step.name)
        return values

    def index(self, position: int) -> Int:
        pairs = zip(self.counters, self.strides[position], strict=True)
        return sum(counter * stride for counter, stride in pairs if stride is not None)

    def place(self, access: Any, lanes: Lanes | None = None) -> View:
        """The elements of a load or result, from the present ones on along the last loop."""
        strides = self.strides[access.position]
        last = strides[-1] if strides and strides[-1] is not None else 0
        view = self.starts[access.start].seen_as([0], [last], self.index(access.position))
        is_stream = sum(stride is None for stride in strides) <= (len(strides) == 2 and strides[0] is None)
        if lanes and lanes.count is None and is_stream and self.form.are_dense[access.position]:
            for line in range(0, lanes.size, LANES):
                view.prefetch(_AHEAD + line)
        return view

    def load(self, step: _Step, size: int, lanes: Lanes | None) -> Value:
        view = self.place(step, lanes)
        if not step.guards:
            return view[lanes.at(0)] if lanes and self.moves(step, -1) else view[0].repeated(size)
        mask = lanes.mask() if lanes else constant(True, "i1", size)
        for position, number in step.guards:
            (offset, length), last = self.numbers[number], self.strides[position][-1]
            steps = (
                0 if last is None else Lanes(0, None, size).numbers() * (last if type(last) is int else last.to("i32"))
            )
            inside = (offset + self.index(position)).to("i32") + steps
            mask &= (inside >= 0) & (inside < length.to("i32"))
        return view.load(size, view.steps[0], mask)


def _combined(result: _Result, total: Value, value: Value) -> Value:
    if result.combine == "sum":
        return total + value
    wins = value > total if result.combine == "max" else value < total
    return where(wins | (value != value), value, total)
