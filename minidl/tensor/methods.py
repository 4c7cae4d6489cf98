"""Tensor's methods, under PyTorch's names. This is the one file of the engine that names the ops.

Most are a table: x.f(...) is f(x, ...), and x.f_(...) writes that result into x.
"""

# For mypy, Tensor inherits this class, so `self` is narrower than its class and some ops come before their types.
# mypy: disable-error-code="has-type, misc"

from __future__ import annotations

import builtins
import math
import operator
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from minidl.backend.device import CPU, CUDA, Array, Device, is_array, move
from minidl.ops import (
    composites,
    creation,
    elementwise,
    indexing,
    matrices,
    numpy_interop,
    ordering,
    products,
    reductions,
    shapes,
    stepwise,
)
from minidl.tensor import dtypes
from minidl.tensor.arguments import axis_of, shape_of
from minidl.tensor.backward import backward
from minidl.tensor.core import Node, Size, Tensor
from minidl.tensor.dtypes import Operand
from minidl.tensor.hooks import Handle
from minidl.tensor.modes import watchers
from minidl.tensor.places import Shape, without_gaps
from minidl.tensor.primitive import Op, apply, as_method
from minidl.tensor.printing import as_text
from minidl.tensor.storage import Storage
from minidl.tensor.views import is_shared, link, prepare_exposure
from minidl.tensor.writes import update

_TYPE_NAMES = {"f2": "Half", "f4": "Float", "f8": "Double", "?": "Bool", "u1": "Byte"}
_TYPE_NAMES |= {"i1": "Char", "i2": "Short", "i4": "Int", "i8": "Long"}


def _reflected(op: Callable[..., Tensor]) -> Callable[[Tensor, Any], Tensor]:
    def method(self: Tensor, other: Any) -> Tensor:
        result = op(other, self)
        if type(result) is Tensor and result._node is not None:
            vars(result._node)["is_reflected"] = True
        return result

    return method


def _next_functions(node: Node) -> tuple[tuple[Node | None, int], ...]:
    """PyTorch's form of a node's inputs. There, the tensor comes first even in `2 * x`."""
    return tuple((source, 0) for source in node.inputs[:: -1 if "is_reflected" in vars(node) else 1])


def _variable(node: Node) -> Tensor | None:
    if node.op or not node.grad_owner:
        raise AttributeError(f"only a leaf has a variable, and this node is {node}. Follow its next_functions.")
    return node.grad_owner()


def _noting_steps(op: Op) -> Callable[[Tensor, Any], Tensor]:
    """Marks the result of `w - lr * w.grad`, so that reading its `.grad` can say why there is none."""

    def method(a: Tensor, b: Any) -> Tensor:
        result = apply(op, dtypes.common_type(a, b), {})[0]
        if a._grad is not None:
            result._is_stepped = True
        return result

    return method


def _in_place(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda self, *operands, **settings: update(self, op, *operands, **settings)


class Methods:
    add, __add__ = elementwise.add, _noting_steps(elementwise._add)
    sub, __sub__ = elementwise.sub, _noting_steps(elementwise._sub)
    mul = __mul__ = elementwise.mul
    div, __truediv__ = composites.div, elementwise.div
    pow = __pow__ = elementwise.pow
    neg = __neg__ = elementwise.neg
    abs = __abs__ = elementwise.abs
    floor_divide = __floordiv__ = stepwise.floor_divide
    remainder = __mod__ = stepwise.remainder
    matmul = __matmul__ = products.matmul
    dot = products.dot
    __radd__ = _reflected(elementwise.add)
    __rsub__ = _reflected(elementwise.sub)
    __rmul__ = _reflected(elementwise.mul)
    __rtruediv__ = _reflected(elementwise.div)
    __rpow__ = _reflected(elementwise.pow)
    __rfloordiv__ = _reflected(stepwise.floor_divide)
    __rmod__ = _reflected(stepwise.remainder)
    __rmatmul__ = _reflected(products.matmul)

    eq = stepwise.eq
    ne = stepwise.ne
    lt = __lt__ = stepwise.lt
    le = __le__ = stepwise.le
    gt = __gt__ = stepwise.gt
    ge = __ge__ = stepwise.ge
    __and__ = __rand__ = stepwise.bitwise_and
    __or__ = __ror__ = stepwise.bitwise_or
    __xor__ = __rxor__ = stepwise.bitwise_xor
    isnan = stepwise.isnan
    isfinite = stepwise.isfinite

    exp = elementwise.exp
    log = elementwise.log
    expm1 = elementwise.expm1
    log1p = elementwise.log1p
    sqrt = elementwise.sqrt
    rsqrt = elementwise.rsqrt
    square = elementwise.square
    sin = elementwise.sin
    cos = elementwise.cos
    atan = arctan = elementwise.atan
    sinh = elementwise.sinh
    cosh = elementwise.cosh
    asinh = arcsinh = elementwise.asinh
    tanh = elementwise.tanh
    sigmoid = elementwise.sigmoid
    erf = elementwise.erf
    erfinv = elementwise.erfinv
    sign = stepwise.sign
    floor = stepwise.floor
    ceil = stepwise.ceil
    round = composites.round
    relu = elementwise.relu
    clamp = clip = elementwise.clamp
    maximum = elementwise.maximum
    minimum = elementwise.minimum
    masked_fill = elementwise.masked_fill

    sum = reductions.sum
    sum_to_size = reductions.sum_to_size
    mean = reductions.mean
    var = reductions.var
    std = reductions.std
    norm = reductions.norm
    amax = reductions.amax
    amin = reductions.amin
    softmax = reductions.softmax
    log_softmax = reductions.log_softmax
    logsumexp = reductions.logsumexp
    any = reductions.any
    all = reductions.all
    max = ordering.max
    min = ordering.min
    median = ordering.median
    argmax = ordering.argmax
    argmin = ordering.argmin
    argsort = ordering.argsort
    sort = ordering.sort
    topk = ordering.topk
    unique = ordering.unique

    clone = shapes.clone
    is_contiguous = shapes.is_contiguous
    contiguous = shapes.contiguous
    view = shapes.view
    view_as = shapes.view_as
    reshape = shapes.reshape
    flatten = shapes.flatten
    squeeze = shapes.squeeze
    unsqueeze = shapes.unsqueeze
    permute = shapes.permute
    transpose = shapes.transpose
    movedim = shapes.movedim
    expand = shapes.expand
    expand_as = shapes.expand_as
    flip = shapes.flip
    split = shapes.split
    chunk = shapes.chunk
    tril = shapes.tril
    gather = indexing.gather
    scatter = indexing.scatter
    scatter_add = indexing.scatter_add
    index_add = indexing.index_add
    __getitem__ = indexing.getitem

    reciprocal = composites.reciprocal
    log2 = composites.log2
    log10 = composites.log10
    clamp_min = composites.clamp_min
    clamp_max = composites.clamp_max
    lerp = composites.lerp
    addcmul = composites.addcmul
    addcdiv = composites.addcdiv
    logical_and = composites.logical_and
    logical_or = composites.logical_or
    logical_not = composites.logical_not
    isinf = composites.isinf
    nan_to_num = composites.nan_to_num
    isclose = composites.isclose
    allclose = composites.allclose
    equal = composites.equal
    cumsum = composites.cumsum
    cumprod = composites.cumprod
    prod = composites.prod
    narrow = composites.narrow
    unbind = composites.unbind
    index_select = composites.index_select
    roll = composites.roll
    repeat = composites.repeat
    repeat_interleave = composites.repeat_interleave
    unflatten = composites.unflatten
    nonzero = composites.nonzero
    t = matrices.t
    mm = matrices.mm
    bmm = matrices.bmm
    outer = matrices.outer
    triu = matrices.triu
    addmm = matrices.addmm
    baddbmm = matrices.baddbmm
    matrix_power = matrices.matrix_power
    diag = matrices.diag
    diagonal = matrices.diagonal
    diag_embed = matrices.diag_embed
    trace = matrices.trace

    # In-place writes: writes.py has the rule

    add_ = __iadd__ = _in_place(elementwise.add)
    sub_ = __isub__ = _in_place(elementwise.sub)
    mul_ = __imul__ = _in_place(elementwise.mul)
    div_ = __itruediv__ = _in_place(composites.div)
    pow_ = __ipow__ = _in_place(elementwise.pow)
    __ifloordiv__ = _in_place(stepwise.floor_divide)
    __imod__ = _in_place(stepwise.remainder)
    __iand__ = _in_place(stepwise.bitwise_and)
    __ior__ = _in_place(stepwise.bitwise_or)
    __ixor__ = _in_place(stepwise.bitwise_xor)
    neg_ = _in_place(elementwise.neg)
    abs_ = _in_place(elementwise.abs)
    exp_ = _in_place(elementwise.exp)
    log_ = _in_place(elementwise.log)
    sqrt_ = _in_place(elementwise.sqrt)
    tanh_ = _in_place(elementwise.tanh)
    sigmoid_ = _in_place(elementwise.sigmoid)
    sign_ = _in_place(stepwise.sign)
    round_ = _in_place(composites.round)
    clamp_min_ = _in_place(composites.clamp_min)
    clamp_max_ = _in_place(composites.clamp_max)
    lerp_ = _in_place(composites.lerp)
    addcmul_ = _in_place(composites.addcmul)
    addcdiv_ = _in_place(composites.addcdiv)
    scatter_ = _in_place(indexing.scatter)
    scatter_add_ = _in_place(indexing.scatter_add)
    index_add_ = _in_place(indexing.index_add)
    relu_ = _in_place(elementwise.relu)
    clamp_ = clip_ = _in_place(elementwise.clamp)
    masked_fill_ = _in_place(elementwise.masked_fill)
    __setitem__ = indexing.setitem

    # The tape

    backward = backward
    detach = shapes.detach
    _is_shared = is_shared
    _tape_group: object = None  # the same for views that follow each other on the tape
    _is_stepped = False
    _is_mapped = False  # true of what stands for one sample under vmap
    _is_literal = False  # true of positions that were given as a list or array, which a Tape shows as plain numbers

    def requires_grad_(self: Tensor, requires_grad: builtins.bool = True) -> Tensor:
        self.requires_grad = requires_grad
        return self

    @property
    def grad_fn(self: Tensor) -> Node | None:
        """The node of the op that made this tensor."""
        return None if self.is_leaf else self._node

    def retain_grad(self: Tensor) -> None:
        """Fill `.grad` in backward passes, although this is no leaf."""
        self._recorded_node("retain_grad").grad_owner = weakref.ref(self)

    def register_hook(self: Tensor, hook: Callable[[Tensor], Tensor | None]) -> Handle:
        """Call `hook` with this tensor's gradient in each backward pass. What it returns replaces the gradient."""
        node = self._recorded_node("register_hook")
        node.hooks = {} if node.hooks is None else node.hooks
        return Handle(node.hooks, hook)

    def detach_(self: Tensor) -> Tensor:
        """Take this tensor itself off the tape."""
        self._node, self._tape_group = None, object()
        return self

    @property
    def data(self: Tensor) -> Tensor:
        """As `detach()`. Assigning to it swaps the memory under this tensor, off the tape."""
        return self.detach()

    @data.setter
    def data(self: Tensor, value: Tensor) -> None:
        if not isinstance(value, Tensor) or (self.requires_grad and not value.is_floating_point()):
            raise TypeError(f".data must be a Tensor, and floating-point if it requires grad; got {value!r}")
        if self._storage.read_only:
            raise RuntimeError(self._storage.read_only)
        self._read(is_used=False)  # a compiled call may have put off a write to the old memory
        value._storage.read_only = None  # it has an owner now
        if not self.is_leaf and value._layout() != self._layout():
            raise RuntimeError(f"the .data of a computed tensor must stay {self._layout()}, got {value._layout()}")
        if value._array is not self._array:
            self._array = value._array
            link(self, value, detached=True)
        if self._leaf_node is not None:
            self._leaf_node.shape, self._leaf_node.dtype = value.shape, value.dtype

    def _explain_missing_grad(self: Tensor) -> None:
        """For a tensor that never was a leaf with a gradient. What follows is usually a bare error about None."""
        if self._is_stepped if self._node is None else self._node.grad_owner is None:
            warnings.warn(
                "this tensor's .grad is None, and backward() will not fill it, because the tensor was computed from "
                "others. After `w = w - lr * w.grad`, w is such a new tensor: update it in place instead, with "
                "`with minidl.no_grad(): w -= lr * w.grad`. To start a weight from a computed value, end with "
                ".detach().requires_grad_(). To see the gradient of a value on the way, call its retain_grad() first.",
                stacklevel=3,
            )

    def _clear_grad(self: Tensor, set_to_none: builtins.bool) -> None:
        self.grad = None if set_to_none or self.grad is None else self.grad.detach().zero_()

    def _recorded_node(self: Tensor, purpose: str) -> Node:
        if self._node is None:
            raise RuntimeError(f"{purpose} needs a tensor that requires grad; this one is not on the tape")
        return self._node

    # What it holds

    def _read(self: Tensor, is_used: builtins.bool = True) -> Array:
        """The array, for code that reads its values outside any op."""
        for watcher in watchers.get():
            watcher.reading(self, is_used)
        return self._array

    @property
    def _values(self: Tensor) -> Array:
        """For checks of the values. Under vmap, those of all samples."""
        return self._array

    @property
    def array(self: Tensor) -> Array:
        """The NumPy or CuPy array, which may be written to."""
        self._read()
        if self._storage.is_saved and not self._storage.is_exposed():
            prepare_exposure(self)
        self._storage.expose()
        return self._array

    @array.setter
    def array(self: Tensor, array: Array) -> None:
        self.data = Tensor(array)

    @staticmethod
    def _array_from(data: Any, more_sizes: tuple[builtins.int, ...]) -> Array:
        """For `Tensor(...)`, from anything but a plain NumPy array."""
        if isinstance(data, builtins.int | Size):
            return creation.empty(data, *more_sizes)._array
        if more_sizes:
            raise TypeError("Tensor takes data or sizes, not both. Pass requires_grad by keyword.")
        if isinstance(data, np.ndarray | np.generic):
            return np.asarray(data)
        return data if is_array(data) else creation.tensor(data, dtypes.get_default_dtype())._array

    def _layout(self: Tensor) -> tuple[Shape, str, str]:
        return self.shape, self.dtype.name, self.device.type

    def size(self: Tensor, dim: builtins.int | None = None) -> Any:
        """The shape, or the length of one axis."""
        return self.shape if dim is None else self.shape[axis_of(dim, self.ndim)]

    def dim(self: Tensor) -> builtins.int:
        return self.ndim

    ndimension = dim

    def numel(self: Tensor) -> builtins.int:
        return math.prod(self.shape)

    nelement = numel

    def element_size(self: Tensor) -> builtins.int:
        return self.dtype.itemsize

    @property
    def is_cuda(self: Tensor) -> builtins.bool:
        return self.device == CUDA

    def is_floating_point(self: Tensor) -> builtins.bool:
        return self.dtype.kind == "f"

    def item(self: Tensor) -> Any:
        """The one value, as a Python number."""
        if self.numel() != 1:
            raise ValueError(f"a tensor of shape {self.shape} is not one number; reduce it, as with sum() or any()")
        return move(self._read(), CPU).item()

    def tolist(self: Tensor) -> Any:
        return move(self._read(), CPU).tolist()

    numpy = numpy_interop.to_numpy

    # Conversions

    def to(
        self: Tensor,
        *targets: Any,
        device: str | None = None,
        dtype: Any = None,
        non_blocking: builtins.bool = False,
        copy: builtins.bool = False,
        memory_format: Any = None,
    ) -> Tensor:
        """This tensor on a device, with a dtype, or like another tensor. It is copied only if something changes.

        `copy` asks for a copy in any case. `non_blocking` and `memory_format` are hints about speed.
        """
        if len(targets) == 1 and targets[0] is self.dtype and device is dtype is None and not copy:
            return self
        flags = []  # non_blocking and copy, by position
        for target in targets:
            if isinstance(target, Tensor):
                device, dtype = target.device, target.dtype
            elif isinstance(target, str):
                device = target
            elif isinstance(target, builtins.bool):
                flags.append(target)
            elif isinstance(target, builtins.int):
                device = f"cuda:{target}"
            elif target is not None:
                dtype = target
        result = self if dtype is None or self.dtype == dtype else shapes.cast(self, dtype=np.dtype(dtype))
        if device is None or Device(device) == self.device:
            return self.clone() if result is self and (copy or any(flags[1:])) else result
        return shapes.transfer(result, source=self.device, target=Device(device))

    def cpu(self: Tensor, memory_format: Any = None) -> Tensor:
        return self.to(CPU)

    def cuda(self: Tensor, non_blocking: Any = False, *, device: Any = None, memory_format: Any = None) -> Tensor:
        """This tensor on the GPU. The first argument may also be that device, as in PyTorch."""
        return self.to(CUDA, non_blocking, device)

    def pin_memory(self: Tensor) -> Tensor:
        """A hint about speed, which gives this tensor itself."""
        return self

    def type(self: Tensor, dtype: np.dtype | str | None = None, non_blocking: builtins.bool = False) -> Any:
        """This tensor with a dtype; or, without one, the name of its type in PyTorch, which is accepted too."""
        names = {
            f"{prefix}.{name}Tensor": (device, np.dtype(code))
            for prefix, device in (("torch", CPU), ("torch.cuda", CUDA))
            for code, name in _TYPE_NAMES.items()
        }
        if dtype is None:
            return next(name for name, own in names.items() if own == (self.device, self.dtype))
        return self.to(*names[dtype]) if isinstance(dtype, str) and dtype in names else self.to(dtype=dtype)

    def type_as(self: Tensor, other: Tensor) -> Tensor:
        return self.to(other)

    def reshape_as(self: Tensor, other: Tensor) -> Tensor:
        return self.reshape(other.shape)

    def half(self: Tensor, memory_format: Any = None) -> Tensor:
        return self.to(dtypes.float16)

    def float(self: Tensor, memory_format: Any = None) -> Tensor:
        return self.to(dtypes.float32)

    def double(self: Tensor, memory_format: Any = None) -> Tensor:
        return self.to(dtypes.float64)

    def int(self: Tensor, memory_format: Any = None) -> Tensor:
        return self.to(dtypes.int32)

    def long(self: Tensor, memory_format: Any = None) -> Tensor:
        return self.to(dtypes.int64)

    def bool(self: Tensor, memory_format: Any = None) -> Tensor:
        return self.to(dtypes.boolean)

    def new_full(self: Tensor, size: Sequence[builtins.int], fill_value: Any, **options: Any) -> Tensor:
        """A tensor of one value, with this one's dtype and device."""
        return creation.full(size, fill_value, **creation._like(self, options))

    def new_tensor(self: Tensor, data: Any) -> Tensor:
        return creation.tensor(data, self.dtype, self.device)

    def new_zeros(self: Tensor, *size: Any, **options: Any) -> Tensor:
        return self.new_full(shape_of(size), 0, **options)

    new_empty = new_zeros

    def new_ones(self: Tensor, *size: Any, **options: Any) -> Tensor:
        return self.new_full(shape_of(size), 1, **options)

    # Ops that read differently as methods

    def where(self: Tensor, condition: Tensor, other: Operand) -> Tensor:
        """This tensor where `condition` holds, otherwise `other`."""
        return elementwise.where(condition, self, other)

    @property
    def T(self: Tensor) -> Tensor:
        """A view with the axes in reverse order."""
        return self.permute(range(self.ndim)[::-1])

    @property
    def mT(self: Tensor) -> Tensor:
        """A view with the last two axes swapped."""
        return self.transpose(-2, -1)

    def copy_(self: Tensor, source: Operand, non_blocking: builtins.bool = False) -> Tensor:
        """Overwrite every value, broadcasting and converting `source` to fit."""
        self[...] = source
        return self

    fill_ = copy_

    def zero_(self: Tensor) -> Tensor:
        return self.copy_(0)

    def normal_(self: Tensor, mean: builtins.float = 0, std: builtins.float = 1, *, generator: Any = None) -> Tensor:
        """Overwrite with draws from N(mean, std^2)."""
        return self.copy_(mean + std * creation.randn_like(self, generator=generator))

    def uniform_(self: Tensor, a: builtins.float = 0, b: builtins.float = 1, *, generator: Any = None) -> Tensor:
        """Overwrite with draws from U(a, b)."""
        return self.copy_(a + (b - a) * creation.rand_like(self, generator=generator))

    def bernoulli_(self: Tensor, p: Operand = 0.5, *, generator: Any = None) -> Tensor:
        """Overwrite with 1 with probability p, otherwise 0."""
        return self.copy_(creation.rand(self.shape, device=self.device, generator=generator) < p)

    # Python's and NumPy's protocols

    __array__ = numpy_interop.as_array
    __array_ufunc__ = numpy_interop.call_ufunc
    __array_function__ = numpy_interop.call_function
    __hash__ = object.__hash__

    def __eq__(self: Tensor, other: Any) -> Tensor:  # type: ignore[override]
        return NotImplemented if other is None or isinstance(other, str) else self.eq(other)

    def __ne__(self: Tensor, other: Any) -> Tensor:  # type: ignore[override]
        return NotImplemented if other is None or isinstance(other, str) else self.ne(other)

    def __invert__(self: Tensor) -> Tensor:
        return stepwise.bitwise_not(self)

    def __pos__(self: Tensor) -> Tensor:
        return self

    def __len__(self: Tensor) -> builtins.int:
        if not self.ndim:
            raise TypeError("a 0-d tensor has no length; item() gives its value")
        return self.shape[0]

    def __iter__(self: Tensor) -> Iterator[Tensor]:
        return (self[i] for i in range(len(self)))

    def __bool__(self: Tensor) -> builtins.bool:
        return bool(self.item())

    def __int__(self: Tensor) -> builtins.int:
        return int(self.item())

    def __float__(self: Tensor) -> builtins.float:
        return float(self.item())

    def __index__(self: Tensor) -> builtins.int:
        return operator.index(self.item())

    def __format__(self: Tensor, spec: str) -> str:
        return format(self.item(), spec) if spec or not self.ndim else str(self)

    def __repr__(self: Tensor) -> str:
        parts = [as_text(move(self._read(is_used=False), CPU))]
        if self.ndim > 1 and 0 in self.shape:
            parts.append(f"size={self.shape}")
        if self.device != CPU:
            parts.append(f"device='{self.device}'")
        if self.dtype not in (dtypes.float32, dtypes.int64, dtypes.boolean):
            parts.append(f"dtype={self.dtype}")
        if self.requires_grad:
            parts.append("requires_grad=True" if self.is_leaf else f"grad_fn={self.grad_fn}")
        return f"tensor({', '.join(parts)})"

    def __getstate__(self: Tensor) -> tuple[dict[str, Any], builtins.bool]:
        if not self.is_leaf:
            raise RuntimeError("a computed tensor cannot be copied or pickled with its graph; detach() it first")
        array, storage = self._read(is_used=False), self._storage
        state = {name: value for name, value in vars(self).items() if name not in _NOT_COPIED}
        if storage.sharers is None or storage.whole[0] is array:  # copies of one array are one array again
            state |= {"_storage": storage, "_place": without_gaps(self._place)}
        return state | {"array": array}, self.requires_grad

    def __setstate__(self: Tensor, state: tuple[dict[str, Any], builtins.bool]) -> None:
        attributes = {"_storage": Storage(), **state[0]}
        vars(self).update(attributes, _array=attributes["array"])
        del vars(self)["array"]
        self.requires_grad = state[1]


Node.next_functions, Node.variable = property(_next_functions), property(_variable)  # type: ignore[attr-defined]

_NOT_COPIED = ("_array", "_node", "_leaf_node", "_storage", "_place")

for _name, _member in vars(Methods).items():
    if _name not in {"__module__", "__doc__", "__dict__", "__weakref__", "__annotations__", *vars(Tensor)}:
        setattr(Tensor, _name, as_method(_member) if isinstance(_member, Op) else _member)
