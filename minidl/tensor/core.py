"""A Tensor is an array and a Node. The node says how the array was made, and the nodes together are the tape."""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from minidl.backend.device import Array, Device, device_of
from minidl.tensor.modes import Watcher, watchers
from minidl.tensor.places import Place
from minidl.tensor.remedies import remedy_for
from minidl.tensor.storage import Storage

if TYPE_CHECKING:
    from minidl.tensor.methods import Methods
    from minidl.tensor.primitive import Op
else:
    Methods = object  # methods.py adds them to Tensor, once the ops exist

_clock = itertools.count()


class Node:
    """One recorded op, or a leaf if it has none. It points at nodes, not tensors, so that activations can die early."""

    grad_owner: weakref.ref[Tensor] | None = None  # the tensor whose .grad is filled from here
    hooks: dict[int, Callable[[Tensor], Tensor | None]] | None = None
    function = ""  # the function that ended with this op, as `mean` ends with a division

    def __init__(self, op: Op | None, value: Array, inputs: Sequence[Node | None] = (), saved: Any = None) -> None:
        self.op = op
        self.inputs = inputs  # None for an input that needs no gradient
        self.saved = saved  # what the op's rules asked for, until a backward pass has used it
        self.number = next(_clock)  # always higher than its inputs' numbers
        self.shape, self.dtype = value.shape, value.dtype
        self.watchers: tuple[Watcher, ...] = watchers.get()  # they hear of its backward step, even after their block

    @property
    def name(self) -> str:
        return "leaf" if self.op is None else self.op.name

    def __repr__(self) -> str:
        return f"<{self.function or self.name}>"


class Size(tuple[int, ...]):
    """A tensor's shape."""

    __slots__ = ()

    def numel(self) -> int:
        return math.prod(self)


class Tensor(Methods):
    """An n-dimensional array that remembers how it was computed. Make one with `minidl.tensor(data)`."""

    _array: Array  # from NumPy or CuPy
    _node: Node | None = None  # None if the tensor needs no gradient
    _grad: Tensor | None = None
    name: str | None = None  # what a Tape calls this tensor

    # For a second reading
    _leaf_node: Node | None = None  # kept while a leaf is frozen, for graphs recorded before
    _storage: Storage
    _place: Place | None = None  # where in its storage the tensor lies, unless it fills that row by row

    def __init__(self, data: Any, *more_sizes: int, requires_grad: bool = False) -> None:
        """Wrap an array without copying it. A list becomes float32. As in PyTorch, whole numbers are sizes to fill."""
        array = data if type(data) is np.ndarray and not more_sizes else self._array_from(data, more_sizes)
        if array.dtype.kind not in "fiub":
            raise TypeError(f"a tensor holds real numbers or booleans, not {array.dtype}")
        self._array, self._storage = array, Storage()
        if hasattr(data, "flags"):  # an array, which its owner may go on writing to
            self._storage.expose()
            self._place = None if array.flags.c_contiguous else Place.of(array)._replace(start=0)
        if requires_grad:
            self.requires_grad = True

    @property
    def shape(self) -> Size:
        return Size(self._array.shape)

    @property
    def ndim(self) -> int:
        return self._array.ndim

    @property
    def dtype(self) -> np.dtype:
        return self._array.dtype

    @property
    def device(self) -> Device:
        return device_of(self._array)

    @property
    def requires_grad(self) -> bool:
        """Whether ops on this tensor are recorded."""
        return self._node is not None

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if not self.is_leaf:
            if not wanted:
                raise RuntimeError("only a leaf can stop requiring grad; use detach() on a computed tensor")
            return
        if wanted and self.dtype.kind != "f":
            raise TypeError(f"only a floating-point tensor can require grad, not {self.dtype}. Call .float() first.")
        if wanted and self._leaf_node is None:
            self._leaf_node = Node(None, self._array)
            self._leaf_node.grad_owner, self._leaf_node.watchers = weakref.ref(self), ()
            self._storage.read_only = None  # what is written to a leaf is not lost
        self._node = self._leaf_node if wanted else None

    @property
    def is_leaf(self) -> bool:
        """True unless a recorded op made this tensor."""
        return self._node is None or self._node.op is None

    @property
    def grad(self) -> Tensor | None:
        """The sum of the gradients from all backward passes, for a leaf or after `retain_grad()`."""
        if self._grad is None and self._leaf_node is None:
            self._explain_missing_grad()
        return self._grad

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if value is not None and not (isinstance(value, Tensor) and value._layout() == self._layout()):
            got = value._layout() if isinstance(value, Tensor) else type(value).__name__
            raise TypeError(
                f".grad must be None or a Tensor of the same shape, dtype and device {self._layout()}: {got}"
            )
        self._grad = value


def wrap(array: Array) -> Tensor:
    """A tensor that becomes the only owner of `array`."""
    tensor = object.__new__(Tensor)
    tensor._array = np.asarray(array) if isinstance(array, np.generic) else array  # NumPy gives scalars for 0-d arrays
    tensor._storage = Storage()
    tensor._node = None
    return tensor


def require_tensor(value: object, user: str) -> None:
    """Refuse anything else. `user` says who asked, such as "conv2d" or "linear, for weight,"."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{user} needs a Tensor, got {type(value).__name__}. {remedy_for(value)}")
