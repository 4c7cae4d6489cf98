"""The layers as functions, which take their parameters as arguments. Each is defined beside its layer."""

from minidl.layers.activations import relu as relu
from minidl.layers.conv import conv2d as conv2d
from minidl.layers.dropout import dropout as dropout
from minidl.layers.linear import linear as linear
from minidl.layers.losses import cross_entropy as cross_entropy
from minidl.layers.losses import nll_loss as nll_loss
from minidl.layers.norm.functional import *  # noqa: F403
from minidl.layers.pooling import avg_pool2d as avg_pool2d
from minidl.layers.pooling import max_pool2d as max_pool2d
from minidl.tensor.reductions import log_softmax as log_softmax
from minidl.tensor.reductions import softmax as softmax
