"""The normalization layers, one family a file. `minidl.layers` offers all that is listed here."""

from minidl.layers.norm.batch import BatchNorm1d, BatchNorm2d, BatchNorm3d, FrozenBatchNorm, PerActivationBatchNorm
from minidl.layers.norm.dynamic_tanh import DynamicErf, DynamicTanh
from minidl.layers.norm.evonorm import EvoNormB0, EvoNormS0
from minidl.layers.norm.filter_response import FilterResponseNorm
from minidl.layers.norm.ghost import GhostBatchNorm
from minidl.layers.norm.group import GroupNorm
from minidl.layers.norm.instance import InstanceNorm1d, InstanceNorm2d, InstanceNorm3d
from minidl.layers.norm.layer import LayerNorm, RMSNorm
from minidl.layers.norm.local_response import LocalResponseNorm
from minidl.layers.norm.precise import recalibrate_statistics
from minidl.layers.norm.registry import make_norm, norm_names, register_norm
from minidl.layers.norm.renorm import BatchRenorm
from minidl.layers.norm.statistics import hold_statistics
from minidl.layers.norm.switchable import SwitchableNorm
from minidl.layers.norm.sync import SyncBatchNorm
from minidl.layers.norm.weights import remove_parametrizations, spectral_norm, weight_norm, weight_standardization
from minidl.layers.norm.whiten import DecorrelatedBatchNorm

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "BatchRenorm",
    "DecorrelatedBatchNorm",
    "DynamicErf",
    "DynamicTanh",
    "EvoNormB0",
    "EvoNormS0",
    "FilterResponseNorm",
    "FrozenBatchNorm",
    "GhostBatchNorm",
    "GroupNorm",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "LayerNorm",
    "LocalResponseNorm",
    "PerActivationBatchNorm",
    "RMSNorm",
    "SwitchableNorm",
    "SyncBatchNorm",
    "hold_statistics",
    "make_norm",
    "norm_names",
    "recalibrate_statistics",
    "register_norm",
    "remove_parametrizations",
    "spectral_norm",
    "weight_norm",
    "weight_standardization",
]
