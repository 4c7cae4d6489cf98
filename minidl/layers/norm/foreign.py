"""Building a user's norm. One written for minidl takes a sample's shape, and one for PyTorch the number of features."""

import copy
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from minidl.layers.module import Module
from minidl.layers.norm.tokens import PerPixel
from minidl.ops.creation import linspace
from minidl.support.specs import build, parameters_of
from minidl.tensor.modes import no_grad

# What such a norm calls its first argument. The name also hints at the axis on which it expects the features.
_LAST = {"dim", "d", "d_model", "n_embd", "embed_dim", "embedding_dim", "hidden_size", "hidden_dim", "ndim", "width"}
_SECOND = {"num_features", "n_features", "features", "num_channels", "n_channels", "channels", "in_channels", "planes"}


def build_for(builder: Callable[..., Any], shape: tuple[Any, ...], takes_shape: bool = False, **options: Any) -> Any:
    """`builder(shape)`, or `builder(features)` if its first argument is named so. An instance is copied."""
    if isinstance(builder, Module):
        if options:
            raise TypeError(f"an instance has its options already. Pass its class to set {next(iter(options))}")
        return copy.deepcopy(builder)
    first = next(iter(parameters_of(builder)), None)
    if takes_shape or first is None or first.name not in _LAST | _SECOND:
        return build(builder, shape, **options)
    try:
        norm = build(builder, shape[0], **options)
    except TypeError:  # it takes a shape after all, as in dim[0]
        return build(builder, shape, **options)
    if isinstance(norm, Module) and len(shape) > 1:
        is_last = first.name in _LAST or not _takes(norm, shape[0], len(shape))
        if is_last and _takes(norm, shape[0], 1):
            vars(norm)["forward"] = PerPixel(norm, shape[0])
    return norm


def _takes(norm: Module, features: int, rank: int) -> bool:
    """Whether it keeps the shape of input (N, features, ...) in which no other axis has that length."""
    other = 3 if features == 2 else 2
    shape = (other, features, *[other] * (rank - 1))
    with suppress(ValueError, IndexError, RuntimeError, AssertionError), no_grad():
        return copy.deepcopy(norm)(linspace(-1, 1, features * other**rank).view(shape)).shape == shape
    return False
