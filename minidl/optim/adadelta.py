"""Adadelta (arXiv:1212.5701)."""

from collections.abc import Iterable
from typing import Any

from minidl.backend.device import Array, array_module
from minidl.optim.optimizer import Optimizer
from minidl.optim.update import Update
from minidl.tensor import Tensor


@Update
def _adadelta_update(
    weights: list[Array],
    grads: list[Array],
    steps: list[Array],
    squares: list[Array],
    squared_changes: list[Array],
    *,
    lr: float,
    rho: float,
    eps: float,
    weight_decay: float,
) -> None:
    xp = array_module(weights[0])
    for w, g, step, v, u in zip(weights, grads, steps, squares, squared_changes, strict=True):
        if weight_decay:
            g = g + weight_decay * w
        step += 1
        v += (1 - rho) * (g * g - v)
        change = g * xp.sqrt(u + eps) / xp.sqrt(v + eps)
        u += (1 - rho) * (change * change - u)
        w -= lr * change


class Adadelta(Optimizer):
    """d = g * sqrt(u + eps) / sqrt(v + eps);  w -= lr * d, where v and u average g^2 and d^2 at the rate `rho`.

    g includes weight_decay * w.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        *,
        foreach: bool | None = None,
        capturable: bool = False,
    ) -> None:
        if not 0 <= rho <= 1:
            raise ValueError(f"rho must be from 0 to 1, got {rho}")
        super().__init__(params, {"lr": lr, "rho": rho, "eps": eps, "weight_decay": weight_decay})

    def _update(self, params: list[Tensor], settings: dict[str, Any]) -> None:
        state = [self._state_of(params, name) for name in ("step", "square_avg", "acc_delta")]
        _adadelta_update(params, *state, **settings)
