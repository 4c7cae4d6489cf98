"""Convolution and its two gradients on cuDNN 9's legacy API, channels-last. float64 takes the reference."""

import ctypes
from contextlib import suppress
from typing import Any, NamedTuple

import cupy
import numpy as np

from minidl.backend import precision
from minidl.backend.device import Array
from minidl.backend.replay import current_graph
from minidl.backend.seam import fast
from minidl.fast.cuda.launch import supported
from minidl.fast.cuda.layout import channels_last, has_order, laid_out, new
from minidl.fast.cuda.libraries import (
    DATA_TYPES,
    call,
    create,
    current_stream,
    one_and_zero,
    per_thread,
    why_no_cudnn,
)
from minidl.fast.cuda.pooling import Backward

_ORDER = channels_last(4)
_NHWC, _CROSS_CORRELATION, _TENSOR_OP_MATH, _FMA_MATH = 1, 1, 1, 3
_FILTER_POSITION = {"Forward": 1, "BackwardData": 0, "BackwardFilter": 2}
_LARGEST_WORKSPACE = 2**30


class _Candidate(ctypes.Structure):
    """cudnnConvolutionFwdAlgoPerf_t, and its two siblings."""

    _fields_ = (
        ("algorithm", ctypes.c_int),
        ("status", ctypes.c_int),
        ("time", ctypes.c_float),
        ("memory", ctypes.c_size_t),
        ("determinism", ctypes.c_int),
        ("math_type", ctypes.c_int),
        ("reserved", ctypes.c_int * 3),
    )


class _Plan(NamedTuple):
    descriptors: list[ctypes.c_void_p]  # of the two operands, the convolution and the result
    algorithm: int
    workspace_bytes: int


@per_thread
def _session() -> tuple[ctypes.c_void_p, dict[Any, _Plan]]:
    """The handle, and the plans made so far."""
    return create("cudnnCreate"), {}


def _describe(x: Array, is_filter: bool) -> ctypes.c_void_p:
    if is_filter:
        descriptor = create("cudnnCreateFilterDescriptor")
        call("cudnnSetFilter4dDescriptor", descriptor, DATA_TYPES[x.dtype], _NHWC, *x.shape)
    else:
        descriptor = create("cudnnCreateTensorDescriptor")
        call("cudnnSetTensor4dDescriptor", descriptor, _NHWC, DATA_TYPES[x.dtype], *x.shape)
    return descriptor


def _plan(direction: str, a: Array, b: Array, out: Array, window: Any, groups: int) -> _Plan:
    """Choose an algorithm by timing them all; or, while recording, when nothing can run, by cuDNN's estimate."""
    handle, exact = _session()[0], a.dtype == np.float32 and not precision.allow_tf32
    of_a, of_b, of_out = (_describe(x, i == _FILTER_POSITION[direction]) for i, x in enumerate((a, b, out)))
    geometry, sums_in = create("cudnnCreateConvolutionDescriptor"), DATA_TYPES[np.dtype(np.float32)]
    steps = map(int, (*window.padding, *window.stride, *window.dilation))
    call("cudnnSetConvolution2dDescriptor", geometry, *steps, _CROSS_CORRELATION, sums_in)
    call("cudnnSetConvolutionGroupCount", geometry, int(groups))
    call("cudnnSetConvolutionMathType", geometry, _FMA_MATH if exact else _TENSOR_OP_MATH)
    descriptors = [of_a, of_b, geometry, of_out]

    candidates, found = (_Candidate * 16)(), ctypes.c_int()
    results = len(candidates), ctypes.pointer(found), candidates
    room = _room_for_workspace()
    if current_graph():
        call(f"cudnnGetConvolution{direction}Algorithm_v7", handle, *descriptors, *results)
    else:
        scratch = cupy.cuda.Memory(room)  # not from the pool, which would cut small arrays out of it and keep it all
        operands, workspace = (of_a, a, of_b, b, geometry, of_out, out), ctypes.c_void_p(scratch.ptr)
        call(
            f"cudnnFindConvolution{direction}AlgorithmEx", handle, *operands, *results, workspace, ctypes.c_size_t(room)
        )

    usable = [each for each in candidates[: found.value] if each.status == 0 and each.memory <= room]
    for best in sorted(usable, key=lambda each: exact and each.math_type != _FMA_MATH):  # others may have used TF32
        call("cudnnSetConvolutionMathType", geometry, _FMA_MATH if exact else best.math_type)
        with suppress(RuntimeError):  # the algorithm may not exist for this kind of arithmetic
            size = ctypes.pointer(needed := ctypes.c_size_t())
            call(f"cudnnGetConvolution{direction}WorkspaceSize", handle, *descriptors, best.algorithm, size)
            return _Plan(descriptors, best.algorithm, max(needed.value, best.memory))
    raise RuntimeError(
        f"cuDNN has no algorithm for this convolution ({direction} of {a.shape} and {b.shape}) in the free memory. "
        "Use a smaller batch, or set MINIDL_KERNELS=reference."
    )


def _room_for_workspace() -> int:
    free_bytes = cupy.cuda.runtime.memGetInfo
    if free_bytes()[0] < 2 * _LARGEST_WORKSPACE and not current_graph():
        cupy.get_default_memory_pool().free_all_blocks()  # the driver counts what the pool keeps for reuse as taken
    return min(_LARGEST_WORKSPACE, free_bytes()[0] // 2)


def _convolve(direction: str, a: Array, b: Array, shape: tuple[int, ...], window: Any, groups: int) -> Array:
    """Forward: (x, w) -> y. BackwardData: (w, dy) -> dx. BackwardFilter: (x, dy) -> dw."""
    a, b, out = laid_out(a, _ORDER), laid_out(b, _ORDER), new(shape, a.dtype, _ORDER)
    (handle, plans), (one, zero) = _session(), one_and_zero(a.dtype)
    call("cudnnSetStream", handle, current_stream())
    key = direction, a.shape, b.shape, shape, a.dtype, window, groups, precision.allow_tf32
    if key not in plans:
        plans[key] = _plan(direction, a, b, out, window, groups)
    (of_a, of_b, geometry, of_out), algorithm, size = plans[key]
    workspace = cupy.empty(size, np.uint8), ctypes.c_size_t(size)
    call(
        f"cudnnConvolution{direction}",
        handle,
        one,
        of_a,
        a,
        of_b,
        b,
        geometry,
        algorithm,
        *workspace,
        zero,
        of_out,
        out,
    )
    return out


def _accepts(a: Array, b: Array, **_: Any) -> bool:
    return supported(a, b) and a.dtype == b.dtype != np.float64


def conv2d(x: Array, w: Array, *, window: Any, groups: int) -> Array:
    return _convolve("Forward", x, w, (len(x), len(w), *window.output_size(x.shape)), window, groups)


def conv2d_input_gradient(g: Array, w: Array, *, window: Any, groups: int, shape: tuple[int, ...]) -> Array:
    return _convolve("BackwardData", w, g, tuple(shape), window, groups)


def conv2d_weight_gradient(x: Array, g: Array, *, window: Any, groups: int) -> Array:
    return _convolve("BackwardFilter", x, g, (g.shape[1], x.shape[1] // groups, *window.size), window, groups)


def _needs_arranging(w: Array, *, dtype: np.dtype) -> bool:
    return supported(w) and w.ndim == 4 and dtype != np.float64 and not (w.dtype == dtype and has_order(w, _ORDER))


def for_convolution(w: Array, *, dtype: np.dtype) -> tuple[Array, Backward]:
    """One copy does both the cast and the new order, and so does one for the gradient."""
    return laid_out(w, _ORDER, dtype), lambda dy, wanted: [dy.astype(w.dtype, order="C")]


if not why_no_cudnn():
    fast("for_convolution", "cuda", _needs_arranging)(for_convolution)
    for _function in (conv2d, conv2d_input_gradient, conv2d_weight_gradient):
        fast(_function.__name__, "cuda", _accepts)(_function)
