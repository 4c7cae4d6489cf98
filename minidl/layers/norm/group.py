"""Group normalization (arXiv:1803.08494)."""

from minidl.layers.module import placeable
from minidl.layers.norm.base import AffineNorm, check_channels, check_groups, checked_eps, per_channel, split_groups
from minidl.ops.normalization import normalize_over
from minidl.tensor import Tensor


def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """Standardize each run of C / num_groups channels in each sample of (N, C, ...); weight and bias are (C,)."""
    return _group_norm(input, num_groups, weight, bias, eps)


def _group_norm(
    x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float, center: bool = True
) -> Tensor:
    weight, bias = per_channel(x, weight, bias)
    grouped = split_groups(x, groups)
    weight, bias = (v if v is None else v.view(groups, -1, *v.shape[1:]) for v in (weight, bias))
    y = normalize_over(grouped, weight, bias, axes=tuple(range(2, grouped.ndim)), eps=eps, center=center)[0]
    return y.view(x.shape)


class GroupNorm(AffineNorm):
    """Normalizes each group of consecutive channels in each sample of (N, C, ...). One group is the whole sample."""

    _centers = True

    @placeable
    def __init__(self, num_groups: int, num_channels: int, eps: float = 1e-5, affine: bool = True) -> None:
        check_groups(num_groups, num_channels)
        self.num_groups, self.num_channels, self.eps, self.affine = num_groups, num_channels, checked_eps(eps), affine
        super().__init__(num_channels, affine)

    def forward(self, x: Tensor) -> Tensor:
        check_channels(type(self).__name__, x, self.num_channels)
        return _group_norm(x, self.num_groups, self.weight, self.bias, self.eps, self._centers)


class GroupRMSNorm(GroupNorm):
    """Group norm that removes no mean: each group is divided by its root mean square."""

    _centers = False
