"""The normalization layers, one family a file. `minidl.layers` offers all that is listed here."""

from minidl.layers.norm.batch import BatchNorm1d, BatchNorm2d
from minidl.layers.norm.sample import GroupNorm, InstanceNorm2d, LayerNorm

__all__ = ["BatchNorm1d", "BatchNorm2d", "GroupNorm", "InstanceNorm2d", "LayerNorm"]
