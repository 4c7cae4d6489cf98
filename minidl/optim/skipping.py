"""Leaving out a step whose gradients hold inf or NaN. On a GPU, nothing is read back to decide that."""

from collections.abc import Sequence
from typing import Any

from minidl.backend import seam
from minidl.backend.device import CPU, Array, array_module
from minidl.ops.elementwise import where
from minidl.optim.optimizer import Optimizer
from minidl.optim.update import Update
from minidl.tensor import Tensor
from minidl.tensor.modes import OpSettings, Watcher, hidden_from, no_grad, watched_by
from minidl.tensor.primitive import Op, apply
from minidl.tensor.writes import overwrite, write_op


@seam.kernel
def _unscale(grads: list[Array], scale: Array) -> Array:
    xp = array_module(grads[0])
    finite = xp.ones((), bool)
    for grad in grads:
        grad /= scale
        finite &= xp.isfinite(grad).all()
    return ~finite


@write_op(reads=1, has_result=True)
def unscale(scale: Array, *grads: Array) -> Array:
    """Divide `grads` by `scale` in place, and return whether any of them holds inf or NaN."""
    return _unscale(list(grads), scale)


def gradients_of(optimizer: Optimizer) -> list[Tensor]:
    grads = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
    if not grads:
        raise RuntimeError("none of this optimizer's parameters has a gradient: call backward() first")
    return grads


def step_unless(skip: Tensor, optimizer: Optimizer) -> Any:
    """`optimizer.step()`, unless the boolean `skip` is true. A `step` that a user wrote needs `skip` to be read."""
    if skip.device == CPU or getattr(optimizer.step, "__func__", None) is not Optimizer.step:
        return None if skip.item() else optimizer.step()
    with watched_by(_Skipper(skip)):
        return optimizer.step()


class _Skipper(Watcher):
    """Makes each update depend on a flag on the GPU. A fast kernel reads the flag; any other update is undone."""

    wants_plain_ops = False

    def __init__(self, skip: Tensor) -> None:
        self.skip = skip

    def stand_in(self, op: Op, inputs: Sequence[Tensor], settings: OpSettings) -> list[Any] | None:
        if not isinstance(op, Update):
            return None
        with no_grad(), hidden_from(lambda watcher: watcher is self):
            if seam.find(op.name, *op.arguments([x._array for x in inputs], settings)):
                return apply(op, inputs, settings | {"skip": self.skip._array})
            before = [(target, target.clone()) for target in op.targets(inputs, settings)]
            outputs = apply(op, inputs, settings)
            for target, old in before:
                overwrite(where(self.skip, old, target), target)
            return outputs
