"""The usual cross-entropy as one node in place of a dozen."""

import math
from collections.abc import Sequence
from typing import Any

from minidl.fast.cpu.kernels import kernel
from minidl.fast.cpu.language import PART, View, loop, shared, vectors, when
from minidl.fast.cpu.layout import with_dense_rows
from minidl.fast.cpu.planned import Planned, are_float32, empty, scratch
from minidl.fast.cpu.program import offer
from minidl.fast.cpu.team import launch, parts_for
from minidl.fast.cpu.values import Int, Value, Variable, constant, larger, where
from minidl.fast.cpu.vector_math import exp, log
from minidl.tensor.dtypes import float64, int64


@kernel
def _losses(logits: View, labels: View, ignored: Int, smoothing: Value, slopes: View, totals: View) -> None:
    """Each part's summed loss and count of labels, and softmax(logits) minus each class's share of the label."""
    classes, smoothing = logits.shape[1], smoothing.to("float")
    loss, count = Variable(constant(0, "double", 0)), Variable(constant(0, "double", 0))
    for i in shared(logits.shape[0]):
        row, label = logits[i], labels[i]
        peaks, powers, sums = Variable(constant(-math.inf)), Variable(constant(0)), Variable(constant(0))
        for c in vectors(classes):
            peaks.set(larger(c.elsewhere(row[c], -math.inf), peaks))
        peak = peaks.fold(larger)
        for c in vectors(classes):
            slopes[i, c] = (power := exp(shifted := row[c] - peak))
            powers += c.elsewhere(power, 0)
            sums += c.elsewhere(shifted, 0)
        is_counted, total = (label != ignored) & (label >= 0) & (label < classes), powers.sum()
        inverse, spread = 1 / total, smoothing / classes.to("float")
        for c in vectors(classes):
            share = where(c.numbers() == label.to("i32"), 1 - smoothing + spread, spread)
            slopes[i, c] = where(is_counted, slopes[i, c] * inverse - share, 0)
        with when(is_counted):
            expected = (1 - smoothing) * (row[label] - peak) + where(smoothing == 0, 0, spread * sums.sum())
            loss += (log(total) - expected).to("double")
            count += 1
    totals[PART, 0], totals[PART, 1] = loss, count


@kernel
def _mean(totals: View, y: View, divisor: View) -> None:
    loss, count = Variable(constant(0, "double", 0)), Variable(constant(0, "double", 0))
    for part in loop(totals.shape[0]):
        loss += totals[part, 0]
        count += totals[part, 1]
    y[()], divisor[()] = loss / larger(count, 1), larger(count, 1)


@kernel
def _scale(slopes: View, dy: View, divisor: View, dx: View) -> None:
    factor = dy[()] / divisor[()]
    for i in shared(slopes.shape[0]):
        for c in vectors(slopes.shape[1]):
            dx[i, c] = slopes[i, c] * factor


def _accepts(logits: Any, labels: Any, weight: Any, *, reduction: str, **settings: Any) -> bool:
    has_usual_labels = labels.dtype == int64 and labels.flags.aligned
    return weight is None and reduction == "mean" and logits.ndim == 2 and has_usual_labels and are_float32(logits)


@offer("cross_entropy", _accepts)
def _cross_entropy(logits: Planned, labels: Planned, weight: None, **settings: Any) -> tuple[Planned, Any]:
    parts, slopes, y, divisor = parts_for(8 * logits.size, len(logits)), empty(*logits.shape), empty(), empty()
    totals, numbers = scratch(parts, 2, dtype=float64), (settings["ignore_index"], float(settings["smoothing"]))
    launch(_losses, parts, with_dense_rows(logits), labels, *numbers, slopes, totals)
    launch(_mean, 1, totals, y, divisor)

    def backward(dy: Planned, wanted: Sequence[bool]) -> list[Planned | None]:
        launch(_scale, parts, slopes, dy, divisor, dx := empty(*logits.shape))
        return [dx, None, None]

    return y, backward
