"""Lets a norm take in the ReLU and 2x2 max pool that follow it in a Sequential, so that one kernel does all three."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from minidl.layers.activations import ReLU
from minidl.layers.module import Module
from minidl.layers.norm import BatchNorm1d, BatchNorm2d, GroupNorm, InstanceNorm1d, InstanceNorm2d, LayerNorm, RMSNorm
from minidl.layers.pooling import MaxPool2d
from minidl.tensor.modes import watchers

_NORMS = (BatchNorm1d, BatchNorm2d, GroupNorm, InstanceNorm1d, InstanceNorm2d, LayerNorm, RMSNorm)


def fuse(layers: list[Module]) -> Iterator[Callable[[Any], Any]]:
    """Callables that together do what `layers` do."""
    while layers:
        layer: Any = layers.pop(0)
        if any(watcher.wants_plain_ops for watcher in watchers.get()) or not _is_plain(layer, _NORMS):
            yield layer
            continue
        relu = bool(layers) and _is_plain(layers[0], (ReLU,))
        layers = layers[relu:]
        pool = bool(layers) and _is_plain(layers[0], (MaxPool2d,)) and _halves(layers[0])
        layers = layers[pool:]
        yield partial(layer._normalize, relu=relu, pool=pool)


def _is_plain(layer: Module, types: tuple[type, ...]) -> bool:
    """A subclass, a patched `forward` or a hook could tell that the layer was skipped."""
    return type(layer) in types and "forward" not in vars(layer) and not layer._has_hooks()


def _halves(pool: Any) -> bool:
    settings = (pool.kernel_size, pool.stride, pool.padding, pool.dilation)
    return all(setting in (n, (n, n)) for setting, n in zip(settings, (2, 2, 0, 1), strict=True))
