"""The usual cross-entropy as one node in place of a dozen."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from minidl.backend.seam import fast
from minidl.fast.cpu.buffers import empty
from minidl.fast.cpu.compiler import Doubles, Floats, Ints, Loop
from minidl.fast.cpu.layout import are_float32, row_major
from minidl.fast.cpu.team import parts_for, run, share_of
from minidl.fast.cpu.vectors import at


@Loop
def _losses(
    part: int, parts: int, logits: Floats, labels: Ints, rows: int, classes: int, slopes: Floats, totals: Doubles
) -> None:
    """Each part's summed loss and count of labels, and softmax - one_hot. Labels that are no class are ignored."""
    start, stop = share_of(rows, part, parts)
    loss = count = 0.0
    for i in range(start, stop):
        row, slope, label = at(logits, i * classes), at(slopes, i * classes), labels[i]
        peak, total = row[0], 0.0
        for c in range(classes):
            peak = max(peak, row[c])
        for c in range(classes):
            slope[c] = math.exp(row[c] - peak)
            total += slope[c]
        counted = 0 <= label < classes
        for c in range(classes):
            slope[c] = slope[c] / total - (c == label) if counted else 0
        if counted:
            loss, count = loss + math.log(total) - (row[label] - peak), count + 1
    totals[2 * part], totals[2 * part + 1] = loss, count


def _accepts(
    logits: np.ndarray, labels: np.ndarray, weight: Any, *, ignore_index: int, reduction: str, smoothing: float
) -> bool:
    plain = weight is None and reduction == "mean" and not smoothing
    return plain and logits.ndim == 2 and not 0 <= ignore_index < logits.shape[1] and are_float32(logits)


@fast("cross_entropy", "cpu", _accepts)
def _cross_entropy(logits: np.ndarray, labels: np.ndarray, weight: None, **settings: Any) -> tuple[Any, Any]:
    parts = parts_for(4 * logits.size, len(logits))
    slopes, totals = empty(*logits.shape), np.empty((parts, 2))
    run(_losses, parts, row_major(logits), labels.astype(np.int64), *logits.shape, slopes, totals)
    loss, count = map(sum, totals.T.tolist())
    count = max(count, 1)
    return np.float32(loss / count), lambda dy, wanted: [slopes * (dy / count), None, None]
