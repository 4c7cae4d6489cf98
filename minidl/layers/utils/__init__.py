"""Tools that work on many parameters at once, and the norms of a layer's weight."""

from minidl.layers.norm.weights import remove_parametrizations, spectral_norm, weight_norm, weight_standardization
from minidl.layers.utils import parametrizations, rnn
from minidl.layers.utils.parameters import clip_grad_norm_, clip_grad_value_, parameters_to_vector, vector_to_parameters

__all__ = [
    "clip_grad_norm_",
    "clip_grad_value_",
    "parameters_to_vector",
    "parametrizations",
    "remove_parametrizations",
    "rnn",
    "spectral_norm",
    "vector_to_parameters",
    "weight_norm",
    "weight_standardization",
]
