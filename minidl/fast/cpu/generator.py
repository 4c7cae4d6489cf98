"""From a loop nest to LLVM assembly.

Each becomes `kernel(part, parts, arrays, words)`. `arrays` holds addresses. `words` holds the outermost loop's length,
so that one kernel serves every batch size. For each buffer it then holds its array, its offset and a thread's share.
"""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from minidl.fast.compiler.nests import C_FUNCTIONS, Buffer, Position, Result, Step
from minidl.fast.cpu import vector_math
from minidl.fast.cpu.arranging import Job
from minidl.fast.cpu.assembly import TYPES, Function, Vector
from minidl.fast.cpu.vectors import HAS_AVX512, LANES

_LONGEST_RUN = 64  # terms that a lane adds up in a register, before they go to the thread's share
_TILE = 2048  # values of one array that a tile should span, so that it stays in the first cache
_AHEAD = 2048  # values; the processor's own prefetching falls behind a loop with several streams
_BEYOND_THE_CACHE = 2**17  # values
_STARTS = {"sum": 0.0, "max": -math.inf, "min": math.inf}
_OPERATIONS: dict[str, Callable[..., Vector]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": Vector.equals,
    "not_equal": Vector.differs,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "where": Vector.choose,
}
_INTRINSICS = {"sqrt": "sqrt", "absolute": "fabs", "floor": "floor", "ceil": "ceil", "rint": "rint"}


def assembly(job: Job) -> str:
    writer = _Writer(job)
    (writer.write_tiles if job.parts else writer.write_helper)()
    return writer.module("i64 %part, i64 %parts, i64* %arrays, i64* %words")


class _Writer(Function):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self.nest = nest = job.nest
        if job.parts and len(nest.lengths) == 1:
            self.nest = nest = nest.with_loops((1, *nest.lengths), lambda p: Position(p.offset, (0, *p.strides)))
        self.lengths: list[Any] = [self.word("%words", 0), *nest.lengths[1:]] if nest.lengths else []
        if len(job.nest.lengths) == 1 and job.parts:
            self.lengths[0] = 1
        self.counters: list[Any] = [None] * len(nest.lengths)  # of the loops that are open
        self.reductions = [result for result in nest.results if result.combine]
        self.starts: dict[Buffer, str] = {}
        for i, buffer in enumerate(nest.buffers()):
            address = self.integer(
                "add", self.word("%arrays", self.word("%words", 3 * i + 1)), self.word("%words", 3 * i + 2)
            )
            self.starts[buffer] = self.value(f"inttoptr i64 {address} to {_stored(buffer)}*")
            for result in self.reductions if job.parts else ():
                if result.buffer is buffer:
                    self.open_share(result, self.word("%words", 3 * i + 3))

    def word(self, table: str, index: Any) -> str:
        return self.value(f"load i64, i64* {self.value(f'getelementptr i64, i64* {table}, i64 {index}')}")

    def open_share(self, result: Result, share: str) -> None:
        """Go to this thread's part of a buffer of partial results, and clear it."""
        element = _stored(result.buffer)
        start = self.starts[result.buffer] = self.moved(
            element, self.starts[result.buffer], self.integer("mul", "%part", share)
        )
        with self.loop(0, share, 16) as i:
            self.put(self.constant([_STARTS[result.combine or ""]] * 16, element), self.moved(element, start, i), 1)

    # The loops

    def write_helper(self) -> None:
        kept = sum(map(bool, self.nest.results[0].position.strides))
        with ExitStack() as loops:
            for loop in range(kept):
                loops.enter_context(self.counting(loop, 0, self.lengths[loop]))
            totals = self.cleared(1)
            with ExitStack() as inner:
                for loop in range(kept, len(self.lengths)):
                    inner.enter_context(self.counting(loop, 0, self.lengths[loop], carried=totals))
                self.write_body(1, totals)
            for result, total in zip(self.reductions, totals, strict=True):
                self.store(total.to(TYPES[result.buffer.dtype]), result)

    def write_tiles(self) -> None:
        """The threads share out tiles. A tile is a block of the last two loops: some rows, each of some vectors."""
        rows, columns = len(self.lengths) - 2, len(self.lengths) - 1
        width = self.nest.lengths[columns]
        # One exp is a long chain of steps that wait for each other. Two registers side by side fill those waits.
        is_chained = HAS_AVX512 and any(step.name in C_FUNCTIONS for step in self.nest.steps)
        vector = 2 * LANES if is_chained and width >= 2 * LANES else LANES
        sizes = [1] * rows + [max(min(_TILE // width, _LONGEST_RUN), 1 if width > _TILE else 8), _LONGEST_RUN * vector]
        counts = [
            self.integer("sdiv", self.integer("add", n, size - 1), size)
            for n, size in zip(self.lengths[:1], sizes, strict=False)
        ]
        counts += [-(-n // size) for n, size in zip(self.lengths[1:], sizes[1:], strict=True)]
        total = self.integer("mul", counts[0], math.prod(counts[1:]))
        first, last = (
            self.integer("sdiv", self.integer("mul", total, self.integer("add", "%part", i)), "%parts") for i in (0, 1)
        )
        with self.loop(first, last) as tile:
            spans = []
            for loop, size in enumerate(sizes):
                place = self.integer("udiv", tile, math.prod(counts[loop + 1 :]))
                start = self.integer("mul", self.integer("urem", place, counts[loop]) if loop else place, size)
                start = 0 if loop and counts[loop] == 1 else start
                spans.append((start, self.integer("min", self.integer("add", start, size), self.lengths[loop])))
            self.counters[:rows] = [start for start, _ in spans[:rows]]
            (left, right), whole = spans[columns], width // vector * vector
            pieces: list[Any] = [(left, self.integer("min", right, whole), vector)] * bool(whole)
            pieces += [(whole, right, width - whole)] * (width > whole)  # it runs only in a row's last tile

            # Sums stay in registers along the innermost loop, so that should be one that they run along.
            strides = [result.position.strides for result in self.reductions]
            if any(s[columns] and not s[rows] for s in strides) and not any(
                s[rows] and not s[columns] for s in strides
            ):
                for start, stop, lanes in pieces:
                    with self.counting(columns, start, stop, lanes):
                        self.write_innermost(rows, *spans[rows], 1, lanes)
            else:
                with self.counting(rows, *spans[rows]):
                    for start, stop, lanes in pieces:
                        self.write_innermost(columns, start, stop, lanes, lanes)

    @contextmanager
    def counting(self, loop: int, start: Any, stop: Any, step: int = 1, carried: Any = None) -> Iterator[None]:
        with self.loop(start, stop, step, carried) as self.counters[loop]:
            yield
        self.counters[loop] = None

    def write_innermost(self, loop: int, start: Any, stop: Any, step: int, lanes: int) -> None:
        self.evaluate(lanes)  # what does not depend on this loop is computed before it
        totals = self.cleared(lanes)
        with self.counting(loop, start, stop, step, totals):
            self.write_body(lanes, totals)
            for i, result in enumerate(self.reductions):
                if result.position.strides[loop]:
                    self.add_to_share(totals[i], result)
                    totals[i] = self.cleared(lanes)[i]
        for result, total in zip(self.reductions, totals, strict=True):
            if not result.position.strides[loop]:
                self.add_to_share(total, result)

    def cleared(self, lanes: int) -> list[Vector]:
        types = [TYPES[self.nest.steps[result.step].dtype] for result in self.reductions]
        return [
            self.constant([_STARTS[r.combine or ""]] * lanes, t) for r, t in zip(self.reductions, types, strict=True)
        ]

    def write_body(self, lanes: int, totals: list[Vector]) -> None:
        values = self.evaluate(lanes)
        for result in self.nest.results:
            if not result.combine:
                self.store(values[result.step], result)
        totals[:] = [_combined(r, total, values[r.step]) for r, total in zip(self.reductions, totals, strict=True)]

    def add_to_share(self, total: Vector, result: Result) -> None:
        while not result.position.strides[-1] and total.lanes > 1:  # the lanes belong to one result
            pieces = 2 if total.lanes % 2 == 0 else total.lanes
            total, *others = (total.shuffled(range(i, total.lanes, pieces)) for i in range(pieces))
            for other in others:
                total = _combined(result, total, other)
        with self.forgotten():
            earlier = self.load(
                Step("load", result.buffer.dtype, (), None, result.buffer, result.position), total.lanes
            )
            self.store(_combined(result, earlier, total.to(earlier.element)), result)

    # The steps

    def evaluate(self, lanes: int) -> list[Any]:
        """Each step's vector, or None if it depends on a loop that is not open."""
        values: list[Any] = []
        for step in self.nest.steps:
            operands = [values[i] for i in step.operands]
            positions = [step.position, *(position for position, _ in step.guards)] if step.buffer else []
            if None in operands or any(
                s and c is None for p in positions for s, c in zip(p.strides, self.counters, strict=True)
            ):
                values.append(None)
            elif step.name == "load":
                values.append(self.load(step, lanes))
            elif step.name == "constant":
                values.append(self.constant([step.constant] * lanes, TYPES[step.dtype]))
            elif step.name == "cast":
                values.append(operands[0].to(TYPES[step.dtype]))
            elif step.name in _OPERATIONS:
                values.append(_OPERATIONS[step.name](*operands))
            elif step.name in _INTRINSICS:
                values.append(operands[0].intrinsic(_INTRINSICS[step.name]))
            else:
                values.append(vector_math.function(step.name, *operands))
        return values

    # Memory

    def index(self, strides: Sequence[int]) -> Any:
        total: Any = 0
        for counter, stride in zip(self.counters, strides, strict=True):
            total = self.integer("add", total, self.integer("mul", counter, stride)) if stride else total
        return total

    def pointer(self, buffer: Buffer, position: Position) -> str:
        element = _stored(buffer)
        return self.moved(
            element, self.moved(element, self.starts[buffer], self.index(position.strides)), position.offset
        )

    def fetch_ahead(self, buffer: Buffer, position: Position, lanes: int) -> None:
        if lanes > 1 and position.strides[-1] == 1 and math.prod(buffer.shape) >= _BEYOND_THE_CACHE:
            element = _stored(buffer)
            for line in range(lanes // LANES):
                self.prefetch(element, self.moved(element, self.pointer(buffer, position), _AHEAD + line * LANES))

    def load(self, step: Step, lanes: int) -> Vector:
        self.fetch_ahead(step.buffer, step.position, lanes)
        element, pointer = _stored(step.buffer), self.pointer(step.buffer, step.position)
        zeros, stride = self.constant([0] * lanes, element), step.position.strides[-1] if lanes > 1 else 1
        mask, whole = self.constant([1] * lanes, "i1"), f"bitcast {element}* {pointer} to {zeros.type}*"
        for position, length in step.guards:
            first = self.repeated(self.value(f"trunc i64 {self.index(position.strides)} to i32"), "i32", lanes)
            mask &= (
                first + self.constant([position.offset + i * position.strides[-1] for i in range(lanes)], "i32")
                < length
            )
        if stride == 0 and not step.guards:
            value = self.read_repeated(element, pointer, lanes)
        elif stride == 1 and not step.guards:
            value = self.read(element, pointer, lanes)
        elif stride == 1:
            value = zeros.new(self.masked("load", zeros, [f"{zeros.type}* {self.value(whole)}", "i32 1", mask, zeros]))
        else:
            value = zeros.new(
                self.masked("gather", zeros, [self.pointers(pointer, zeros, stride), "i32 1", mask, zeros])
            )
        return value.differs(0) if element == "i8" else value

    def store(self, value: Vector, result: Result) -> None:
        self.fetch_ahead(result.buffer, result.position, value.lanes)
        value = value.converted("zext", "i8") if value.element == "i1" else value
        self.put(
            value, self.pointer(result.buffer, result.position), result.position.strides[-1] if value.lanes > 1 else 1
        )

    def put(self, value: Vector, pointer: str, stride: int) -> None:
        if stride == 1:
            self.write(value, pointer)
        else:
            mask = self.constant([1] * value.lanes, "i1")
            self.lines.append(
                self.masked("scatter", value, [value, self.pointers(pointer, value, stride), "i32 1", mask])
            )

    def pointers(self, first: str, like: Vector, stride: int) -> Vector:
        distances = self.constant([i * stride for i in range(like.lanes)], "i64")
        return like.new(f"getelementptr {like.element}, {like.element}* {first}, {distances}", f"{like.element}*")

    def masked(self, action: str, like: Vector, arguments: list[Any]) -> str:
        suffix = f"v{like.lanes}{ {'float': 'f32', 'double': 'f64'}.get(like.element, like.element) }"
        name = f"llvm.masked.{action}.{suffix}.{'' if action == 'load' else f'v{like.lanes}'}p0"
        return self.call("void" if action == "scatter" else like.type, name, list(map(str, arguments)))


def _stored(buffer: Buffer) -> str:
    return "i8" if buffer.dtype == bool else TYPES[buffer.dtype]


def _combined(result: Result, total: Vector, value: Vector) -> Vector:
    if result.combine == "sum":
        return total + value
    wins = value > total if result.combine == "max" else value < total
    return (wins | value.differs(value)).choose(value, total)
