"""Stochastic gradient descent."""

from collections.abc import Iterable
from typing import Any

from minidl.backend.device import Array
from minidl.optim.optimizer import Optimizer
from minidl.tensor import Tensor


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
    ) -> None:
        if nesterov and not momentum:
            raise ValueError("nesterov=True needs a momentum above 0")
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "nesterov": nesterov})

    def _update(self, params: list[Tensor], weights: list[Array], grads: list[Array], group: dict[str, Any]) -> None:
        momentum, decay = group["momentum"], group["weight_decay"]
        for p, w, g in zip(params, weights, grads, strict=True):
            g = g + decay * w if decay else g
            if momentum:
                (velocity,) = self._state_arrays([p], "momentum_buffer")
                velocity[...] = momentum * velocity + g
                g = g + momentum * velocity if group["nesterov"] else velocity
            w -= group["lr"] * g
