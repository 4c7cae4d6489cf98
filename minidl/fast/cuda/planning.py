"""A trace on the GPU: a list of launches, of generated loops and of the hand-written norms.

Those take in the ReLU and the 2x2 max pool that follow a norm. Convolutions and products are left to cuDNN and cuBLAS,
which end a trace.
"""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import cupy

from minidl.backend import seam
from minidl.fast import Unsupported
from minidl.fast.compiler.lowering import HALVING
from minidl.fast.compiler.plans import InTurn, is_lone
from minidl.fast.compiler.region import Region
from minidl.fast.compiler.stages import stages
from minidl.fast.compiler.trace import Call, Trace
from minidl.fast.cuda.layout import laid_out
from minidl.fast.cuda.program import Loops
from minidl.ops.elementwise import relu as relu_op
from minidl.ops.normalization import apply_statistics, normalize_over
from minidl.ops.pooling import max_pool
from minidl.tensor import Tensor
from minidl.tensor.fusable import fusable
from minidl.tensor.modes import OpSettings
from minidl.tensor.primitive import Kind, Op


def has_kernel(op: Op, inputs: Sequence[Tensor], settings: OpSettings) -> bool:
    return False


def plan(trace: Trace) -> InTurn:
    calls: list[Any] = list(trace.calls)
    for position, call in enumerate(trace.calls):
        if call.op in _NORMS:
            for changed, new in _with_hand_written_kernel(position, trace).items():
                calls[changed] = new
    return InTurn(stages(trace._replace(calls=tuple(filter(None, calls))), _plan_group), trace.wanted)


@functools.lru_cache(1024)
def _plan_group(trace: Trace) -> Region | InTurn:
    if not is_lone(trace.calls):
        with contextlib.suppress(Unsupported):
            return Region(trace, Loops, lambda dy, order: [laid_out(dy, order)])
    return InTurn(trace.calls, trace.wanted)


def _followed(y: Tensor, relu: bool, pool: bool) -> Tensor:
    y = max_pool(y, window=HALVING) if pool else y
    return y.relu() if relu else y  # the two commute, and pooling first leaves a quarter to do


@fusable(Kind.REDUCTION, outputs=("y", "mean", "var"))
def normalize_over_and_more(*tensors: Any, relu: bool = False, pool: bool = False, **settings: Any) -> Any:
    y, mean, var = normalize_over(*tensors, **settings)
    return _followed(y, relu, pool), mean, var


@fusable(Kind.REDUCTION)
def apply_statistics_and_more(*tensors: Any, relu: bool = False, pool: bool = False, **settings: Any) -> Tensor:
    return _followed(apply_statistics(*tensors, **settings), relu, pool)


_NORMS: dict[Any, Any] = {normalize_over: normalize_over_and_more, apply_statistics: apply_statistics_and_more}


def _with_hand_written_kernel(first: int, trace: Trace) -> dict[int, Call | None]:
    """By position, what replaces a norm and the ops that its kernel takes in. Empty if it has no kernel."""
    calls, slots, norm, chain = trace.calls, trace.slots, trace.calls[first], list[int]()
    last, more = norm.outputs[0], {"relu": False, "pool": False}
    while last not in trace.wanted and len(users := [p for p, call in enumerate(calls) if last in call.inputs]) == 1:
        call, before, after = calls[users[0]], slots[last].shape, slots[calls[users[0]].outputs[0]].shape
        name = {relu_op: "relu", max_pool: "pool"}.get(call.op)  # no other window than 2x2 is put off
        # Group norm joins its groups again, which leaves the pixels as they are.
        is_regrouping = not chain and len(before) == 5 and after == (before[0], before[1] * before[2], *before[3:])
        is_taken_in = (is_regrouping and call.op.name == "reshape") or (name and not more[name])
        if call.is_recorded != norm.is_recorded or not is_taken_in:
            break
        more |= {name: True} if name else {}
        chain.append(users[0])
        last = call.outputs[0]

    arrays = [cupy.broadcast_to(cupy.empty((), slots[i].dtype), slots[i].shape) for i in norm.inputs]
    merged = norm._replace(op=_NORMS[norm.op], settings=(*norm.settings, *more.items()), has_kernel=True)
    if not seam.find(merged.op.name, *merged.op.arguments(arrays, dict(merged.settings))):
        return {}
    changes: dict[int, Call | None] = dict.fromkeys(chain)
    if chain and calls[chain[0]].op.name == "reshape":
        regrouping = calls[chain[0]]._replace(settings=(("shape", slots[last].shape),), outputs=(last,))
        return changes | {first: merged, chain[0]: regrouping}
    return changes | {first: merged._replace(outputs=(last, *norm.outputs[1:]))}
