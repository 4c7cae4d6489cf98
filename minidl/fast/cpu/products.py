"""Matrix products: our own loop for float32 matrices, and BLAS on a short leash for the rest."""

from __future__ import annotations

import math
import os
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from minidl.backend.seam import fast
from minidl.backend.threads import get_num_threads
from minidl.fast.cpu.gemm import batched_matmul, matmul
from minidl.fast.cpu.layout import are_float32, row_major
from minidl.fast.cpu.reductions import sum_rows

_TINY = 2**15  # multiplications; BLAS starts no thread for so few, and returns before our loop would start
_HUGE = 2**27  # multiplications; enough to pay for BLAS's threads, which spin on for a while and slow ours

_blas = ThreadpoolController().select(user_api="blas")
_blas_setting = threading.Lock()  # it is process-wide
if sys.platform != "win32":
    os.register_at_fork(
        before=_blas_setting.acquire, after_in_parent=_blas_setting.release, after_in_child=_blas_setting.release
    )


def _multiplications(a: np.ndarray, b: np.ndarray) -> int:
    return max(a.size * b.shape[-1], b.size * a.shape[-2])


def _suits_our_loop(a: np.ndarray, b: np.ndarray) -> bool:
    return max(a.ndim, b.ndim) <= 4 and are_float32(a, b) and b.shape[-1] >= 4 and _multiplications(a, b) > _TINY


@fast("matrix_product", "cpu", _suits_our_loop)
def _our_product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a.size == math.prod(a.shape[-2:]) and b.size == math.prod(b.shape[-2:]):
        return matmul(a.reshape(a.shape[-2:]), b.reshape(b.shape[-2:]))[(None,) * (max(a.ndim, b.ndim) - 2)]
    return batched_matmul(a, b)


@fast("matrix_product", "cpu", lambda a, b: _multiplications(a, b) > _TINY)
def _blas_product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    with _blas_setting, _blas.limit(limits=get_num_threads() if _multiplications(a, b) > _HUGE else 1):
        return a @ b


def _accepts_linear(x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None) -> bool:
    return weight.ndim == 2 and are_float32(x, weight, bias) and (bias is None or bias.shape == weight.shape[:1])


@fast("linear", "cpu", _accepts_linear)
def _linear(x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None) -> tuple[np.ndarray, Callable[..., Any]]:
    def backward(dy: np.ndarray, wanted: Sequence[bool]) -> tuple[np.ndarray | None, ...]:
        dy = _as_matrix(dy)
        dx = matmul(dy, weight).reshape(x.shape) if wanted[0] else None
        return dx, matmul(dy.T, rows) if wanted[1] else None, sum_rows(row_major(dy)[None])[0] if wanted[2] else None

    rows = _as_matrix(x)
    y = matmul(rows, weight.T, None if bias is None else row_major(bias))
    return y.reshape(*x.shape[:-1], -1), backward


def _as_matrix(x: np.ndarray) -> np.ndarray:
    return x if x.ndim == 2 else row_major(x).reshape(-1, x.shape[-1])
