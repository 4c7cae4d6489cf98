"""The one pattern that has hand-written kernels: a norm, and the ReLU and 2x2 max pool that follow it."""

from collections.abc import Sequence
from typing import Any

from minidl.backend import seam
from minidl.fast.compiler.lowering import HALVING
from minidl.fast.compiler.trace import Call, Slot
from minidl.ops.elementwise import relu as relu_op
from minidl.ops.normalization import apply_statistics, normalize_over
from minidl.ops.pooling import max_pool
from minidl.tensor import Tensor
from minidl.tensor.fusable import fusable
from minidl.tensor.primitive import Kind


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


NORMS: dict[Any, Any] = {normalize_over: normalize_over_and_more, apply_statistics: apply_statistics_and_more}


def crosses_a_norm(calls: Sequence[Call], op: Any) -> bool:
    """Whether `op` would put a norm in one trace with work that the norm's kernel does not take in."""
    if op in NORMS:
        return any(call.op.kind is not Kind.VIEW for call in calls)
    return op.kind is not Kind.VIEW and op not in (relu_op, max_pool) and any(call.op in NORMS for call in calls)


def with_hand_written_kernel(
    calls: Sequence[Call], slots: Sequence[Slot], live: Sequence[int]
) -> dict[int, Call | None]:
    """By position, what replaces the first norm in `calls` and the ops that its kernel takes in. Empty if none does."""
    first = next((position for position, call in enumerate(calls) if call.op in NORMS), None)
    if first is None:
        return {}
    norm, chain = calls[first], list[int]()
    last, more = norm.outputs[0], {"relu": False, "pool": False}
    while last not in live and len(users := [p for p, call in enumerate(calls) if last in call.inputs]) == 1:
        call, before, after = calls[users[0]], slots[last].shape, slots[calls[users[0]].outputs[0]].shape
        name = (
            "relu"
            if call.op is relu_op
            else "pool"
            if call.op is max_pool and call.settings["window"] == HALVING
            else None
        )
        # Group norm joins its groups again, which leaves the pixels as they are.
        is_regrouping = (
            call.op.name == "reshape"
            and not chain
            and len(before) == 5
            and after == (before[0], before[1] * before[2], *before[3:])
        )
        if call.is_recorded != norm.is_recorded or not (is_regrouping or (name and not more[name])):
            break
        more |= {name: True} if name else {}
        chain.append(users[0])
        last = call.outputs[0]

    arrays = [
        slots[i].device.xp.broadcast_to(slots[i].device.xp.empty((), slots[i].dtype), slots[i].shape)
        for i in norm.inputs
    ]
    merged = norm._replace(op=NORMS[norm.op], settings=more)
    if not seam.find(merged.op.name, *NORMS[norm.op].arguments(arrays, norm.settings | more)):
        return {}
    changes: dict[int, Call | None] = dict.fromkeys(chain)
    if chain and calls[chain[0]].op.name == "reshape":
        return changes | {
            first: merged,
            chain[0]: calls[chain[0]]._replace(settings={"shape": slots[last].shape}, outputs=(last,)),
        }
    return changes | {first: merged._replace(outputs=(last, *norm.outputs[1:]))}
