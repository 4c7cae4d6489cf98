"""Matrix products on cuBLAS, in a form that a graph can record."""

import ctypes
import math
from typing import Any

import cupy
import numpy as np

from minidl.backend.device import Array
from minidl.backend.replay import current_graph
from minidl.backend.seam import fast
from minidl.fast.cuda.libraries import DATA_TYPES, call, create, current_stream, one_and_zero, per_thread

_COMPUTE_32F, _COMPUTE_64F, _DEFAULT_ALGORITHM = 68, 70, -1
_DISALLOW_REDUCED_PRECISION_REDUCTION = 16
_WORKSPACE_BYTES = 32 * 2**20  # what NVIDIA advises for its largest GPUs


@per_thread
def _session() -> tuple[ctypes.c_void_p, Array]:
    """The handle, and a workspace of ours, without which cuBLAS would allocate inside a graph."""
    handle = create("cublasCreate_v2")
    call("cublasSetMathMode", handle, _DISALLOW_REDUCED_PRECISION_REDUCTION)
    return handle, cupy.empty(_WORKSPACE_BYTES, np.uint8)


def _operand(x: Array, batch: tuple[int, ...]) -> tuple[Array, int, int, int]:
    """x in a layout that cuBLAS reads; whether that is transposed; its row length; the step to its next matrix."""
    shared = math.prod(x.shape[:-2]) == 1
    if not shared:
        x = cupy.broadcast_to(x, batch + x.shape[-2:])
    transposed = not x.flags.c_contiguous and x.swapaxes(-1, -2).flags.c_contiguous
    if not transposed:
        x = cupy.ascontiguousarray(x)
    return x, int(transposed), x.shape[-2 if transposed else -1], 0 if shared else x.shape[-2] * x.shape[-1]


def _accepts(a: Array, b: Array) -> bool:
    return a.dtype == b.dtype and a.dtype in DATA_TYPES and a.shape[-1] == b.shape[-2]


@fast("matrix_product", "cuda", _accepts)
def matrix_product(a: Array, b: Array) -> Array:
    batch, (rows, inner), columns = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2:], b.shape[-1]
    if not a.size or not b.size:
        return cupy.zeros((*batch, rows, columns), a.dtype)
    if max(rows, inner, columns, math.prod(batch)) >= 2**31:
        raise ValueError("cuBLAS takes lengths below 2**31; split the product")
    y, count, kind = cupy.empty((*batch, rows, columns), a.dtype), math.prod(batch), DATA_TYPES[a.dtype]
    (a, a_turned, a_row, a_step), (b, b_turned, b_row, b_step) = _operand(a, batch), _operand(b, batch)

    def matrices(x: Array, row: int, step: int) -> list[Any]:
        return [x, kind, row, ctypes.c_longlong(step)] if count > 1 else [x, kind, row]

    (handle, workspace), (one, zero) = _session(), one_and_zero(a.dtype)
    call("cublasSetStream_v2", handle, current_stream())
    call("cublasSetWorkspace_v2", handle, workspace, ctypes.c_size_t(_WORKSPACE_BYTES))  # setting the stream resets it
    call(  # cuBLAS is column-major, so it is asked for y' = b' a'
        "cublasGemmStridedBatchedEx" if count > 1 else "cublasGemmEx",
        *(handle, b_turned, a_turned, columns, rows, inner),
        *(one, *matrices(b, b_row, b_step), *matrices(a, a_row, a_step)),
        *(zero, *matrices(y, columns, rows * columns)),
        *([count] if count > 1 else []),
        *(_COMPUTE_64F if a.dtype == np.float64 else _COMPUTE_32F, _DEFAULT_ALGORITHM),
    )
    return y


@fast("matrix_product", "cuda", lambda a, b: bool(current_graph()) and a.shape[-1] == b.shape[-2])
def recorded_integer_product(a: Array, b: Array) -> Array:
    """cuBLAS has no product of int64, and CuPy's own cannot always be recorded."""
    terms = a[..., None] * b[..., None, :, :]
    return terms.sum(-2).astype(terms.dtype)
