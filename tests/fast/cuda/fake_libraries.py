"""cuBLAS and cuDNN for the stand-in, on raw addresses. Parameters are named and ordered as in NVIDIA's headers."""

import ctypes
import functools
from types import SimpleNamespace

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tests.fast.cuda.strict_array import enqueue, state, wait_for_device

_DTYPES = {0: np.dtype("float32"), 1: np.dtype("float64"), 2: np.dtype("float16")}
_WORKSPACE_BYTES, _NEEDS_TENSOR_CORES = 48, 2
_objects = {}
math_types_used = []


def _view(address, dtype, shape, steps):
    assert isinstance(address, ctypes.c_void_p)
    length = 1 + sum((n - 1) * step for n, step in zip(shape, steps, strict=True))
    flat = np.frombuffer((ctypes.c_char * (length * dtype.itemsize)).from_address(address.value), dtype)
    return as_strided(flat, shape, [step * dtype.itemsize for step in steps])


def _create(pointer):
    pointer.contents.value = len(_objects) + 1
    _objects[pointer.contents.value] = SimpleNamespace(groups=1, math_type=0, stream=0)


def _setter(*names):
    def set_fields(handle, *values):
        vars(_objects[handle.value]).update(zip(names, values, strict=True))

    return set_fields


def _set_stream(handle, stream):
    vars(_objects[handle.value]).update(stream=stream.value or 0, workspace=None)


def _check_call(handle, dtype, alpha, beta):
    assert _objects[handle.value].stream == state.stream.ptr, "the library would work on another stream"
    number = ctypes.c_double if dtype == np.float64 else ctypes.c_float
    assert [(type(f.contents), f.contents.value) for f in (alpha, beta)] == [(number, 1), (number, 0)]


def _gemm(handle, turn_a, turn_b, m, n, k, alpha, a, b, beta, c, count, compute_type, algorithm):
    dtype = _DTYPES[c[1]]
    _check_call(handle, dtype, alpha, beta)
    assert _objects[handle.value].workspace and algorithm == -1 and compute_type == (70 if dtype == np.float64 else 68)

    def matrices(address, kind, leading, step, rows, columns, turned):
        assert _DTYPES[kind] == dtype and type(step) is ctypes.c_longlong and leading >= (columns if turned else rows)
        steps = (leading, 1) if turned else (1, leading)  # column-major
        return _view(address, dtype, (count, rows, columns), (step.value, *steps))

    a, b, c = matrices(*a, m, k, turn_a), matrices(*b, k, n, turn_b), matrices(*c, m, n, 0)
    enqueue(lambda: np.copyto(c, np.matmul(a, b, dtype=np.promote_types(dtype, np.float32)), casting="same_kind"))


def _gemm_ex(*p):
    none = ctypes.c_longlong(0)
    _gemm(*p[:7], (*p[7:10], none), (*p[10:13], none), p[13], (*p[14:17], none), 1, *p[17:])


def _gemm_strided_batched_ex(*p):
    _gemm(*p[:7], p[7:11], p[11:15], p[15], p[16:20], *p[20:])


def _tensor(descriptor, address, is_filter):
    d = _objects[descriptor.value]
    assert d.format == 1 and hasattr(d, "k") == is_filter and address.value % 16 == 0
    shape = (d.k if is_filter else d.n, d.c, d.h, d.w)
    return _view(address, _DTYPES[d.data_type], shape, (d.h * d.w * d.c, 1, d.w * d.c, d.c))


def _convolve(direction, handle, alpha, of_a, a, of_b, b, geometry, algorithm, workspace, size, beta, of_out, out):
    pairs = (of_a, a), (of_b, b), (of_out, out)
    roles = {"Forward": "xwy", "BackwardData": "wyx", "BackwardFilter": "xyw"}[direction]
    arrays = {role: _tensor(*pair, role == "w") for role, pair in zip(roles, pairs, strict=True)}
    g, (x, w, y) = _objects[geometry.value], (arrays[role] for role in "xwy")
    _check_call(handle, x.dtype, alpha, beta)
    assert not _is_unsupported(g, algorithm)
    assert (g.mode, g.compute_type) == (1, 0) and size.value >= _WORKSPACE_BYTES and workspace.value
    assert x.dtype == w.dtype == y.dtype and x.shape[1] == w.shape[1] * g.groups and y.shape[:2] == (len(x), len(w))
    assert y.shape[2] == 1 + (x.shape[2] + 2 * g.pad_h - (w.shape[2] - 1) * g.dilation_h - 1) // g.u
    assert y.shape[3] == 1 + (x.shape[3] + 2 * g.pad_w - (w.shape[3] - 1) * g.dilation_w - 1) // g.v
    math_types_used[:] = [g.math_type]

    def work():
        padded = np.pad(x.astype(np.float32), [(0, 0), (0, 0), (g.pad_h,) * 2, (g.pad_w,) * 2])
        wide = {"x": padded, "w": w.astype(np.float32, order="C"), "y": y.astype(np.float32, order="C")}
        wide[roles[2]][...] = 0
        for i, j in np.ndindex(w.shape[2:]):
            seen = padded[:, :, i * g.dilation_h :: g.u, j * g.dilation_w :: g.v][:, :, : y.shape[2], : y.shape[3]]
            for group in range(g.groups):
                inputs, outputs = (slice(group * n, group * n + n) for n in (w.shape[1], len(w) // g.groups))
                parts = {"x": seen[:, inputs], "w": wide["w"][outputs, :, i, j], "y": wide["y"][:, outputs]}
                left, right, result = ({"x": "nchw", "w": "kc", "y": "nkhw"}[role] for role in roles)
                parts[roles[2]] += np.einsum(f"{left},{right}->{result}", parts[roles[0]], parts[roles[1]])
        wide["x"] = padded[:, :, g.pad_h : g.pad_h + x.shape[2], g.pad_w : g.pad_w + x.shape[3]]
        arrays[roles[2]][...] = wide[roles[2]]

    enqueue(work)


def _is_unsupported(geometry, algorithm):
    return algorithm == 0 or (algorithm == _NEEDS_TENSOR_CORES and geometry.math_type == 3)  # CUDNN_FMA_MATH


def _estimate(handle, of_a, of_b, geometry, of_out, requested, returned, results):
    returned.contents.value = 3
    results[0].algorithm, results[0].status = 0, 3000  # not supported
    results[1].algorithm, results[1].memory, results[1].math_type = _NEEDS_TENSOR_CORES, _WORKSPACE_BYTES, 0
    results[2].algorithm, results[2].memory, results[2].math_type = 1, _WORKSPACE_BYTES, 0


def _find(handle, of_a, a, of_b, b, geometry, of_out, out, requested, returned, results, workspace, size):
    wait_for_device()
    _estimate(handle, of_a, of_b, geometry, of_out, requested, returned, results)


def _workspace_size(handle, of_a, of_b, geometry, of_out, algorithm, size):
    size.contents.value = _WORKSPACE_BYTES
    return 3000 if _is_unsupported(_objects[geometry.value], algorithm) else 0


_CONVOLUTION_FIELDS = "pad_h", "pad_w", "u", "v", "dilation_h", "dilation_w", "mode", "compute_type"
FUNCTIONS = {
    "cublasCreate_v2": _create,
    "cublasSetMathMode": _setter("math_mode"),
    "cublasSetStream_v2": _set_stream,
    "cublasSetWorkspace_v2": _setter("workspace", "workspace_size"),
    "cublasGemmEx": _gemm_ex,
    "cublasGemmStridedBatchedEx": _gemm_strided_batched_ex,
    "cudnnGetVersion": lambda: 91900,
    "cudnnGetErrorString": lambda status: b"CUDNN_STATUS_NOT_SUPPORTED",
    "cudnnGetCudartVersion": lambda: 12090,
    "cudnnCreate": _create,
    "cudnnSetStream": _set_stream,
    "cudnnCreateTensorDescriptor": _create,
    "cudnnCreateFilterDescriptor": _create,
    "cudnnCreateConvolutionDescriptor": _create,
    "cudnnSetTensor4dDescriptor": _setter("format", "data_type", "n", "c", "h", "w"),
    "cudnnSetFilter4dDescriptor": _setter("data_type", "format", "k", "c", "h", "w"),
    "cudnnSetConvolution2dDescriptor": _setter(*_CONVOLUTION_FIELDS),
    "cudnnSetConvolutionGroupCount": _setter("groups"),
    "cudnnSetConvolutionMathType": _setter("math_type"),
}
for _direction in ("Forward", "BackwardData", "BackwardFilter"):
    FUNCTIONS[f"cudnnConvolution{_direction}"] = functools.partial(_convolve, _direction)
    FUNCTIONS[f"cudnnFindConvolution{_direction}AlgorithmEx"] = _find
    FUNCTIONS[f"cudnnGetConvolution{_direction}Algorithm_v7"] = _estimate
    FUNCTIONS[f"cudnnGetConvolution{_direction}WorkspaceSize"] = _workspace_size


def open_library(name):
    return SimpleNamespace(**{function: fake for function, fake in FUNCTIONS.items() if function.startswith(name)})
