"""A tensor whose values have not been computed yet. It exists only inside a compiled call."""

from typing import Any

from minidl.tensor import Tensor
from minidl.tensor.views import link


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

    _tracer: Any
    _number: int  # of its slot
    _root: int  # that number; or for a view, the number of the slot that owns the memory
    _is_recorded: bool
    shape = ndim = dtype = device = None  # type: ignore[assignment]  # so that they can be plain attributes
    _array, _node, _storage = map(_once_computed, ("_array", "_node", "_storage"))

    requires_grad = property(lambda self: self._is_recorded, _once_computed("requires_grad").fset)

    def __reduce_ex__(self, protocol: Any) -> Any:
        self.compute()
        return self.__reduce_ex__(protocol)

    def _is_shared(self) -> bool:
        return not self._tracer.is_only_holder(self)

    def compute(self) -> None:
        if tracer := vars(self).get("_tracer"):
            tracer.flush()
        if type(self) is Pending:
            raise RuntimeError(
                "this tensor was never computed, because an error stopped the compiled call that made it"
            )

    def become(self, real: Tensor) -> None:
        """Take over the array and node of `real`."""
        attributes = vars(self)
        attributes.update(_array=real._array, _node=real._node, _storage=real._storage)
        self.__class__ = Tensor  # type: ignore[assignment]
        for name in ("_tracer", "_number", "_root", "_is_recorded", "shape", "ndim", "dtype", "device"):
            del attributes[name]
        if real._storage.sharers is not None:
            link(self, real)
