"""The usual cross-entropy as one node in place of a dozen. Its arrays are small, so NumPy does the work."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from minidl.backend.cpu.layout import are_float32
from minidl.backend.seam import fast


def _accepts(
    logits: np.ndarray, labels: np.ndarray, weight: Any, *, ignore_index: int, reduction: str, smoothing: float
) -> bool:
    plain = weight is None and reduction == "mean" and not smoothing
    return plain and logits.ndim == 2 and are_float32(logits) and not (labels == ignore_index).any()


@fast("cross_entropy", "cpu", _accepts)
@np.errstate(all="ignore")
def _cross_entropy(logits: np.ndarray, labels: np.ndarray, weight: None, **settings: Any) -> tuple[np.ndarray, Any]:
    rows = np.arange(len(logits))
    shifted = logits - logits.max(1, keepdims=True)
    exponentials = np.exp(shifted)
    totals = exponentials.sum(1)

    @np.errstate(all="ignore")
    def backward(dy: np.ndarray, wanted: Sequence[bool]) -> list[np.ndarray | None]:
        gradient = exponentials / totals[:, None]
        gradient[rows, labels] -= 1
        return [gradient * (dy / len(rows)), None, None]

    return (np.log(totals) - shifted[rows, labels]).sum() / len(rows), backward
