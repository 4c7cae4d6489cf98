"""Layers and losses, under PyTorch's names. `minidl.nn` is this module."""

from minidl.layers import functional, init, norm, utils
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
from minidl.layers.containers import ModuleDict, ModuleList, ParameterList, Sequential
from minidl.layers.conv import Conv2d, ConvTranspose2d
from minidl.layers.distances import BCELoss, BCEWithLogitsLoss, KLDivLoss, L1Loss, MSELoss, SmoothL1Loss
from minidl.layers.dropout import Dropout, Dropout2d
from minidl.layers.embedding import Embedding
from minidl.layers.linear import Flatten, Identity, Linear, Unflatten
from minidl.layers.losses import CrossEntropyLoss, NLLLoss
from minidl.layers.module import Module, Parameter
from minidl.layers.norm import *  # noqa: F403
from minidl.layers.pooling import AdaptiveAvgPool2d, AdaptiveMaxPool2d, AvgPool2d, MaxPool2d
from minidl.layers.resizing import Upsample, ZeroPad2d

__all__ = [
    "ELU",
    "GELU",
    "AdaptiveAvgPool2d",
    "AdaptiveMaxPool2d",
    "AvgPool2d",
    "BCELoss",
    "BCEWithLogitsLoss",
    "Conv2d",
    "ConvTranspose2d",
    "CrossEntropyLoss",
    "Dropout",
    "Dropout2d",
    "Embedding",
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
    "ModuleDict",
    "ModuleList",
    "NLLLoss",
    "PReLU",
    "Parameter",
    "ParameterList",
    "ReLU",
    "ReLU6",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "SmoothL1Loss",
    "Softmax",
    "Softplus",
    "Tanh",
    "Unflatten",
    "Upsample",
    "ZeroPad2d",
    "functional",
    "init",
    "utils",
]
__all__ += norm.__all__
