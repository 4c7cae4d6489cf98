"""minidl: a small autodiff training framework on NumPy or CuPy."""

# ruff: noqa: F401
import importlib as _importlib
import sys as _sys
from typing import Any as _Any

from minidl import autograd, layers, optim
from minidl import layers as nn
from minidl.backend.device import Device as device
from minidl.backend.random import Generator, manual_seed
from minidl.backend.threads import get_num_threads, set_num_threads
from minidl.serialization import load, save
from minidl.tensor import Tensor
from minidl.tensor.creation import (
    arange,
    empty,
    eye,
    from_numpy,
    full,
    full_like,
    linspace,
    multinomial,
    ones,
    ones_like,
    rand,
    rand_like,
    randint,
    randn,
    randn_like,
    randperm,
    tensor,
    zeros,
    zeros_like,
)
from minidl.tensor.dtypes import boolean as bool
from minidl.tensor.dtypes import float16, float32, float64, int32, int64, uint8
from minidl.tensor.dtypes import float32 as float
from minidl.tensor.dtypes import float64 as double
from minidl.tensor.dtypes import int64 as long
from minidl.tensor.elementwise import (
    abs,
    add,
    clamp,
    cos,
    div,
    eq,
    erf,
    exp,
    expm1,
    ge,
    gt,
    isfinite,
    isnan,
    le,
    log,
    log1p,
    lt,
    masked_fill,
    maximum,
    minimum,
    mul,
    ne,
    neg,
    pow,
    relu,
    rsqrt,
    sigmoid,
    sign,
    sin,
    sqrt,
    square,
    sub,
    tanh,
    where,
)
from minidl.tensor.indexing import gather
from minidl.tensor.modes import autocast, enable_grad, is_grad_enabled, no_grad
from minidl.tensor.ordering import argmax, argmin, argsort, max, min, sort, topk
from minidl.tensor.products import dot, matmul
from minidl.tensor.reductions import all, amax, amin, any, log_softmax, logsumexp, mean, norm, softmax, std, sum, var
from minidl.tensor.shapes import (
    cat,
    chunk,
    clone,
    flatten,
    flip,
    permute,
    reshape,
    split,
    squeeze,
    stack,
    transpose,
    tril,
    unsqueeze,
)

__version__ = "0.1.0"

# These load on first use, which keeps `import minidl` light.
_LAZY_MODULES = ("compat", "cuda", "data", "explain", "lab", "training", "utils")
_LAZY_NAMES = {"Tape": "explain", "detect_anomaly": "explain", "capture": "training.capture", "GradScaler": "optim"}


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
