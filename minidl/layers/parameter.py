"""Parameter: the mark of a tensor that is trained."""

from typing import Any

from minidl.tensor import Tensor
from minidl.tensor.core import require_tensor
from minidl.tensor.views import link


class Parameter(Tensor):
    """A tensor that is trained: as an attribute of a Module, it is listed by `parameters()`."""

    def __init__(self, data: Tensor, requires_grad: bool = True) -> None:
        require_tensor(data, "Parameter")
        self._array = data._array
        link(self, data, detached=True)
        self.requires_grad = requires_grad
        self._storage.read_only = None

    def __getstate__(self) -> tuple[dict[str, Any], bool]:
        state, requires_grad = super().__getstate__()
        return state | {"_grad": None}, requires_grad  # a copy of a model starts without gradients


def Buffer(data: Tensor, *, persistent: bool = True) -> Tensor:
    """Assign the result to an attribute of a Module, and it is registered as a buffer."""
    buffer = data.detach()
    vars(buffer)["_is_persistent"] = persistent
    return buffer
