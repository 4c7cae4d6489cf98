"""Muon: momentum, with each matrix's update made nearly orthogonal."""

import math
from collections.abc import Iterable
from typing import Any

from minidl.backend.device import Array, array_module
from minidl.ops.products import matrix_product
from minidl.optim.optimizer import Optimizer
from minidl.optim.update import Update
from minidl.tensor import Tensor

_RATE_FACTORS = {
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
}


def _orthogonalized(x: Array, coefficients: tuple[float, float, float], steps: int, eps: float) -> Array:
    """Each Newton-Schulz step takes every singular value s to a s + b s^3 + c s^5, which moves it towards 1."""
    if x.shape[0] > x.shape[1]:  # x x' is the smaller square that way
        return _orthogonalized(x.T, coefficients, steps, eps).T
    xp, (a, b, c) = array_module(x), coefficients
    x = x / xp.maximum(xp.sqrt((x * x).sum()), eps)
    for _ in range(steps):
        square = matrix_product(x, x.T)
        x = a * x + matrix_product(b * square + c * matrix_product(square, square), x)
    return x


@Update
def _muon_update(
    weights: list[Array],
    grads: list[Array],
    means: list[Array],
    *,
    lr: float,
    weight_decay: float,
    momentum: float,
    nesterov: bool,
    ns_coefficients: tuple[float, float, float],
    eps: float,
    ns_steps: int,
    adjust_lr_fn: str | None,
) -> None:
    for w, g, m in zip(weights, grads, means, strict=True):
        m += (1 - momentum) * (g - m)
        direction = (g + momentum * (m - g) if nesterov else m).astype(w.dtype, copy=False).reshape(len(w), -1)
        change = _orthogonalized(direction, ns_coefficients, ns_steps, eps)
        if weight_decay:
            w *= 1 - lr * weight_decay
        w -= lr * _RATE_FACTORS[adjust_lr_fn or "original"](*change.shape) * change.reshape(w.shape)


class Muon(Optimizer):
    """m averages g at the rate `momentum`;  w = w (1 - lr weight_decay) - lr k U V', where U S V' is the SVD of m.

    With `nesterov`, it is the SVD of g + momentum (m - g). `ns_steps` steps of an iteration approximate U V'.
    k is sqrt(max(1, rows / columns)), or 0.2 sqrt(max(rows, columns)) if `adjust_lr_fn` is "match_rms_adamw".
    A convolution's weight counts as a matrix with a row for each filter. Give biases and norms to another optimizer.
    The iteration runs in float32 or wider, where PyTorch's rounds to bfloat16.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
    ) -> None:
        defaults: dict[str, Any] = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "eps": eps}
        defaults |= {"ns_coefficients": ns_coefficients, "ns_steps": ns_steps, "adjust_lr_fn": adjust_lr_fn}
        super().__init__(params, defaults | {"nesterov": nesterov})

    def _check_group(self, group: dict[str, Any]) -> None:
        super()._check_group(group)
        if group["adjust_lr_fn"] not in (None, *_RATE_FACTORS):
            raise ValueError(f"adjust_lr_fn must be one of {list(_RATE_FACTORS)}, got {group['adjust_lr_fn']!r}")
        if len(group["ns_coefficients"]) != 3:
            raise ValueError(f"ns_coefficients must be three numbers, got {group['ns_coefficients']}")
        if not isinstance(group["ns_steps"], int) or not 0 <= group["ns_steps"] < 100:
            raise ValueError(f"ns_steps must be a whole number from 0 to 99, got {group['ns_steps']}")
        for p in group["params"]:
            if p.ndim < 2 or not p.numel():
                raise ValueError(
                    f"Muon updates matrices and convolutions' weights, but got a parameter of shape {p.shape}. "
                    "Give it those with p.ndim >= 2, and the others to SGD or AdamW."
                )

    def _update(self, params: list[Tensor], settings: dict[str, Any]) -> None:
        _muon_update(params, self._state_of(params, "momentum_buffer"), **settings)
