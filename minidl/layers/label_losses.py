"""Losses for class labels. `reduction` is "mean", "sum" or "none"."""

from minidl.backend.checks import refuse_where
from minidl.layers.module import Module
from minidl.layers.value_losses import older_flags, reduced, refuse_swapped
from minidl.ops.elementwise import where
from minidl.tensor import Tensor
from minidl.tensor.arguments import checked
from minidl.tensor.fusable import fusable
from minidl.tensor.places import Shape
from minidl.tensor.primitive import Kind, arrays_of


@older_flags
@checked
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """-weight[target] * log softmax(input)[target], for logits (N, C, ...) and labels (N, ...).

    The mean divides by the total weight of the labels that are not `ignore_index`, and is 0 if there are none.
    `label_smoothing` spreads that share of each label evenly over the classes. `target` may also hold
    class probabilities in the shape of the logits; the mean is then over the samples.
    """
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, got {label_smoothing}")
    refuse_swapped(input, target)
    if input.ndim == 1 and target.ndim == 0:  # one sample, without a batch axis
        input, target, reduction = input[None], target[None], "sum" if reduction == "none" else reduction
    if target.is_floating_point() and target.shape == input.shape and input.ndim > 1 and input.shape[1] > 1:
        return _probability_loss(input, target, weight, ignore_index, reduction, label_smoothing)
    _check_labels(input, target, weight, ignore_index, reduction)
    return _cross_entropy(
        input, target, weight, ignore_index=ignore_index, reduction=reduction, smoothing=label_smoothing
    )


@older_flags
@checked
def nll_loss(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """As `cross_entropy`, but `input` already holds log-probabilities."""
    refuse_swapped(input, target)
    if input.ndim == 1 and target.ndim == 0:
        input, target, reduction = input[None], target[None], "sum" if reduction == "none" else reduction
    _check_labels(input, target, weight, ignore_index, reduction)
    return _label_loss(input, target, weight, ignore_index, reduction, smoothing=0)


@fusable(Kind.OTHER, shape=lambda logits, labels, weight, reduction, **_: labels if reduction == "none" else ())
def _cross_entropy(
    logits: Tensor, labels: Tensor, weight: Tensor | None, *, ignore_index: int, reduction: str, smoothing: float
) -> Tensor:
    return _label_loss(logits.log_softmax(1), labels, weight, ignore_index, reduction, smoothing)


def _label_loss(
    log_probs: Tensor, labels: Tensor, weight: Tensor | None, ignore_index: int, reduction: str, smoothing: float
) -> Tensor:
    counted = labels.long() != ignore_index
    labels = where(counted, labels, 0)
    if weight is not None:
        log_probs = log_probs * weight.view(-1, *[1] * (labels.ndim - 1))
    losses = -log_probs.gather(1, labels.unsqueeze(1)).squeeze(1)
    if smoothing:
        losses = (1 - smoothing) * losses - smoothing * log_probs.mean(1)
    losses = where(counted, losses, 0)
    if reduction != "mean":
        return losses.sum() if reduction == "sum" else losses
    total_weight = (counted if weight is None else counted * weight[labels]).sum()
    return losses.sum() / where(total_weight == 0, 1, total_weight)


def _probability_loss(
    logits: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int, reduction: str, smoothing: float
) -> Tensor:
    classes = logits.shape[1]
    if ignore_index >= 0 or (weight is not None and weight.shape != (classes,)):
        raise ValueError(f"with probabilities as targets there is no ignore_index, and weight has {classes} values")
    shares = (1 - smoothing) * target + smoothing / classes
    if weight is not None:
        shares = shares * weight.view(-1, *[1] * (logits.ndim - 2))
    return reduced(-(shares * logits.log_softmax(1)).sum(1), reduction)


def _check_labels(scores: Tensor, labels: Tensor, weight: Tensor | None, ignore_index: int, reduction: str) -> None:
    if scores.device is not labels.device:
        arrays_of("the loss", [scores, labels])  # which refuses them
    values = labels._values
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f'reduction must be "mean", "sum" or "none", got {reduction!r}')
    if scores.ndim < 2 or labels.shape != scores.shape[:1] + scores.shape[2:]:
        raise ValueError(
            f"the loss takes scores (N, C, ...) and one label for each sample (N, ...), got {scores.shape} and "
            f"{labels.shape}. {_remedy(scores.shape, labels.shape)}"
        )
    if labels.dtype.kind not in "iu":
        raise TypeError(f"labels are class numbers, so they must be integers, not {labels.dtype}. Use labels.long().")
    classes = scores.shape[1]
    if weight is not None and weight.shape != (classes,):
        raise ValueError(f"weight needs one value for each of the {classes} classes, got shape {weight.shape}")
    message = f"label {{value}} is out of range for {classes} classes: use 0 to {classes - 1}, or add outputs"
    refuse_where(((values < 0) | (values >= classes)) & (values != ignore_index), values, IndexError, message)


def _remedy(scores: Shape, labels: Shape) -> str:
    if len(scores) < 2:
        return "Pass a score for every class, without argmax. For one score a sample, use a binary cross entropy."
    if scores[:1] != labels[:1]:
        return "The numbers of samples differ: look for a view(-1, ...) or flatten() that changed the first axis."
    if labels == scores and scores[1] > 1:
        return "Turn one-hot labels into numbers with argmax(1)."
    if labels == (scores[0], 1, *scores[2:]):
        return "Drop the labels' extra axis with squeeze(1)."
    if labels == scores[:-1]:
        return "The classes must be on axis 1: use scores.flatten(0, -2) and labels.flatten()."
    return "For one label a sample, the model must end in shape (N, C), as after nn.Flatten() and nn.Linear."


class CrossEntropyLoss(Module):
    """`F.cross_entropy` as a layer."""

    weight: Tensor | None

    @older_flags
    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        self.register_buffer("weight", weight)
        self.ignore_index, self.reduction, self.label_smoothing = ignore_index, reduction, label_smoothing

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )


class NLLLoss(Module):
    """`F.nll_loss` as a layer."""

    weight: Tensor | None

    @older_flags
    def __init__(self, weight: Tensor | None = None, *, ignore_index: int = -100, reduction: str = "mean") -> None:
        self.register_buffer("weight", weight)
        self.ignore_index, self.reduction = ignore_index, reduction

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return nll_loss(input, target, self.weight, ignore_index=self.ignore_index, reduction=self.reduction)
