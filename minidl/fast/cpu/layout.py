"""Copying between layouts. Behind an (N, C, H, W) shape, kernels keep (N, H, W, C)."""

from collections.abc import Sequence

from minidl.fast.compiler.nests import Buffer, Nest, Position, Result, Step
from minidl.fast.cpu.generator import run_nest
from minidl.fast.cpu.kernels import kernel
from minidl.fast.cpu.language import Lanes, View, blocks, loop, shared, vectors, when
from minidl.fast.cpu.planned import Planned, empty
from minidl.fast.cpu.team import launch, parts_for
from minidl.fast.cpu.values import smaller, transposed
from minidl.tensor.dtypes import float32

SQUARE = 8  # the side of the blocks that are transposed in registers


def _elementwise(y: Planned, steps: Sequence[Step], operands: dict[Buffer, Planned]) -> Nest:
    """The nest that stores the last step in y, with its loops in y's order."""
    operands[target := Buffer(y.shape, y.dtype, y.place.steps)] = y
    nest = Nest(y.shape, tuple(steps), (Result(len(steps) - 1, target, Position(0, y.place.steps)),))
    return nest.picking([axis for axis in y.place.order() if y.shape[axis] > 1]).merged()


def _load(x: Planned, operands: dict[Buffer, Planned]) -> Step:
    operands[source := Buffer(x.shape, x.dtype, x.place.steps)] = x
    return Step("load", x.dtype, buffer=source, position=Position(0, x.place.steps))


def clear(y: Planned) -> None:
    """y[...] = 0"""
    operands: dict[Buffer, Planned] = {}
    run_nest(_elementwise(y, [Step("constant", y.dtype, constant=0)], operands), operands)


def add_into(y: Planned, a: Planned, b: Planned) -> None:
    """y[...] = a + b, for arrays of one shape."""
    operands: dict[Buffer, Planned] = {}
    steps = [_load(a, operands), _load(b, operands), Step("add", y.dtype, (0, 1))]
    run_nest(_elementwise(y, steps, operands), operands)


def copy_into(y: Planned, x: Planned) -> None:
    """y[...] = x, for arrays of one shape."""
    operands: dict[Buffer, Planned] = {}
    nest = _elementwise(y, [_load(x, operands)], operands)
    lengths, source, target = nest.lengths, nest.steps[0].position.strides, nest.results[0].position.strides
    is_transposed = 2 <= len(lengths) <= 3 and 1 in source[:-1] and target[-1] == 1 and x.dtype == float32
    if not is_transposed or min(lengths[-1], lengths[source.index(1)]) < 3:
        run_nest(nest, operands)
        return
    order = [*(axis for axis in range(len(lengths) - 1) if axis != source.index(1)), source.index(1), -1]
    x, y = x.at(lengths, source).transpose(order), y.at(lengths, target).transpose(order)
    x, y = (x, y) if len(order) == 3 else (x[None], y[None])
    launch(_transpose_each, parts_for(x.size), x.transpose(0, 2, 1), y)


@kernel
def transpose(x: View, y: View) -> None:
    """y = x.T, for matrices whose rows are dense. The rows of y are written up to a multiple of SQUARE."""
    height, width = x.shape
    for i in loop(0, height, SQUARE):
        rows = [x[smaller(i + row, height - 1)] for row in range(SQUARE)]
        for j in vectors(width, size=SQUARE):
            for column, values in enumerate(transposed([row[j] for row in rows])):
                with when(j.count is None or column < j.count):
                    y[j.start + column, Lanes(i, None, SQUARE)] = values


@kernel
def _transpose_each(x: View, y: View) -> None:
    (count, height, width), side = x.shape, 8 * SQUARE
    block = View.on_stack(side * side).seen_as([side, side], [side, 1])
    for matrix, i, j in shared(count, blocks(height, side), blocks(width, side)):
        rows, columns = (
            slice(i * side, smaller((i + 1) * side, height)),
            slice(j * side, smaller((j + 1) * side, width)),
        )
        transpose(x[matrix, rows, columns], block)
        target = y[matrix, columns, rows]
        for row in loop(target.shape[0]):
            for lanes in vectors(target.shape[1], size=SQUARE):
                target[row, lanes] = block[row, lanes]


def copied(x: Planned, order: Sequence[int] = ()) -> Planned:
    """A copy without gaps, with its axes in this order in memory. By default, row by row."""
    copy_into(y := empty(*x.shape, dtype=x.dtype, order=order), x)
    return y


def laid_out(x: Planned, order: Sequence[int]) -> Planned:
    """As `copied`, but only if need be."""
    return x if x.transpose(order).flags.c_contiguous else copied(x, order)


def row_major(x: Planned) -> Planned:
    return laid_out(x, range(x.ndim))


def with_dense_rows(x: Planned) -> Planned:
    """x, with neighbours along its last axis next to each other."""
    return x if x.place.steps[-1] == 1 or x.shape[-1] == 1 else copied(x)


def channels_last(x: Planned) -> Planned:
    """(N, C, H, W) -> row-major (N, H, W, C). It is free for what a kernel made."""
    return row_major(x.transpose(0, 2, 3, 1))


def channels_first(x: Planned) -> Planned:
    """(N, H, W, C) -> a view (N, C, H, W)."""
    return x.transpose(0, 3, 1, 2)
