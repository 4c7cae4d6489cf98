"""Where PyTorch keeps the weight norms whose arguments and state_dict keys minidl shares."""

from minidl.layers.norm.weights import spectral_norm, weight_norm

__all__ = ["spectral_norm", "weight_norm"]
