"""Cross-entropy, on the kernels in losses.cu."""

from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np

from minidl.backend.device import Array
from minidl.backend.seam import fast
from minidl.fast.cuda.launch import THREADS, blocks_for, c_struct, program, real_type, supported, threads_for
from minidl.fast.cuda.layout import row_major
from minidl.fast.cuda.pooling import Backward


def _accepts(logits: Array, labels: Array, weight: Array | None, **_: Any) -> bool:
    return supported(logits) and logits.ndim == 2 and weight is None


@fast("cross_entropy", "cuda", _accepts)
def cross_entropy(
    logits: Array, labels: Array, weight: None, *, ignore_index: int, reduction: str, smoothing: float
) -> tuple[Array, Backward]:
    logits, labels, real = row_major(logits), row_major(labels, np.dtype(np.int64)), real_type(logits)
    launch, (samples, classes) = program("losses", logits.dtype), logits.shape

    def targets() -> np.ndarray:
        return c_struct("Pqqd", labels, classes, ignore_index, smoothing)

    losses, saved, divisor = cupy.empty(samples, real), cupy.empty((samples, 2), real), None
    launch("sample_losses", samples, threads_for(classes), logits, targets(), losses, saved)
    if reduction != "none":
        total, divisor = cupy.empty((), real), cupy.empty((), real)
        launch("total_loss", 1, threads_for(samples), losses, targets(), samples, reduction == "mean", total, divisor)
        losses = total

    def backward(dy: Array, wanted: Sequence[bool]) -> list[Array | None]:
        dx, dy = cupy.empty(logits.shape, logits.dtype), cupy.ascontiguousarray(dy)
        launch("backward", blocks_for(dx.size), THREADS, logits, targets(), saved, dy, divisor, dx.size, dx)
        return [dx, None, None]

    return losses, backward
