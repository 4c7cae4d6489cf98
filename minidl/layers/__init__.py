"""Layers and losses, under PyTorch's names. `minidl.nn` is this module."""

from minidl.layers import functional, init, norm
from minidl.layers.activations import (
    ELU,
    GELU,
    LeakyReLU,
    LogSoftmax,
    Mish,
    PReLU,
    ReLU,
    ReLU6,
    Sigmoid,
    SiLU,
    Softmax,
    Softplus,
    Tanh,
)
from minidl.layers.containers import ModuleList, Sequential
from minidl.layers.conv import Conv2d
from minidl.layers.distances import BCELoss, BCEWithLogitsLoss, KLDivLoss, L1Loss, MSELoss, SmoothL1Loss
from minidl.layers.dropout import Dropout
from minidl.layers.linear import Flatten, Identity, Linear
from minidl.layers.losses import CrossEntropyLoss
from minidl.layers.module import Module, Parameter
from minidl.layers.norm import *  # noqa: F403
from minidl.layers.pooling import AvgPool2d, MaxPool2d
from minidl.layers.resizing import Upsample, ZeroPad2d

__all__ = [
    "ELU",
    "GELU",
    "AvgPool2d",
    "BCELoss",
    "BCEWithLogitsLoss",
    "Conv2d",
    "CrossEntropyLoss",
    "Dropout",
    "Flatten",
    "Identity",
    "KLDivLoss",
    "L1Loss",
    "LeakyReLU",
    "Linear",
    "LogSoftmax",
    "MSELoss",
    "MaxPool2d",
    "Mish",
    "Module",
    "ModuleList",
    "PReLU",
    "Parameter",
    "ReLU",
    "ReLU6",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "SmoothL1Loss",
    "Softmax",
    "Softplus",
    "Tanh",
    "Upsample",
    "ZeroPad2d",
    "functional",
    "init",
]
__all__ += norm.__all__
