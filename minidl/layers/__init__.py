"""Layers and losses, under PyTorch's names. `minidl.nn` is this module."""

# ruff: noqa: F401
from minidl.layers import functional, init, norm, utils
from minidl.layers.activations import (
    CELU,
    ELU,
    GELU,
    SELU,
    Hardsigmoid,
    Hardswish,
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
    Softsign,
    Tanh,
)
from minidl.layers.attention import MultiheadAttention
from minidl.layers.containers import ModuleDict, ModuleList, ParameterList, Sequential
from minidl.layers.conv import Conv1d, Conv2d, ConvTranspose2d
from minidl.layers.dropout import Dropout, Dropout2d
from minidl.layers.embedding import Embedding
from minidl.layers.label_losses import CrossEntropyLoss, NLLLoss
from minidl.layers.lazy import LazyBatchNorm1d, LazyBatchNorm2d, LazyConv1d, LazyConv2d, LazyLinear
from minidl.layers.linear import Flatten, Identity, Linear, Unflatten
from minidl.layers.module import Module
from minidl.layers.norm import *  # noqa: F403
from minidl.layers.parameter import Buffer, Parameter
from minidl.layers.pooling import AdaptiveAvgPool2d, AdaptiveMaxPool2d, AvgPool2d, MaxPool2d
from minidl.layers.recurrent import GRU, LSTM, RNN, GRUCell, LSTMCell, RNNBase, RNNCell
from minidl.layers.resizing import Upsample, ZeroPad2d
from minidl.layers.surgery import fold_batch_norm, replace_norms
from minidl.layers.transformer import Transformer, TransformerEncoder, TransformerEncoderLayer
from minidl.layers.value_losses import BCELoss, BCEWithLogitsLoss, KLDivLoss, L1Loss, MSELoss, SmoothL1Loss

__all__ = [
    name
    for name in dir()
    if name[0].isupper() or name in (*norm.__all__, "fold_batch_norm", "replace_norms", "functional", "init", "utils")
]
