"""Layers that take their input's size from their first input, and then become the plain class."""

from typing import Any, NoReturn

from minidl.layers.conv import Conv1d, Conv2d
from minidl.layers.linear import Linear
from minidl.layers.module import Module
from minidl.layers.norm.batch import BatchNorm1d, BatchNorm2d
from minidl.layers.parameter import Parameter
from minidl.layers.state import State
from minidl.tensor import Tensor
from minidl.tensor.core import require_tensor
from minidl.tensor.modes import switched, watchers

_REMEDY = "a lazy layer's parameters have no shape until its first call. Run the model on one batch first."


class UninitializedParameter(Parameter):
    """It holds the place of a lazy layer's parameter, so that an optimizer can be given it."""

    def numel(self) -> NoReturn:
        raise ValueError(_REMEDY)

    nelement = numel


class _Lazy(Module):
    """It comes first among a class's bases, and the plain class second."""

    _size_name: str
    _axis: int  # of the input

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        classes = type(self).__mro__
        self._build = classes[classes.index(_Lazy) + 1], args, kwargs
        vars(self).update(vars(self._plain(None)))
        setattr(self, self._size_name, 0)
        for name, parameter in self.named_parameters():
            setattr(self, name, UninitializedParameter(parameter.new_zeros(0)))

    def _plain(self, size: int | None) -> Module:
        kind, args, kwargs = self._build
        groups = kwargs.get("groups", args[5] if issubclass(kind, Conv1d | Conv2d) and len(args) > 5 else 1)
        return kind(groups if size is None else size, *args, **kwargs)

    def _become_plain(self, size: int) -> None:
        if any(parameter._storage.version for parameter in self.parameters()):
            raise ValueError(f"what was written to this {type(self).__name__} would be lost: {_REMEDY}")
        with switched(watchers, ()):  # this is no part of the forward pass
            for name, made in self._plain(size)._saved_tensors():
                held = getattr(self, name)
                held.__class__, held.data = type(made), made.to(held)
        setattr(self, self._size_name, size)
        self.__class__ = vars(self).pop("_build")[0]

    def forward(self, x: Tensor) -> Tensor:
        require_tensor(x, type(self).__name__)
        self._become_plain(x.size(self._axis))
        return self.forward(x)

    def _load_from_state_dict(self, state_dict: State, prefix: str, *rest: Any) -> None:
        shapes = [state_dict[key].shape for name in ("weight", "running_mean") if (key := prefix + name) in state_dict]
        if shapes and shapes[0] != (0,):
            self._become_plain(shapes[0][:2][-1] * getattr(self, "groups", 1))
            self._load_from_state_dict(state_dict, prefix, *rest)


class LazyLinear(_Lazy, Linear):
    """`Linear`, without its first argument."""

    _size_name, _axis = "in_features", -1


class LazyConv1d(_Lazy, Conv1d):
    """`Conv1d`, without its first argument."""

    _size_name, _axis = "in_channels", -2


class LazyConv2d(_Lazy, Conv2d):
    """`Conv2d`, without its first argument."""

    _size_name, _axis = "in_channels", -3


class LazyBatchNorm1d(_Lazy, BatchNorm1d):
    """`BatchNorm1d`, without its first argument."""

    _size_name, _axis = "num_features", 1


class LazyBatchNorm2d(_Lazy, BatchNorm2d):
    """`BatchNorm2d`, without its first argument."""

    _size_name, _axis = "num_features", 1
