"""Generated loops for one op of plain code: the norms, GELU, sums and the common elementwise ops.

Planning loops takes longer than running them, and a new batch size or length should cost neither. So each op is
planned with small primes for its free lengths. Every length and stride of the plan is then a product of those primes,
and the true ones follow by putting the true lengths in their place.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minidl.fast.compiler.lowering import outline
from minidl.fast.compiler.region import Region
from minidl.fast.compiler.trace import Call, Slot, Trace
from minidl.fast.cpu import generator, layout
from minidl.fast.cpu.planned import Planned, are_float32
from minidl.fast.cpu.program import offer
from minidl.fast.cpu.sums import terms_of
from minidl.layers.activations import _gelu
from minidl.ops import elementwise, reductions
from minidl.ops.normalization import apply_statistics, normalize_over
from minidl.tensor.dtypes import boolean
from minidl.tensor.places import Place, Shape, dense
from minidl.tensor.primitive import Kind, Op

_PRIMES = (11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47, 53, 59, 61, 67, 71, 73, 79, 83, 89, 97)
_WORTH_A_CALL = 2**15  # values; NumPy does one op on fewer in the time that it takes to start a Program
_MOST_AXES = 6
_sum = Op(reductions.sum_over, Kind.REDUCTION)


class _Single:
    """One op on these arrays, which broadcast. The axes in `fixed` are planned with their true lengths."""

    def __init__(self, op: Any, arrays: Sequence[Planned], settings: dict[str, Any], fixed: Sequence[int] = ()) -> None:
        shape = np.broadcast_shapes(*(x.shape for x in arrays))
        primes = (prime for prime in _PRIMES if all(shape[axis] % prime for axis in fixed))
        planned = [n if n == 1 or axis in fixed else next(primes) for axis, n in enumerate(shape)]
        self.lengths = {
            p: n for axis, (p, n) in enumerate(zip(planned, shape, strict=True)) if n > 1 and axis not in fixed
        }
        self.arrays = list(map(_without_gaps, arrays))
        slots = tuple(_slot(x, planned[len(shape) - x.ndim :], hasattr(op, "plain")) for x in self.arrays)
        self.region = _region(op, slots, tuple(settings.items()))
        self.outputs, self.kept = self.region.compute(self.arrays, resize=self._resize)

    def _resize(self, number: int) -> int:
        factor = 1
        for prime, length in self.lengths.items():
            if number and number % prime == 0:
                number, factor = number // prime, factor * length
        return number * factor

    def backward(self, dy: Planned) -> dict[int, Planned]:
        return self.region.gradients(len(self.arrays), self.arrays, self.kept, dy, resize=self._resize)


def _own_part(x: Planned) -> Place:
    """x without the repeats of a broadcast."""
    return x.place._replace(shape=tuple(n if step else 1 for n, step in zip(x.shape, x.place.steps, strict=True)))


def _without_gaps(x: Planned) -> Planned:
    own = _own_part(x)
    return x if own.has_steps_of(dense(own.shape, tuple(own.order()))) else layout.copied(x, own.order())


def _slot(x: Planned, lengths: Sequence[int], requires_grad: bool) -> Slot:
    own = _own_part(x)
    shape, stored = (
        tuple(p if n > 1 else 1 for p, n in zip(lengths, each, strict=True)) for each in (x.shape, own.shape)
    )
    steps = dense(stored, tuple(own.order())).steps
    return Slot(
        shape, x.dtype, requires_grad, steps=tuple(s if n > 1 else 0 for s, n in zip(steps, stored, strict=True))
    )


@functools.lru_cache(512)
def _region(op: Op, inputs: tuple[Slot, ...], settings: Any) -> Region:
    layouts, is_recorded = (
        outline(op, tuple(x[:2] for x in inputs), settings, generator.DTYPES),
        inputs[0].requires_grad,
    )
    outputs = tuple(Slot(*layout, is_recorded and not i) for i, layout in enumerate(layouts))
    numbers = tuple(range(len(inputs), len(inputs) + len(outputs)))
    call = Call(op, tuple(range(len(inputs))), settings, numbers, is_recorded)
    return Region(Trace((call,), inputs + outputs, numbers, numbers[:1]), generator.Loops, terms_of, rereads=False)


def _can_plan(*arrays: Any, **settings: Any) -> bool:
    if type(arrays[0]) is not np.ndarray:
        return all(x.dtype in generator.DTYPES and x.ndim <= _MOST_AXES for x in arrays)
    size = 0
    for x in arrays:
        if x.ndim > _MOST_AXES or not (are_float32(x) or (x.dtype == boolean and x.size)):
            return False
        size = max(size, x.size)
    return size >= _WORTH_A_CALL and arrays[-1].dtype != boolean


def _run_once(op: Op, *arrays: Planned, **settings: Any) -> Planned:
    return _Single(op, arrays, settings).outputs[0]


for _op in (
    *(elementwise._add, elementwise._sub, elementwise.mul, elementwise.div, elementwise._where),
    *(elementwise.relu, elementwise._relu_gradient, elementwise.tanh, elementwise.erf, reductions._softmax),
):
    offer(_op.name, _can_plan)(functools.partial(_run_once, _op))


@offer("sum", lambda x, axes, shape: _can_plan(x))
def sum_along(x: Planned, *, axes: Shape, shape: Shape) -> Planned:
    return _run_once(_sum, x, axes=axes).reshape(shape)


def _with_backward(op: Any) -> Callable[..., Any]:
    def run(*arguments: Planned | None, **settings: Any) -> Any:
        given = tuple(x is not None for x in arguments)
        arrays = [x for x in arguments if x is not None]
        single = _Single(op, arrays, settings | {"given": given}, fixed=settings.get("axes", ()))

        def backward(dy: Planned, wanted: Sequence[bool]) -> list[Planned | None]:
            found = single.backward(dy)
            return [found.get(sum(given[:i])) if is_wanted else None for i, is_wanted in enumerate(wanted)]

        return tuple(single.outputs) if op.output_count > 1 else single.outputs[0], backward

    return run


def _is_worth_fusing(x: Any, *others: Any, **settings: Any) -> bool:
    """`others` must not make the result larger than x."""
    for other in others:
        if other is not None and (other.ndim > x.ndim or np.broadcast_shapes(x.shape, other.shape) != x.shape):
            return False
    return 8 * x.size >= _WORTH_A_CALL and x.ndim <= _MOST_AXES and are_float32(x, *others)


_fusable: Any
for _fusable in (normalize_over, apply_statistics, _gelu):
    offer(_fusable.name, _is_worth_fusing)(_with_backward(_fusable))
