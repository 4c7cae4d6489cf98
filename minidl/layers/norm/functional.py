"""The norms as functions. `minidl.layers.functional` offers all that is listed here."""

from minidl.layers.norm.batch import batch_norm
from minidl.layers.norm.dynamic_tanh import dynamic_tanh
from minidl.layers.norm.evonorm import evonorm_s0
from minidl.layers.norm.filter_response import filter_response_norm
from minidl.layers.norm.group import group_norm
from minidl.layers.norm.instance import instance_norm
from minidl.layers.norm.layer import layer_norm, rms_norm
from minidl.layers.norm.local_response import local_response_norm

__all__ = [
    "batch_norm",
    "dynamic_tanh",
    "evonorm_s0",
    "filter_response_norm",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "local_response_norm",
    "rms_norm",
]
