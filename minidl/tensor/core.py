"""Tensor: an array, and its place on the tape. The ops are in the files beside this one, and `methods` lists them."""

from __future__ import annotations

import builtins
import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from minidl.backend.device import CPU, CUDA, Array, Device, device_of, is_array, move
from minidl.backend.recording import note_grad
from minidl.tensor import creation, dtypes, elementwise, numpy_interop, shapes
from minidl.tensor.arguments import Shape, Size, axis_of, shape_of
from minidl.tensor.dtypes import Operand
from minidl.tensor.hooks import Handle
from minidl.tensor.methods import OpMethods
from minidl.tensor.modes import grad_mode, tape_exits
from minidl.tensor.storage import Storage, link
from minidl.tensor.tape import Node, backward_steps


class Tensor(OpMethods):
    """An n-dimensional array that remembers how it was computed. Make one with `minidl.tensor(data)`."""

    array: Array  # the NumPy or CuPy array. Writes through it are not tracked
    name: str | None = None  # what a Tape calls this tensor
    _node: Node | None = None  # None if the tensor needs no gradient
    _leaf_node: Node | None = None  # kept while a leaf is frozen, for graphs recorded before
    _grad: Tensor | None = None
    _family: object = None  # see storage.link for these two
    _memory: object = None

    def __init__(self, data: Any, *more_sizes: builtins.int, requires_grad: builtins.bool = False) -> None:
        """Wrap an array without copying it. A list becomes float32. As in PyTorch, whole numbers are sizes to fill."""
        if type(data) is not np.ndarray or more_sizes:
            if isinstance(data, int | Size):
                data = creation.empty(data, *more_sizes).array
            elif more_sizes:
                raise TypeError("Tensor takes data or sizes, not both. Pass requires_grad by keyword.")
            elif isinstance(data, np.ndarray | np.generic):
                data = np.asarray(data)
            elif not is_array(data):
                data = creation.tensor(data, dtypes.get_default_dtype()).array
        if data.dtype.kind not in "fiub":
            raise TypeError(f"a tensor holds real numbers or booleans, not {data.dtype}")
        self.array = data
        self._storage = Storage()
        if requires_grad:
            self.requires_grad = True

    # The tape

    @property
    def requires_grad(self) -> builtins.bool:
        """Whether ops on this tensor are recorded."""
        return self._node is not None

    @requires_grad.setter
    def requires_grad(self, wanted: builtins.bool) -> None:
        if not self.is_leaf:
            if not wanted:
                raise RuntimeError("only a leaf can stop requiring grad; use detach() on a computed tensor")
            return
        if wanted and not self.is_floating_point():
            raise TypeError(f"only a floating-point tensor can require grad, not {self.dtype}. Call .float() first.")
        if wanted and self._leaf_node is None:
            self._leaf_node = Node("leaf", self.array)
            self._leaf_node.keeper = weakref.ref(self)
        if wanted:
            self._storage.read_only = None
        self._node = self._leaf_node if wanted else None

    def requires_grad_(self, requires_grad: builtins.bool = True) -> Tensor:
        self.requires_grad = requires_grad
        return self

    @property
    def is_leaf(self) -> builtins.bool:
        """True unless a recorded op made this tensor."""
        return self._node is None or not self._node.inputs

    @property
    def grad_fn(self) -> Node | None:
        """The node of the op that made this tensor."""
        return None if self.is_leaf else self._node

    @property
    def grad(self) -> Tensor | None:
        """The sum of the gradients from all backward passes, for a leaf or after `retain_grad()`."""
        note_grad(self, reads=True)
        return self._grad

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if value is not None and not (isinstance(value, Tensor) and value._kind() == self._kind()):
            got = value._kind() if isinstance(value, Tensor) else type(value).__name__
            raise TypeError(f".grad must be None or a Tensor of the same shape, dtype and device {self._kind()}: {got}")
        note_grad(self, reads=False)
        self._grad = value

    def backward(
        self,
        gradient: Tensor | None = None,
        retain_graph: builtins.bool | None = None,
        create_graph: builtins.bool = False,
    ) -> None:
        """Add d(self)/d(leaf) to the `.grad` of every leaf that it came from; sum(self * gradient) if not a scalar.

        `retain_graph` allows a second pass. `create_graph` records this one, for higher derivatives.
        """
        for _ in backward_steps(self, gradient, create_graph if retain_graph is None else retain_graph, create_graph):
            pass

    def retain_grad(self) -> None:
        """Fill `.grad` in backward passes, although this is no leaf."""
        self._recorded_node("retain_grad").keeper = weakref.ref(self)

    def register_hook(self, hook: Callable[[Tensor], Tensor | None]) -> Handle:
        """Call `hook` with this tensor's gradient in each backward pass. What it returns replaces the gradient."""
        return Handle(self._recorded_node("register_hook").hooks, hook)

    def detach(self) -> Tensor:
        """The same memory, off the tape."""
        detached = Tensor(self._off_tape())
        link(detached, self, detached=True)
        return detached

    def detach_(self) -> Tensor:
        """Take this tensor itself off the tape."""
        self._node, self._family = None, object()
        return self

    @property
    def data(self) -> Tensor:
        """As `detach()`. Assigning to it swaps the memory under this tensor, off the tape."""
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if not isinstance(value, Tensor) or (self.requires_grad and not value.is_floating_point()):
            raise TypeError(f".data must be a Tensor, and floating-point if it requires grad; got {value!r}")
        if self._storage.read_only:
            raise RuntimeError(self._storage.read_only)
        value._storage.read_only = None  # it has an owner now
        if not self.is_leaf and value._kind() != self._kind():
            raise RuntimeError(f"the .data of a computed tensor must stay {self._kind()}, got {value._kind()}")
        if value.array is not self.array:
            self.array = value.array
            link(self, value, detached=True)
        if self._leaf_node is not None:
            self._leaf_node.shape, self._leaf_node.dtype = value.shape, value.dtype

    def _accumulate(self, gradient: Tensor) -> None:
        if (earlier := self.grad) is None:
            # A rule may hand one tensor to several inputs.
            self._grad = gradient if gradient._storage.unclaimed else gradient.clone()
            gradient._storage.unclaimed = False
        elif grad_mode.get() or earlier.requires_grad:
            self._grad = earlier + gradient
        else:
            earlier.add_(gradient)

    def _clear_grad(self, set_to_none: builtins.bool) -> None:
        self.grad = None if set_to_none or self.grad is None else self.grad.detach().zero_()

    def _off_tape(self) -> Array:
        if self._node is not None and (exits := tape_exits.get()) is not None:
            exits.append(self)
        return self.array

    def _recorded_node(self, purpose: str) -> Node:
        if self._node is None:
            raise RuntimeError(f"{purpose} needs a tensor that requires grad; this one is not on the tape")
        return self._node

    def _kind(self) -> tuple[Shape, str, str]:
        return self.shape, self.dtype.name, self.device.type

    # What it holds

    @property
    def shape(self) -> Size:
        return Size(self.array.shape)

    @property
    def ndim(self) -> builtins.int:
        return self.array.ndim

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype

    @property
    def device(self) -> Device:
        return device_of(self.array)

    def size(self, dim: builtins.int | None = None) -> Any:
        """The shape, or the length of one axis."""
        return self.shape if dim is None else self.shape[axis_of(dim, self.ndim)]

    def dim(self) -> builtins.int:
        return self.array.ndim

    ndimension = dim

    def numel(self) -> builtins.int:
        return self.array.size

    nelement = numel

    def element_size(self) -> builtins.int:
        return self.array.itemsize

    @property
    def is_cuda(self) -> builtins.bool:
        return self.device == CUDA

    def is_floating_point(self) -> builtins.bool:
        return self.array.dtype.kind == "f"

    def item(self) -> Any:
        """The one value, as a Python number."""
        if self.numel() != 1:
            raise ValueError(f"a tensor of shape {self.shape} is not one number; reduce it, as with sum() or any()")
        return move(self._off_tape(), CPU).item()

    def tolist(self) -> Any:
        return move(self._off_tape(), CPU).tolist()

    numpy = numpy_interop.to_numpy

    # Conversions

    def to(
        self, *targets: Any, device: str | None = None, dtype: Any = None, non_blocking: builtins.bool = False
    ) -> Tensor:
        """This tensor on a device, with a dtype, or like another tensor. It is copied only if something changes.

        `non_blocking` allows a copy to finish later; minidl always finishes it at once.
        """
        for target in targets:
            if isinstance(target, Tensor):
                device, dtype = target.device, target.dtype
            elif isinstance(target, str):
                device = target
            elif target is not None:
                dtype = target
        result = self if dtype is None or self.array.dtype == dtype else shapes.cast(self, dtype=np.dtype(dtype))
        if device is None or Device(device) == self.device:
            return result
        return shapes.transfer(result, source=self.device, target=Device(device))

    def cpu(self) -> Tensor:
        return self.to(CPU)

    def cuda(self, non_blocking: builtins.bool = False) -> Tensor:
        return self.to(CUDA, non_blocking=non_blocking)

    def type(self, dtype: np.dtype) -> Tensor:
        return self.to(dtype=dtype)

    def type_as(self, other: Tensor) -> Tensor:
        return self.to(other)

    def reshape_as(self, other: Tensor) -> Tensor:
        return self.reshape(other.shape)

    def half(self) -> Tensor:
        return self.to(dtypes.float16)

    def float(self) -> Tensor:
        return self.to(dtypes.float32)

    def double(self) -> Tensor:
        return self.to(dtypes.float64)

    def int(self) -> Tensor:
        return self.to(dtypes.int32)

    def long(self) -> Tensor:
        return self.to(dtypes.int64)

    def bool(self) -> Tensor:
        return self.to(dtypes.boolean)

    def new_full(self, size: Sequence[builtins.int], fill_value: Any, **options: Any) -> Tensor:
        """A tensor of one value, with this one's dtype and device."""
        return creation.full(size, fill_value, **creation._like(self, options))

    def new_tensor(self, data: Any) -> Tensor:
        return creation.tensor(data, self.dtype, self.device)

    def new_zeros(self, *size: Any, **options: Any) -> Tensor:
        return self.new_full(shape_of(size), 0, **options)

    new_empty = new_zeros

    def new_ones(self, *size: Any, **options: Any) -> Tensor:
        return self.new_full(shape_of(size), 1, **options)

    # Ops that read differently as methods. The rest are in methods.py

    def where(self, condition: Tensor, other: Operand) -> Tensor:
        """This tensor where `condition` holds, otherwise `other`."""
        return elementwise.where(condition, self, other)

    @property
    def T(self) -> Tensor:
        """A view with the axes in reverse order."""
        return self.permute(range(self.ndim)[::-1])

    @property
    def mT(self) -> Tensor:
        """A view with the last two axes swapped."""
        return self.transpose(-2, -1)

    def copy_(self, source: Operand) -> Tensor:
        """Overwrite every value, broadcasting and converting `source` to fit."""
        self[...] = source
        return self

    fill_ = copy_

    def zero_(self) -> Tensor:
        return self.copy_(0)

    def normal_(self, mean: builtins.float = 0, std: builtins.float = 1, *, generator: Any = None) -> Tensor:
        """Overwrite with draws from N(mean, std^2)."""
        return self.copy_(mean + std * creation.randn_like(self, generator=generator))

    def uniform_(self, a: builtins.float = 0, b: builtins.float = 1, *, generator: Any = None) -> Tensor:
        """Overwrite with draws from U(a, b)."""
        return self.copy_(a + (b - a) * creation.rand_like(self, generator=generator))

    def bernoulli_(self, p: Operand = 0.5, *, generator: Any = None) -> Tensor:
        """Overwrite with 1 with probability p, otherwise 0."""
        return self.copy_(creation.rand(self.shape, device=self.device, generator=generator) < p)

    # Python's and NumPy's protocols

    __array__ = numpy_interop.as_array
    __array_ufunc__ = numpy_interop.call_ufunc
    __array_function__ = numpy_interop.call_function
    __hash__ = object.__hash__

    def __eq__(self, other: Any) -> Tensor:  # type: ignore[override]
        return NotImplemented if other is None or isinstance(other, str) else self.eq(other)

    def __ne__(self, other: Any) -> Tensor:  # type: ignore[override]
        return NotImplemented if other is None or isinstance(other, str) else self.ne(other)

    def __pos__(self) -> Tensor:
        return self

    def __invert__(self) -> Tensor:
        return Tensor(~self.array)

    def __len__(self) -> builtins.int:
        return len(self.array)

    def __iter__(self) -> Iterator[Tensor]:
        return (self[i] for i in range(len(self)))

    def __bool__(self) -> builtins.bool:
        return bool(self.item())

    def __int__(self) -> builtins.int:
        return int(self.item())

    def __float__(self) -> builtins.float:
        return float(self.item())

    def __index__(self) -> builtins.int:
        return operator.index(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec or not self.ndim else str(self)

    def __repr__(self) -> str:
        parts = [np.array2string(move(self.array, CPU), precision=4, separator=", ", prefix="tensor(")]
        if self.device != CPU:
            parts.append(f"device='{self.device}'")
        if self.dtype not in (dtypes.float32, dtypes.int64, dtypes.boolean):
            parts.append(f"dtype={self.dtype}")
        if self.requires_grad:
            parts.append("requires_grad=True" if self.is_leaf else f"grad_fn={self.grad_fn}")
        return f"tensor({', '.join(parts)})"

    def __getstate__(self) -> tuple[dict[str, Any], builtins.bool]:
        if not self.is_leaf:
            raise RuntimeError("a computed tensor cannot be copied or pickled with its graph; detach() it first")
        return {name: value for name, value in vars(self).items() if not isinstance(value, Node)}, self.requires_grad

    def __setstate__(self, state: tuple[dict[str, Any], builtins.bool]) -> None:
        vars(self).update(state[0])
        self.requires_grad = state[1]
