"""Layers and losses, under PyTorch's names. `minidl.nn` is this module."""

from minidl.layers import functional, init, norm
from minidl.layers.activations import LogSoftmax, ReLU, Softmax
from minidl.layers.containers import ModuleList, Sequential
from minidl.layers.conv import Conv2d
from minidl.layers.dropout import Dropout
from minidl.layers.linear import Flatten, Identity, Linear
from minidl.layers.losses import CrossEntropyLoss
from minidl.layers.module import Module, Parameter
from minidl.layers.norm import *  # noqa: F403
from minidl.layers.pooling import AvgPool2d, MaxPool2d

__all__ = [
    "AvgPool2d",
    "Conv2d",
    "CrossEntropyLoss",
    "Dropout",
    "Flatten",
    "Identity",
    "Linear",
    "LogSoftmax",
    "MaxPool2d",
    "Module",
    "ModuleList",
    "Parameter",
    "ReLU",
    "Sequential",
    "Softmax",
    "functional",
    "init",
]
__all__ += norm.__all__
