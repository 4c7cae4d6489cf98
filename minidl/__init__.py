"""minidl: a small autodiff training framework on NumPy or CuPy."""

# ruff: noqa: F401
import importlib as _importlib
import sys as _sys
from math import inf, nan, pi
from typing import Any as _Any

from numpy import finfo

import minidl.tensor.methods as _methods  # first, because everything else uses Tensor's methods

# isort: split
from minidl import autograd, cuda, func, layers, linalg, optim
from minidl import layers as nn
from minidl.backend.device import Device as device
from minidl.backend.random import Generator, manual_seed
from minidl.backend.threads import get_num_threads, set_num_threads
from minidl.func import vmap
from minidl.ops.composites import (
    addcdiv,
    addcmul,
    allclose,
    clamp_max,
    clamp_min,
    cumprod,
    cumsum,
    div,
    equal,
    index_select,
    is_floating_point,
    isclose,
    isinf,
    lerp,
    log2,
    log10,
    logical_and,
    logical_not,
    logical_or,
    meshgrid,
    nan_to_num,
    narrow,
    nonzero,
    numel,
    prod,
    reciprocal,
    repeat_interleave,
    roll,
    round,
    std_mean,
    unbind,
    unflatten,
    var_mean,
)
from minidl.ops.counting import bincount, histogram
from minidl.ops.creation import (
    FloatTensor,
    LongTensor,
    arange,
    as_tensor,
    bernoulli,
    empty,
    empty_like,
    eye,
    from_numpy,
    full,
    full_like,
    is_tensor,
    linspace,
    multinomial,
    normal,
    ones,
    ones_like,
    rand,
    rand_like,
    randint,
    randint_like,
    randn,
    randn_like,
    randperm,
    tensor,
    zeros,
    zeros_like,
)
from minidl.ops.elementwise import (
    abs,
    add,
    asinh,
    atan,
    clamp,
    cos,
    cosh,
    erf,
    erfinv,
    exp,
    expm1,
    log,
    log1p,
    masked_fill,
    maximum,
    minimum,
    mul,
    neg,
    pow,
    relu,
    rsqrt,
    sigmoid,
    sin,
    sinh,
    sqrt,
    square,
    sub,
    tanh,
    where,
)
from minidl.ops.elementwise import asinh as arcsinh
from minidl.ops.elementwise import atan as arctan
from minidl.ops.elementwise import clamp as clip
from minidl.ops.indexing import gather, index_add, scatter, scatter_add
from minidl.ops.matrices import (
    addmm,
    baddbmm,
    bmm,
    diag,
    diag_embed,
    diagonal,
    einsum,
    matrix_power,
    mm,
    outer,
    t,
    trace,
    triu,
)
from minidl.ops.ordering import argmax, argmin, argsort, max, median, min, sort, topk, unique
from minidl.ops.products import dot, matmul
from minidl.ops.reductions import all, amax, amin, any, log_softmax, logsumexp, mean, norm, softmax, std, sum, var
from minidl.ops.shapes import (
    cat,
    channels_last,
    chunk,
    clone,
    contiguous_format,
    flatten,
    flip,
    movedim,
    permute,
    preserve_format,
    reshape,
    split,
    squeeze,
    stack,
    transpose,
    tril,
    unsqueeze,
)
from minidl.ops.shapes import cat as concat
from minidl.ops.stepwise import (
    ceil,
    eq,
    floor,
    floor_divide,
    ge,
    gt,
    isfinite,
    isnan,
    le,
    lt,
    ne,
    remainder,
    sign,
)
from minidl.optim import GradScaler
from minidl.serialization import load, save
from minidl.speed import capture, compile
from minidl.support import loading as _loading
from minidl.tensor import Tensor
from minidl.tensor.core import Size
from minidl.tensor.dtypes import boolean as bool
from minidl.tensor.dtypes import float16, float32, float64, get_default_dtype, int32, int64, set_default_dtype, uint8
from minidl.tensor.dtypes import float16 as half
from minidl.tensor.dtypes import float32 as float
from minidl.tensor.dtypes import float64 as double
from minidl.tensor.dtypes import int32 as int
from minidl.tensor.dtypes import int64 as long
from minidl.tensor.modes import autocast, enable_grad, inference_mode, is_grad_enabled, no_grad, set_grad_enabled
from minidl.tensor.printing import set_printoptions

__version__ = "0.2.0"

# These load on first use, which keeps `import minidl` light.
_LAZY_MODULES = ("compat", "data", "explain", "lab", "onnx", "training", "utils", "vision")
_LAZY_NAMES = {"as_torch": "compat.torch_names", "Tape": "explain", "detect_anomaly": "explain"}

_loading.surroundings = lambda: _importlib.import_module("minidl.compat.torch_names").torch_means_minidl()


def __getattr__(name: str) -> _Any:
    if name in _LAZY_MODULES:
        return _importlib.import_module(f"minidl.{name}")
    if name in _LAZY_NAMES:
        return getattr(_importlib.import_module(f"minidl.{_LAZY_NAMES[name]}"), name)
    raise AttributeError(f"minidl has no {name!r}. docs/pytorch.md lists what it has of PyTorch, and what is absent.")


def __dir__() -> "list[str]":
    return sorted({*globals(), *_LAZY_MODULES, *_LAZY_NAMES})


# Without these aliases, `import minidl.nn.functional` would load a second copy of each module.
for _name, _module in list(_sys.modules.items()):
    if _name.startswith("minidl.layers"):
        _sys.modules[_name.replace("layers", "nn", 1)] = _module
