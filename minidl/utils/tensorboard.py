"""TensorBoard's writer, through the package tensorboardX."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

from minidl.support.nesting import map_leaves
from minidl.tensor import Tensor

try:
    import tensorboardX
except ImportError as error:
    raise ModuleNotFoundError(
        "minidl writes TensorBoard's files through tensorboardX: pip install tensorboardX"
    ) from error

__all__ = ["SummaryWriter"]


class SummaryWriter(tensorboardX.SummaryWriter):
    """tensorboardX's writer, whose `add_` methods here take minidl's tensors."""

    def add_graph(self, *args: Any, **kwargs: Any) -> None:
        warnings.warn("add_graph needs PyTorch, so no graph is written. minidl.Tape can draw one.", stacklevel=2)


def _taking_tensors(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = map_leaves(lambda x: x.detach().cpu().numpy() if isinstance(x, Tensor) else x, (args, kwargs))
        return method(*args, **kwargs)

    return call


for _name in dir(SummaryWriter):
    if _name.startswith("add_") and _name != "add_graph":
        setattr(SummaryWriter, _name, _taking_tensors(getattr(SummaryWriter, _name)))
