"""A stand-in for the module `cupy`, so that the CUDA path runs without a GPU. It has only names that CuPy 14 has."""

import ctypes
import importlib
import itertools
import math
import sys
from contextlib import contextmanager, nullcontext
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest

from minidl.backend import device, precision, seam
from tests.fast.cuda import emulator, fake_libraries, strict_array
from tests.fast.cuda.strict_array import compute, copy_with_host, enqueue, ndarray, poison, state, wait_for_device

_PLAIN = """
    abs absolute add all amax amin any arange arccos arcsin arcsinh arctan arctan2 argmax argmin around
    atleast_1d atleast_2d
    bitwise_and bitwise_or bitwise_xor broadcast_arrays broadcast_to ceil clip copysign cos cosh count_nonzero cumprod
    cumsum diag diagonal divide equal exp exp2 expand_dims expm1 eye flip floor floor_divide fmax fmin fmod
    full_like greater greater_equal hypot isclose isfinite isinf isnan ix_ less less_equal linspace log log10 log1p log2
    logaddexp logical_and logical_not logical_or logical_xor max maximum mean min minimum mod moveaxis multiply
    nan_to_num negative not_equal ones ones_like outer pad power prod ravel reciprocal remainder repeat reshape rint
    roll round sign signbit sin sinh split sqrt square squeeze std subtract sum swapaxes take_along_axis tan tanh
    tile transpose tri tril triu true_divide trunc var where zeros zeros_like
"""
_WAITING = "allclose argsort argwhere array_equal bincount flatnonzero nonzero sort unique"
_NO_ARRAYS = """
    bool_ broadcast_shapes dtype finfo float16 float32 float64 iinfo inf int32 int64 nan newaxis pi promote_types uint8
    uint64
"""

cupy = ModuleType("cupy")
cupy.__version__ = "14.2.0"
cupy.__spec__ = importlib.machinery.ModuleSpec("cupy", None)


def _function(function, waits=False):
    def call(*args, **options):
        if waits:
            wait_for_device()
        return compute(function, args, options, "K" if function.__name__.endswith("_like") else "C")

    return call


def _unnamed(function):
    return lambda *args, **options: tuple(y) if isinstance(y := function(*args, **options), tuple) else y


def _joining(function):
    def call(arrays, *args, **options):
        if len(arrays) > 8:
            copy_with_host()  # CuPy uploads a table of their addresses
        return compute(function, (list(arrays), *args), options)

    return call


def _uninitialized(memory):
    pointer = state.allocator(memory.nbytes)
    poison(memory)
    if hasattr(pointer, "owner"):  # other temporaries of the graph use this memory too
        enqueue(lambda: poison(memory))
    return ndarray(memory, pointer)


def _full(shape, fill_value, dtype=None):
    state.allocator(math.prod(np.atleast_1d(shape).tolist()))  # ask first, or NumPy would try to find that much
    return compute(np.full, (shape, fill_value, dtype), {})


def _copy_where(target, source, where):
    enqueue(lambda: np.copyto(target._memory, source._memory, where=where._memory))


def _asarray(data, dtype=None):
    array = data if isinstance(data, ndarray) else strict_array.upload(np.asarray(data, dtype))
    return array.astype(dtype or array.dtype, copy=False)


vars(cupy).update({name: _function(getattr(np, name)) for name in _PLAIN.split()})
vars(cupy).update({name: _function(getattr(np, name), waits=True) for name in _WAITING.split()})
vars(cupy).update({name: getattr(np, name) for name in _NO_ARRAYS.split()})
cupy.linalg = SimpleNamespace(
    **{name: _function(_unnamed(getattr(np.linalg, name)), waits=True) for name in ("cholesky", "eigh", "solve", "svd")}
)
cupy.full, cupy.copyto = _full, _copy_where
cupy.add.at = strict_array.add_at
cupy.ndarray, cupy.take, cupy.matmul = ndarray, ndarray.take, strict_array.matmul
cupy.concatenate, cupy.stack = _joining(np.concatenate), _joining(np.stack)
cupy.empty = lambda shape, dtype=float: _uninitialized(np.empty(shape, dtype))
cupy.empty_like = lambda like, dtype=None: _uninitialized(np.empty_like(like._memory, dtype))
cupy.asarray, cupy.array = _asarray, lambda data, dtype=None: _asarray(data, dtype).copy()
cupy.asnumpy = lambda data: data.get() if isinstance(data, ndarray) else np.asarray(data)
cupy.ascontiguousarray = lambda x: cupy.atleast_1d(x.astype(x.dtype, "C", copy=False))
cupy.lib = SimpleNamespace(stride_tricks=SimpleNamespace(as_strided=_function(np.lib.stride_tricks.as_strided)))
cupy.may_share_memory = lambda a, b: np.may_share_memory(a._memory, b._memory)


class Graph:
    launches = 0

    def __init__(self, work):
        self.work = work

    def launch(self):
        Graph.launches += 1
        for work in self.work:
            enqueue(work)


class Stream:
    def __init__(self, non_blocking=False):
        self.ptr = id(self) if non_blocking else 0

    def __enter__(self):
        self.outer, state.stream = state.stream, self
        return self

    def __exit__(self, *_):
        state.stream = self.outer

    def begin_capture(self):
        assert self.ptr and self is state.stream, "work on another stream would run at once"
        state.recording = []

    def end_capture(self):
        work, state.recording = state.recording, None
        return Graph(work)


class MemoryPool:
    """It only numbers the allocations. What becomes of real memory is tested with real CuPy, in on_mock.py."""

    limit, numbers = 2**32, itertools.count(1)

    def __init__(self, allocator=None):
        pass

    def malloc(self, size):
        if size > MemoryPool.limit:
            raise MemoryError(f"Out of memory allocating {size:,} bytes")
        return SimpleNamespace(ptr=next(MemoryPool.numbers))

    def free_all_blocks(self):
        pass


@contextmanager
def _using_allocator(allocator):
    outer, state.allocator = state.allocator, allocator
    try:
        yield
    finally:
        state.allocator = outer


def _set_allocator(allocator):
    state.allocator = allocator


cupy.RawModule = emulator.RawModule
cupy.get_default_memory_pool = MemoryPool
cupy.cuda = SimpleNamespace(
    Stream=Stream,
    Device=lambda: SimpleNamespace(compute_capability="75"),
    get_current_stream=lambda: state.stream,
    Memory=MemoryPool().malloc,
    UnownedMemory=lambda ptr, size, owner, device_id: SimpleNamespace(ptr=ptr, owner=owner),
    MemoryPointer=lambda memory, offset: memory,
    MemoryPool=MemoryPool,
    using_allocator=_using_allocator,
    set_allocator=_set_allocator,
    get_allocator=lambda: state.allocator,
    runtime=SimpleNamespace(
        getDeviceCount=lambda: 1,
        driverGetVersion=lambda: 12090,
        runtimeGetVersion=lambda: 12090,
        getDevice=lambda: 0,
        getDeviceProperties=lambda number: {"name": b"Stand-in"},
        memGetInfo=lambda: (2**12, 2**32),
        deviceSynchronize=wait_for_device,
    ),
)


def _special_function(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return _function(getattr(importlib.import_module("scipy.special"), name))


def _module(name, **contents):
    module = ModuleType(name)
    vars(module).update(contents)
    return module


_special = _module("cupyx.scipy.special", __getattr__=_special_function)
_scipy = _module("cupyx.scipy", special=_special)

# What exists only while the stand-in is installed. minidl's CUDA modules join, since they are bound to it.
_modules = {
    "cupy": cupy,
    "cupyx": _module("cupyx", scipy=_scipy, errstate=lambda *, linalg: nullcontext()),
    "cupyx.scipy": _scipy,
    "cupyx.scipy.special": _special,
}
_offers = {}


def load_kernels(open_library=fake_libraries.open_library):
    """Import minidl's CUDA package afresh, bound to the fake cuBLAS and cuDNN. Without g++, drop its own kernels."""
    for name in [name for name in sys.modules if name.startswith("minidl.fast.cuda")]:
        del sys.modules[name]
    for key in [key for key in seam._offers if key[1] == "cuda"]:
        del seam._offers[key]
    seam.part.cache_clear()
    pathfinder = _module("cuda.pathfinder", load_nvidia_dynamic_lib=lambda name: SimpleNamespace(abs_path=name))
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "cuda.pathfinder", pathfinder)
        patch.setattr(ctypes, "CDLL", lambda name: open_library(name.partition("_")[0]))
        libraries = importlib.import_module("minidl.fast.cuda.libraries")
        libraries._open, libraries._path = open_library, lambda name: name
    for key, offers in list(seam._offers.items()):
        on_libraries = offers[0][1].__module__.endswith(("products", "convolution"))
        if key[1] == "cuda" and not on_libraries and not emulator.is_available():
            del seam._offers[key]


def _swap():
    """Exchange the stand-in's modules and fast kernels with those that are in place."""
    names = {*_modules, "cupy", "cupyx", "cupyx.scipy", "cupyx.scipy.special"}
    names |= {name for name in sys.modules if name.startswith("minidl.fast.cuda")}
    for ours, live, keys in (
        (_modules, sys.modules, names),
        (_offers, seam._offers, [key for key in seam._offers if key[1] == "cuda"]),
    ):
        taken = {key: live.pop(key) for key in keys if key in live}
        live.update(ours)
        ours.clear()
        ours.update(taken)
    getattr(sys.modules.get("minidl.fast"), "__dict__", {}).pop("cuda", None)
    seam.why_not_fast.cache_clear()
    seam.part.cache_clear()
    device._start.cache_clear()
    device.unread_checks.clear()


@contextmanager
def installed():
    """Inside this block the device "cuda" is the stand-in. Nothing of it is left afterwards."""
    state.recording, state.stream, Graph.launches = None, Stream(), 0
    _set_allocator(MemoryPool().malloc)
    tf32 = precision.allow_tf32
    _swap()
    try:
        if "minidl.fast.cuda" not in sys.modules and seam.part("compiler"):
            load_kernels()
        yield cupy
    finally:
        for name, module in list(sys.modules.items()):
            if name.startswith("minidl.fast.cuda"):
                for value in vars(module).values():
                    getattr(value, "cache_clear", lambda: None)()
        _swap()
        precision.allow_tf32 = tf32
