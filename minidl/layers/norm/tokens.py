"""Norms for input whose features come last: tokens (N, T, D), or attention heads (N, H, T, d).

Each token counts as a sample of shape (D,). So a norm mixes positions only if it mixes samples, as batch norm does.
"""

from minidl.layers.linear import Identity
from minidl.layers.module import Module
from minidl.layers.norm.base import check_last_axes
from minidl.layers.norm.dynamic_tanh import DynamicTanh
from minidl.layers.norm.ghost import GhostBatchNorm
from minidl.layers.norm.layer import LayerNorm, RMSNorm
from minidl.tensor import Tensor


class PerToken:
    """Takes the place of a norm's `forward`, so that the norm keeps its class and its `state_dict` keys."""

    def __init__(self, norm: Module, features: int) -> None:
        self.norm, self.features = norm, features

    def __call__(self, x: Tensor) -> Tensor:
        norm = self.norm
        check_last_axes(type(norm).__name__, x, (self.features,))
        if x.ndim == 2:
            return type(norm).forward(norm, x)
        if isinstance(norm, GhostBatchNorm):  # its runs are of whole samples
            return type(norm).forward(norm, x.transpose(1, -1)).transpose(1, -1)
        return type(norm).forward(norm, x.reshape(-1, self.features)).view(x.shape)


class PerPixel(PerToken):
    """Likewise for a norm that expects its features last, but gets (N, C, ...). Each pixel counts as a token."""

    def __call__(self, x: Tensor) -> Tensor:
        y = super().__call__(x.permute(0, *range(2, x.ndim), 1))
        return y.permute(0, -1, *range(1, x.ndim - 1))


def put_features_last(norm: Module, features: int) -> None:
    """Let a norm that was built for samples (features,) take input (..., features)."""
    if type(norm) not in (LayerNorm, RMSNorm, Identity):
        vars(norm)["forward"] = PerToken(norm, features)
    vars(norm)["_feature_axis"] = -1


def has_features_last(norm: Module) -> bool:
    """Whether the layer itself says that it takes (..., D)."""
    if isinstance(vars(norm).get("forward"), PerPixel):
        return False
    is_over_last_axes = isinstance(norm, LayerNorm | RMSNorm | DynamicTanh) and getattr(norm, "channels_last", True)
    return vars(norm).get("_feature_axis") == -1 or (is_over_last_axes and len(vars(norm)["normalized_shape"]) == 1)


def with_channels_second(norm: Module, x: Tensor) -> Tensor:
    """The norm's input as (N, C, ...), which is how its statistics are laid out."""
    return x.flatten(0, -2) if has_features_last(norm) else x
