"""RMSprop, with the momentum and centering of arXiv:1308.0850."""

from collections.abc import Iterable
from itertools import zip_longest
from typing import Any

from minidl.backend.device import Array, array_module
from minidl.optim.optimizer import Optimizer
from minidl.optim.update import Update
from minidl.tensor import Tensor


@Update
def _rmsprop_update(
    weights: list[Array],
    grads: list[Array],
    steps: list[Array],
    squares: list[Array],
    means: list[Array],  # empty unless centered
    velocities: list[Array],  # empty without momentum
    *,
    lr: float,
    alpha: float,
    eps: float,
    weight_decay: float,
    momentum: float,
    centered: bool,
) -> None:
    xp = array_module(weights[0])
    for w, g, step, v, m, velocity in zip_longest(weights, grads, steps, squares, means, velocities):
        if weight_decay:
            g = g + weight_decay * w
        step += 1
        v += (1 - alpha) * (g * g - v)
        if centered:
            m += (1 - alpha) * (g - m)
        change = g / (xp.sqrt(v - m * m if centered else v) + eps)
        if velocity is not None:
            velocity[...] = change = momentum * velocity + change
        w -= lr * change


class RMSprop(Optimizer):
    """v averages g^2 at the rate `alpha`;  b = momentum * b + g / (sqrt(v) + eps);  w -= lr * b.

    g includes weight_decay * w. If `centered`, the square of g's own average is taken from v.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        *,
        foreach: bool | None = None,
        capturable: bool = False,
    ) -> None:
        if not 0 <= alpha <= 1:
            raise ValueError(f"alpha must be from 0 to 1, got {alpha}")
        defaults = {"lr": lr, "alpha": alpha, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"momentum": momentum, "centered": centered})

    def _update(self, params: list[Tensor], settings: dict[str, Any]) -> None:
        steps, squares = self._state_of(params, "step"), self._state_of(params, "square_avg")
        means = self._state_of(params, "grad_avg") if settings["centered"] else []
        velocities = self._state_of(params, "momentum_buffer") if settings["momentum"] else []
        _rmsprop_update(params, steps, squares, means, velocities, **settings)
