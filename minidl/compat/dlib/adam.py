"""dlib's Adam update."""

from collections.abc import Sequence
from typing import NamedTuple

from minidl.compat.dlib.arithmetic import check_shape, span
from minidl.layers import functional as F
from minidl.ops.shapes import stack
from minidl.optim import Adam
from minidl.tensor import Tensor
from minidl.tensor.modes import no_grad


class AdamRun(NamedTuple):
    """Every step, stacked along a first axis, and the two averages and the weight after the last."""

    steps: Tensor
    m: Tensor
    v: Tensor
    w_final: Tensor


@no_grad()
def compute_adam_update(
    w: Tensor,
    grads: Tensor | Sequence[Tensor],
    learning_rate: float = 0.001,
    weight_decay: float = 0.0005,
    momentum1: float = 0.9,
    momentum2: float = 0.999,
    begin: int = 0,
    end: int | None = None,
) -> AdamRun:
    """Run Adam from w, one step for each of `grads`, on the flat indices begin <= i < end. Elsewhere steps are 0.

    To train with this update, use `optim.Adam(..., eps_before_correction=True)`.
    """
    part = span("the range", begin, w.numel() if end is None else end, w.numel())
    if not len(grads):
        raise ValueError("compute_adam_update needs at least one gradient")

    def like_w(values: Tensor) -> Tensor:
        return F.pad(values, (part.start, w.numel() - part.stop)).view(w.shape).to(w.dtype)

    moving = w.flatten()[part].double().clone()  # in float32, after - before would lose a small step
    adam = Adam([moving], learning_rate, (momentum1, momentum2), 1e-8, weight_decay, eps_before_correction=True)
    steps = []
    for grad in grads:
        check_shape("a gradient", grad, w.shape)
        before, moving.grad = moving.clone(), grad.flatten()[part].double()
        adam.step()
        steps.append(like_w(moving - before))
    state, w_final = adam.state[moving], w.flatten().clone()
    w_final[part] = moving
    return AdamRun(stack(steps), like_w(state["exp_avg"]), like_w(state["exp_avg_sq"]), w_final.view(w.shape))
