"""Stochastic gradient descent."""

from collections.abc import Iterable
from itertools import zip_longest
from typing import Any

from minidl.backend.device import Array
from minidl.backend.seam import kernel
from minidl.optim.optimizer import Optimizer
from minidl.optim.update import Update
from minidl.tensor import Tensor


@Update
@kernel
def _sgd_update(
    weights: list[Array],
    grads: list[Array],
    velocities: list[Array],  # empty without momentum
    *,
    lr: float,
    momentum: float,
    weight_decay: float,
    nesterov: bool,
) -> None:
    for w, g, velocity in zip_longest(weights, grads, velocities):
        if weight_decay:
            g = g + weight_decay * w
        if velocity is not None:
            velocity[...] = momentum * velocity + g
            g = g + momentum * velocity if nesterov else velocity
        w -= lr * g


class SGD(Optimizer):
    """g = grad + weight_decay * w;  b = momentum * b + g;  w -= lr * b, or lr * (g + momentum * b) if `nesterov`."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        momentum: float = 0,
        *,
        weight_decay: float = 0,
        nesterov: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
    ) -> None:
        if nesterov and not momentum:
            raise ValueError("nesterov=True needs a momentum above 0")
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "nesterov": nesterov})

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        for group in state["param_groups"]:
            group.setdefault("dampening", 0)  # PyTorch's SGD cannot go on from a state without it
        return state

    def _update(self, params: list[Tensor], settings: dict[str, Any]) -> None:
        velocities = self._state_of(params, "momentum_buffer") if settings["momentum"] else []
        _sgd_update(params, velocities, **settings)
