"""The layers as functions, which take their parameters as arguments. Each is defined beside its layer."""

from minidl.layers.activations import elu as elu
from minidl.layers.activations import gelu as gelu
from minidl.layers.activations import hardtanh as hardtanh
from minidl.layers.activations import leaky_relu as leaky_relu
from minidl.layers.activations import logsigmoid as logsigmoid
from minidl.layers.activations import mish as mish
from minidl.layers.activations import prelu as prelu
from minidl.layers.activations import relu as relu
from minidl.layers.activations import relu6 as relu6
from minidl.layers.activations import silu as silu
from minidl.layers.activations import softplus as softplus
from minidl.layers.conv import conv2d as conv2d
from minidl.layers.distances import binary_cross_entropy as binary_cross_entropy
from minidl.layers.distances import binary_cross_entropy_with_logits as binary_cross_entropy_with_logits
from minidl.layers.distances import cosine_similarity as cosine_similarity
from minidl.layers.distances import kl_div as kl_div
from minidl.layers.distances import l1_loss as l1_loss
from minidl.layers.distances import mse_loss as mse_loss
from minidl.layers.distances import smooth_l1_loss as smooth_l1_loss
from minidl.layers.dropout import dropout as dropout
from minidl.layers.linear import linear as linear
from minidl.layers.losses import cross_entropy as cross_entropy
from minidl.layers.losses import nll_loss as nll_loss
from minidl.layers.norm.functional import *  # noqa: F403
from minidl.layers.pooling import avg_pool2d as avg_pool2d
from minidl.layers.pooling import max_pool2d as max_pool2d
from minidl.layers.resizing import interpolate as interpolate
from minidl.layers.resizing import pad as pad
from minidl.tensor.elementwise import sigmoid as sigmoid
from minidl.tensor.elementwise import tanh as tanh
from minidl.tensor.reductions import log_softmax as log_softmax
from minidl.tensor.reductions import softmax as softmax
