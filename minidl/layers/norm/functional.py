"""The norms as functions. `minidl.layers.functional` offers all that is listed here."""

from minidl.layers.norm.batch import batch_norm
from minidl.layers.norm.sample import group_norm, layer_norm

__all__ = ["batch_norm", "group_norm", "layer_norm"]
