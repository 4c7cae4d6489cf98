"""Adam (arXiv:1412.6980) and AdamW (arXiv:1711.05101)."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from minidl.backend.device import Array, array_module
from minidl.backend.seam import kernel
from minidl.optim.optimizer import Optimizer
from minidl.optim.update import Update
from minidl.tensor import Tensor


@Update
@kernel
def _adam_update(
    weights: list[Array],
    grads: list[Array],
    means: list[Array],
    squares: list[Array],
    steps: list[Array],
    *,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
    decoupled: bool,
    eps_first: bool,
) -> None:
    xp, (beta1, beta2) = array_module(weights[0]), betas
    for w, g, m, v, step in zip(weights, grads, means, squares, steps, strict=True):
        if decoupled:
            w *= 1 - lr * weight_decay
        elif weight_decay:
            g = g + weight_decay * w
        step += 1
        m += (1 - beta1) * (g - m)
        v += (1 - beta2) * (g * g - v)
        t = step.astype(np.float64)  # in float32, 1 - 0.999 ** t keeps only four digits
        m_bias, root_v_bias = (1 - beta1**t).astype(w.dtype), xp.sqrt(1 - beta2**t).astype(w.dtype)
        w -= (lr * root_v_bias / m_bias) * m / (xp.sqrt(v) + (eps if eps_first else eps * root_v_bias))


class Adam(Optimizer):
    """m and v average g and g^2 at the rates `betas`;  w -= lr * m' / (sqrt(v') + eps), with m' = m / (1 - beta1^t).

    v' is v corrected likewise, and g includes weight_decay * w. With `eps_before_correction`, eps is added to sqrt(v)
    in place of sqrt(v'), as in the paper's shortcut and in dlib.
    """

    _decoupled = False

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        *,
        eps_before_correction: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
    ) -> None:
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas must be two numbers from 0 to below 1, got {betas}")
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})
        self.eps_before_correction = eps_before_correction

    def _refuse_absent_settings(self, group: dict[str, Any]) -> None:
        super()._refuse_absent_settings(group)
        if group.get("decoupled_weight_decay") and group["weight_decay"] and not self._decoupled:
            raise ValueError("Adam adds the weight decay to the gradient. For decoupled_weight_decay, use AdamW.")

    def _update(self, params: list[Tensor], settings: dict[str, Any]) -> None:
        state = [self._state_of(params, name) for name in ("exp_avg", "exp_avg_sq", "step")]
        _adam_update(params, *state, **settings, decoupled=self._decoupled, eps_first=self.eps_before_correction)


class AdamW(Adam):
    """Adam, with the decay kept out of the gradient: w *= 1 - lr * weight_decay before each step."""

    _decoupled = True

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay)
