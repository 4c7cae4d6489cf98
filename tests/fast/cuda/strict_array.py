"""The stand-in's array: NumPy inside, but it refuses what CuPy 14 refuses, and records instead of running in a capture.

While a stream is capturing, nothing is written and every new float array holds NaN. The operations go on a list, bound
to the memory that they had, and a launch of the graph runs that list.
"""

import operator
from types import SimpleNamespace

import numpy as np

state = SimpleNamespace(recording=None, allocator=None)


class CUDARuntimeError(RuntimeError):
    __module__ = "cupy_backends.cuda.api.runtime"


def wait_for_device():
    if state.recording is not None:
        raise CUDARuntimeError("cudaErrorStreamCaptureUnsupported: operation not permitted when stream is capturing")


def copy_with_host():
    if state.recording is not None:
        raise RuntimeError("the current stream is capturing, so H2D and D2H transfers are disallowed")


def enqueue(work):
    """Run `work` now, or at each launch of the graph that is being recorded."""
    if state.recording is None:
        with np.errstate(all="ignore"):
            work()
    else:
        state.recording.append(work)


def poison(memory):
    if memory.dtype != np.uint8:  # workspaces are large, and the fake libraries leave them alone
        memory[...] = np.nan if memory.dtype.kind == "f" else 113


def unwrap(value):
    if isinstance(value, ndarray):
        return value._memory
    if isinstance(value, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    return type(value)(map(unwrap, value)) if type(value) in (list, tuple) else value


def _inputs(values):
    for value in values:
        if isinstance(value, ndarray):
            yield value
        elif type(value) in (list, tuple):
            yield from _inputs(value)


def compute(function, args, options, order="C"):
    """`function` of NumPy's on device arrays. A result that is no view is new memory, by default in C order."""
    if "where" in options:
        raise TypeError("Wrong arguments {'where': ...}")
    out = options.pop("out", None)
    inputs = list(_inputs(args))
    args, options = unwrap(args), {name: unwrap(value) for name, value in options.items()}
    if out is not None:
        target = unwrap(out)
        enqueue(lambda: function(*args, **options, out=target))
        return out
    with np.errstate(all="ignore"):
        results = function(*args, **options)

    def adopt(result, pick):
        result = np.asarray(result)
        for given in inputs:
            if result is given._memory or np.may_share_memory(result, given._memory):
                return ndarray(result, given._pointer, given if given.base is None else given.base)
        pointer = state.allocator(result.nbytes)
        memory = np.array(result, order=order)
        if state.recording is not None:
            if memory.dtype.kind == "f":
                poison(memory)
            enqueue(lambda: np.copyto(memory, pick(function(*args, **options))))
        return ndarray(memory, pointer)

    if isinstance(results, tuple | list):
        return type(results)(adopt(result, operator.itemgetter(i)) for i, result in enumerate(results))
    return adopt(results, lambda result: result)


def _device_key(key):
    """An index's parts as NumPy arrays. Masks wait for the device, and host arrays are uploaded."""
    parts = []
    for part in key if isinstance(key, tuple) else [key]:
        if isinstance(part, list | np.ndarray):
            copy_with_host()
            part = np.asarray(part) if len(part) else np.zeros(0, int)
        elif isinstance(part, ndarray):
            part = part._memory
        if isinstance(part, np.ndarray) and part.dtype == bool:
            wait_for_device()
        parts.append(part)
    return tuple(parts)


def _wrapped(memory, parts):
    """CuPy takes integer arrays modulo the axis's length, without a word."""
    widths = [0 if p is None or p is ... else p.ndim if getattr(p, "dtype", 0) == np.bool_ else 1 for p in parts]
    axis, key = 0, []
    for part, width in zip(parts, widths, strict=True):
        wraps = isinstance(part, np.ndarray) and part.dtype.kind in "iu" and axis < memory.ndim and memory.shape[axis]
        key.append(part.astype(np.int64) % memory.shape[axis] if wraps else part)
        axis += memory.ndim - sum(widths) if part is ... else width
    return tuple(key) if any(part is ... for part in key) else (*key, ...)


def add_at(target, key, values):
    if target.dtype.kind != "f" and target.dtype.itemsize < 4:
        raise TypeError("cupy.add.at only supports int32, int64, float16, float32, float64, uint32, uint64")
    if not isinstance(values, ndarray):
        copy_with_host()
    memory, parts, values = target._memory, _device_key(key), unwrap(values)
    enqueue(lambda: np.add.at(memory, _wrapped(memory, parts), values))


def matmul(a, b):
    if state.recording is not None:
        raise NotImplementedError("calling cuBLAS API during stream capture is currently unsupported")
    return compute(np.matmul, (a, b), {})


class ndarray:
    __module__ = "cupy"
    __hash__ = None
    __array_priority__ = 100

    def __init__(self, memory, pointer, base=None):
        self._memory, self._pointer, self.base = memory, pointer, base

    shape = property(lambda self: self._memory.shape)
    strides = property(lambda self: self._memory.strides)
    dtype = property(lambda self: self._memory.dtype)
    ndim = property(lambda self: self._memory.ndim)
    size = property(lambda self: self._memory.size)
    itemsize = property(lambda self: self._memory.itemsize)
    nbytes = property(lambda self: self._memory.nbytes)
    T = property(lambda self: self.transpose())
    mT = property(lambda self: self.swapaxes(-1, -2))

    @property
    def flags(self):
        flags = self._memory.flags
        return SimpleNamespace(c_contiguous=flags.c_contiguous, f_contiguous=flags.f_contiguous)

    @property
    def data(self):
        if state.recording is not None:  # a real graph's pool keeps the memory behind an address
            state.recording.append(lambda memory=self._memory: None)
        return SimpleNamespace(ptr=self._memory.ctypes.data, mem=self._pointer)

    def get(self):
        copy_with_host()
        return self._memory.copy()

    def astype(self, dtype, order="K", copy=True):
        if not copy and self.dtype == dtype and (order == "K" or self.flags.c_contiguous):
            return self
        return compute(lambda x: x.astype(dtype, order), (self,), {}, order)

    def copy(self, order="C"):
        return self.astype(self.dtype, order)

    def fill(self, value):
        self[...] = value

    def take(self, indices, axis=None):
        return compute(np.take, (self, indices, axis), {"mode": "wrap"})

    def nonzero(self):
        wait_for_device()
        return compute(np.nonzero, (self,), {})

    def __getitem__(self, key):
        parts = _device_key(key)
        return compute(lambda memory: memory[_wrapped(memory, parts)], (self,), {})

    def __setitem__(self, key, value):
        memory, parts = self._memory, _device_key(key)
        if isinstance(value, ndarray):
            value = value._memory
        elif any(isinstance(part, np.ndarray) for part in parts):
            copy_with_host()
        elif np.ndim(value):
            raise ValueError("non-scalar numpy.ndarray cannot be used for fill")
        enqueue(lambda: memory.__setitem__(_wrapped(memory, parts), value))

    def __len__(self):
        return len(self._memory)

    def __iter__(self):
        return (self[i] for i in range(len(self)))

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`.")

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        if "out" in options:
            (options["out"],) = options["out"]
        if ufunc is np.matmul:
            return matmul(*inputs)
        return compute(ufunc, inputs, options) if method == "__call__" else NotImplemented

    def __array_function__(self, function, types, args, options):
        import cupy

        return getattr(cupy, function.__name__)(*args, **options)

    def __deepcopy__(self, memo):
        return self.copy()

    def __reduce__(self):
        return upload, (self.get(),)

    def __repr__(self):
        return repr(self.get())

    __matmul__ = matmul


def upload(host):
    copy_with_host()
    host = np.asarray(host)
    if host.dtype.kind not in "fiubc":
        raise ValueError(f"Unsupported dtype {host.dtype}")
    return ndarray(np.array(host, order="K"), state.allocator(host.nbytes))


def _method(name):
    return lambda self, *args, **options: compute(getattr(np.ndarray, name), (self, *args), options)


def _host_method(name):
    return lambda self, *args: getattr(self.get(), name)(*args)


def _operator(ufunc, form):
    def apply(self, other):
        if not isinstance(other, ndarray | np.ndarray | np.generic | int | float):
            return NotImplemented
        operands = (other, self) if form == "r" else (self, other)
        return compute(ufunc, operands, {"out": self} if form == "i" else {})

    return apply


_METHODS = "all any argmax argmin clip cumsum flatten max mean min prod ravel reshape round squeeze std sum swapaxes"
for _name in [*_METHODS.split(), "transpose", "var", "view", "__neg__", "__abs__", "__invert__"]:
    setattr(ndarray, _name, _method(_name))
for _name in ("item", "tolist", "tobytes", "__bool__", "__int__", "__float__", "__format__"):
    setattr(ndarray, _name, _host_method(_name))
for _name, _ufunc in {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "pow": np.power,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
}.items():
    for _form in ("", "r", "i"):
        setattr(ndarray, f"__{_form}{_name}__", _operator(_ufunc, _form))
for _name, _ufunc in {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}.items():
    setattr(ndarray, f"__{_name}__", _operator(_ufunc, ""))
