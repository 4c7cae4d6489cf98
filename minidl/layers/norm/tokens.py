"""Norms for input whose features lie on another axis than theirs, as in tokens (N, T, D) or heads (N, H, T, d).

For a built-in norm, each token counts as a sample. So it mixes positions only if it mixes samples, as batch norm does.
"""

from minidl.layers.linear import Identity
from minidl.layers.module import Module
from minidl.layers.norm.base import check_last_axes
from minidl.layers.norm.dynamic_tanh import DynamicTanh
from minidl.layers.norm.ghost import GhostBatchNorm
from minidl.layers.norm.layer import LayerNorm, RMSNorm
from minidl.tensor import Tensor


class Rearranged:
    """Takes the place of a norm's `forward`, so that the norm keeps its class and its `state_dict` keys.

    The features move from `axis` to `own_axis`. With a `rank`, the positions are regrouped to give so many axes; at 2,
    each becomes a sample.
    """

    def __init__(self, norm: Module, features: int, axis: int, own_axis: int, rank: int | None) -> None:
        self.norm, self.features, self.axis, self.own_axis, self.rank = norm, features, axis, own_axis, rank

    def __call__(self, x: Tensor) -> Tensor:
        x = x.movedim(self.axis, -1)
        check_last_axes(type(self.norm).__name__, x, (self.features,))
        own = x
        if self.rank not in (None, x.ndim):
            positions = [-1] if self.rank == 2 else [len(x), -1, 1][: self.rank - 1]
            own = x.reshape(*positions, self.features)
        y = type(self.norm).forward(self.norm, own.movedim(-1, self.own_axis)).movedim(self.own_axis, -1)
        return (y if own is x else y.reshape(x.shape)).movedim(-1, self.axis)

    def __str__(self) -> str:
        if self.rank == 2:
            return f"gets each token or pixel as a sample, with the features from axis {self.axis}"
        moved = (
            f"moved from axis {self.axis} to {self.own_axis}" if self.axis != self.own_axis else f"on axis {self.axis}"
        )
        regrouped = f", and the positions regrouped to give {self.rank} axes" if self.rank else ""
        return f"gets its input whole, with the features {moved}{regrouped}"


def put_features_last(norm: Module, features: int) -> None:
    """Let a built-in norm for samples (features,) take input (..., features)."""
    if type(norm) not in (LayerNorm, RMSNorm, Identity):
        rank = None if isinstance(norm, GhostBatchNorm) else 2  # its runs are of whole samples
        vars(norm)["forward"] = Rearranged(norm, features, -1, 1, rank)


def has_features_last(norm: Module) -> bool:
    """Whether the layer itself says that it takes (..., D)."""
    if isinstance(way := vars(norm).get("forward"), Rearranged):
        return way.axis == -1
    is_over_last_axes = isinstance(norm, LayerNorm | RMSNorm | DynamicTanh) and getattr(norm, "channels_last", True)
    return vars(norm).get("_feature_axis") == -1 or (is_over_last_axes and len(vars(norm)["normalized_shape"]) == 1)


def with_channels_second(norm: Module, x: Tensor) -> Tensor:
    """The norm's input as (N, C, ...), which is how its statistics are laid out."""
    return x.flatten(0, -2) if has_features_last(norm) else x
