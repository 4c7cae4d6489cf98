"""Losses that compare two tensors of one shape, value by value. `reduction` is "mean", "sum" or "none"."""

import functools
from typing import Any

from minidl.backend.checks import refuse_where
from minidl.backend.seam import Function
from minidl.layers.module import Module
from minidl.ops.elementwise import softplus, where
from minidl.tensor import Tensor
from minidl.tensor.arguments import checked
from minidl.tensor.dtypes import float_type, widened

_LEAST_DIVISOR = 1e-12


def _paired(input: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    if input.shape != target.shape:
        raise ValueError(
            f"the input has shape {input.shape} and the target {target.shape}, and broadcasting them would compare "
            "the wrong pairs. Give them one shape, with squeeze(), view_as() or expand_as()."
        )
    input, target = float_type(input, target)
    return widened(input), widened(target)


def older_flags(loss: Function) -> Function:
    """Lets a loss take `size_average` and `reduce`, the keywords that PyTorch had before `reduction`."""

    @functools.wraps(loss)
    def call(*args: Any, size_average: bool | None = None, reduce: bool | None = None, **keywords: Any) -> Any:
        if loss.__name__ == "__init__" and sum(isinstance(x, Tensor) for x in args) > 1:
            name = type(args[0]).__name__
            raise TypeError(f"{name} is a class. Make the loss first, and then call it: nn.{name}()(output, target).")
        if size_average is not None or reduce is not None:  # as in PyTorch, they overrule `reduction`
            keywords["reduction"] = (
                "none" if reduce not in (None, True) else "mean" if size_average in (None, True) else "sum"
            )
        return loss(*args, **keywords)

    return call  # type: ignore[return-value]


def refuse_swapped(input: Tensor, target: Tensor) -> None:
    """Refuse labels in the place of the model's output, and that output in theirs."""
    if input.requires_grad or not target.is_floating_point():
        return
    are_whole = not input.is_floating_point()
    if (are_whole and target.requires_grad) or (input.ndim == target.ndim - 1 and (are_whole or target.requires_grad)):
        raise ValueError(
            f"the arguments look swapped: got {input.dtype} of shape {input.shape}, then {target.dtype} of shape "
            f"{target.shape}. A loss takes the model's output first and the labels second."
        )


def _weighted(losses: Tensor, weight: Tensor | None) -> Tensor:
    """`weight` may broadcast to the losses, but not the other way."""
    return losses if weight is None else losses * weight.expand_as(losses)


def reduced(losses: Tensor, reduction: str) -> Tensor:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f'reduction must be "mean", "sum" or "none", got {reduction!r}')
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.mean()


@older_flags
@checked
def mse_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """(input - target)^2"""
    input, target = _paired(input, target)
    return reduced((input - target).square(), reduction)


@older_flags
@checked
def l1_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """|input - target|"""
    input, target = _paired(input, target)
    return reduced((input - target).abs(), reduction)


@older_flags
@checked
def smooth_l1_loss(input: Tensor, target: Tensor, *, reduction: str = "mean", beta: float = 1.0) -> Tensor:
    """d^2 / (2 beta) where d = |input - target| is below `beta`, otherwise d - beta / 2."""
    if beta < 0:
        raise ValueError(f"beta must be 0 or more, got {beta}")
    input, target = _paired(input, target)
    error = input - target
    return reduced(where(error.abs() < beta, error.square() / (2 * beta or 1), error.abs() - beta / 2), reduction)


@older_flags
@checked
def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """-weight * (pos_weight * target * log p + (1 - target) * log(1 - p)), with p = sigmoid(input)."""
    refuse_swapped(input, target)
    input, target = _paired(input, target)
    losses = _weighted(target * softplus(-input), pos_weight) + (1 - target) * softplus(input)
    return reduced(_weighted(losses, weight), reduction)


@older_flags
@checked
def binary_cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, reduction: str = "mean"
) -> Tensor:
    """-weight * (target * log p + (1 - target) * log(1 - p)) for probabilities p.

    Each log is at least -100. The slope is (p - target) / (p (1 - p)), whose divisor is at least 1e-12.
    """
    refuse_swapped(input, target)
    input, target = _paired(input, target)
    message = "binary_cross_entropy takes probabilities, but got {value}. For logits, use the _with_logits form."
    values = input._values
    refuse_where((values < 0) | (values > 1), values, ValueError, message)
    is_steep = input * (1 - input) < _LEAST_DIVISOR
    held = where(is_steep, input.detach(), input)
    log_p, log_q = (where(p == 0, -100, where(p == 0, 1, p).log().clamp(min=-100)) for p in (held, 1 - held))
    # This term is 0, but gives the slope at the edges, where a sure and wrong answer would otherwise never be mended.
    edge = where(is_steep, input - input.detach(), 0) * (input - target).detach() / _LEAST_DIVISOR
    return reduced(_weighted(edge - target * log_p - (1 - target) * log_q, weight), reduction)


@older_flags
@checked
def kl_div(input: Tensor, target: Tensor, *, reduction: str = "mean", log_target: bool = False) -> Tensor:
    """target * (log target - input), for log-probabilities `input`. "batchmean" sums and divides by len(input)."""
    input, target = _paired(input, target)
    log_of_target = target if log_target else where(target == 0, 1, target).log()  # 0 log 0 is 0
    losses = (target.exp() if log_target else target) * (log_of_target - input)
    return losses.sum() / len(input) if reduction == "batchmean" else reduced(losses, reduction)


class MSELoss(Module):
    """`F.mse_loss` as a layer."""

    @older_flags
    def __init__(self, *, reduction: str = "mean") -> None:
        self.reduction = reduction

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return mse_loss(input, target, reduction=self.reduction)


class L1Loss(Module):
    """`F.l1_loss` as a layer."""

    @older_flags
    def __init__(self, *, reduction: str = "mean") -> None:
        self.reduction = reduction

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return l1_loss(input, target, reduction=self.reduction)


class SmoothL1Loss(Module):
    """`F.smooth_l1_loss` as a layer."""

    @older_flags
    def __init__(self, *, reduction: str = "mean", beta: float = 1.0) -> None:
        self.reduction, self.beta = reduction, beta

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return smooth_l1_loss(input, target, reduction=self.reduction, beta=self.beta)


class BCELoss(Module):
    """`F.binary_cross_entropy` as a layer."""

    weight: Tensor | None

    @older_flags
    def __init__(self, weight: Tensor | None = None, *, reduction: str = "mean") -> None:
        self.register_buffer("weight", weight)
        self.reduction = reduction

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return binary_cross_entropy(input, target, self.weight, reduction=self.reduction)


class BCEWithLogitsLoss(Module):
    """`F.binary_cross_entropy_with_logits` as a layer."""

    weight: Tensor | None
    pos_weight: Tensor | None

    @older_flags
    def __init__(
        self, weight: Tensor | None = None, *, reduction: str = "mean", pos_weight: Tensor | None = None
    ) -> None:
        self.register_buffer("weight", weight)
        self.register_buffer("pos_weight", pos_weight)
        self.reduction = reduction

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return binary_cross_entropy_with_logits(
            input, target, self.weight, reduction=self.reduction, pos_weight=self.pos_weight
        )


class KLDivLoss(Module):
    """`F.kl_div` as a layer."""

    @older_flags
    def __init__(self, *, reduction: str = "mean", log_target: bool = False) -> None:
        self.reduction, self.log_target = reduction, log_target

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return kl_div(input, target, reduction=self.reduction, log_target=self.log_target)
