"""A tensor whose values have not been computed yet. It exists only inside a compiled call."""

from typing import Any

import numpy as np

from minidl.backend.device import Device
from minidl.fast.compiler.trace import Slot
from minidl.tensor import Tensor
from minidl.tensor.core import Size
from minidl.tensor.storage import link, other_sharers


def _once_computed(name: str) -> Any:
    def read(self: "Pending") -> Any:
        self.compute()
        return getattr(self, name)

    def write(self: "Pending", value: Any) -> None:
        self.compute()
        setattr(self, name, value)

    return property(read, write)


class Pending(Tensor):
    """It knows its shape, dtype and device. Anything else computes the trace, which turns it into a plain Tensor."""

    _slot: Slot
    _tracer: Any
    array, _node = _once_computed("array"), _once_computed("_node")

    @property
    def shape(self) -> Size:
        return self._slot.shape

    @property
    def ndim(self) -> int:
        return len(self._slot.shape)

    @property
    def dtype(self) -> np.dtype:
        return self._slot.dtype

    @property
    def device(self) -> Device:
        return self._slot.device

    requires_grad = property(lambda self: self._slot.requires_grad, _once_computed("requires_grad").fset)

    def __getattr__(self, name: str) -> Any:
        if name != "_storage":  # a view of a real tensor has one already, so that writes to that tensor find it
            raise AttributeError(f"'Tensor' object has no attribute {name!r}")
        self.compute()
        return self._storage

    def __reduce_ex__(self, protocol: Any) -> Any:
        self.compute()
        return self.__reduce_ex__(protocol)

    def _other_sharers(self) -> list[Tensor]:
        return [] if self._tracer.is_only_holder(self) else other_sharers(self)

    def compute(self) -> None:
        self._tracer.flush()
        if type(self) is Pending:
            raise RuntimeError(
                "this tensor was never computed, because an error stopped the compiled call that made it"
            )

    def become(self, real: Tensor | None) -> None:
        """Take over the array and node of `real`; or, with None, go back to its own."""
        attributes = vars(self)
        del attributes["_slot"], attributes["_tracer"]
        self.__class__ = Tensor  # type: ignore[assignment]
        if real is not None:
            self._array, self._node, self._storage = real._array, real._node, real._storage
            if real._storage.sharers is not None:
                link(self, real)
