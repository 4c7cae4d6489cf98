"""Lets one kernel do a built-in norm and the ReLU and pool after it, in a Sequential that is not compiled."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from minidl.fast.compiler import is_large, traced
from minidl.layers.activations import ReLU
from minidl.layers.module import Module
from minidl.layers.norm import BatchNorm1d, BatchNorm2d, GroupNorm, InstanceNorm1d, InstanceNorm2d, LayerNorm, RMSNorm
from minidl.layers.pooling import MaxPool2d

_NORMS = (BatchNorm1d, BatchNorm2d, GroupNorm, InstanceNorm1d, InstanceNorm2d, LayerNorm, RMSNorm)


def fuse(layers: list[Module]) -> Iterator[Callable[[Any], Any]]:
    """Callables that together call each of `layers`. Only built-in layers without hooks ever see a pending tensor."""
    while layers:
        count = int(_is_plain(layers[0], _NORMS))
        while 0 < count < len(layers) and _is_plain(layers[count], (ReLU, MaxPool2d)):
            count += 1
        yield partial(_together, layers[:count]) if count > 1 else layers[0]
        layers = layers[count or 1 :]


def _is_plain(layer: Module, types: tuple[type, ...]) -> bool:
    return type(layer) in types and "forward" not in vars(layer) and not layer._has_hooks()


def _together(layers: list[Module], x: Any) -> Any:
    def in_turn(x: Any) -> Any:
        for layer in layers:
            x = layer(x)
        return x

    return traced(in_turn, [x], {}, generates=isinstance(layers[0], LayerNorm | RMSNorm) and is_large(x))
