"""EvoNorm (arXiv:2004.02967): two layers, found by search, that stand in for both norm and activation."""

from minidl.layers.module import placeable
from minidl.layers.norm.base import (
    AffineNorm,
    batch_axes,
    check_channels,
    check_groups,
    checked_eps,
    map_axes,
    per_channel,
    split_groups,
)
from minidl.layers.norm.batch import batch_count
from minidl.layers.norm.running import RunningNorm, read_running
from minidl.layers.parameter import Parameter
from minidl.ops.creation import ones
from minidl.tensor import Tensor
from minidl.tensor.dtypes import widened
from minidl.tensor.places import Shape


def evonorm_s0(
    input: Tensor,
    num_groups: int,
    v: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """weight * x * sigmoid(v * x) / sqrt(var + eps) + bias for (N, C, ...), with var as in group norm.

    v, weight and bias are (C,).
    """
    v, weight, bias = per_channel(input, v, weight, bias)
    x = widened(input)
    grouped = split_groups(x, num_groups)
    std = (_variance(grouped, tuple(range(2, grouped.ndim))) + eps).sqrt()
    y = (split_groups(x * (v * x).sigmoid(), num_groups) / std).view(x.shape)
    y = y if weight is None else y * weight
    return (y if bias is None else y + bias).to(input.dtype)


class EvoNormS0(AffineNorm):
    """The EvoNorm that looks at one sample at a time. `F.evonorm_s0` has the formula."""

    includes_activation = True

    @placeable
    def __init__(self, num_groups: int, num_channels: int, eps: float = 1e-5) -> None:
        check_groups(num_groups, num_channels)
        self.num_groups, self.num_channels, self.eps = num_groups, num_channels, checked_eps(eps)
        super().__init__(num_channels)
        self.v = Parameter(ones(num_channels))

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.v.data.fill_(1)

    def forward(self, x: Tensor) -> Tensor:
        check_channels("EvoNormS0", x, self.num_channels)
        return evonorm_s0(x, self.num_groups, self.v, self.weight, self.bias, self.eps)


class EvoNormB0(RunningNorm):
    """weight * x / max(batch_std, v * x + instance_std) + bias for (N, C, ...), where std = sqrt(var + eps).

    In evaluation a running variance stands in for the batch's. A sample with one value per channel is one instance.
    """

    includes_activation = True

    @placeable
    def __init__(self, num_features: int, eps: float = 1e-5, momentum: float | None = 0.1) -> None:
        self.num_features = num_features
        super().__init__(num_features, eps, momentum, affine=True)
        self.running_mean = None  # no mean is removed
        self.v = Parameter(ones(num_features))

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.v.data.fill_(1)

    def forward(self, input: Tensor) -> Tensor:
        check_channels("EvoNormB0", input, self.num_features)
        x, (v,) = widened(input), per_channel(input, self.v)
        if self._uses_input_statistics():
            count = batch_count(x)
            batch_var = _variance(x, batch_axes(x))
            self._track(x.new_zeros(self.num_features), batch_var, count)
        else:
            (batch_var,) = read_running(x, self.running_var)
        instance_var = _variance(x, map_axes(x))
        divisor = (batch_var + self.eps).sqrt().maximum(v * x + (instance_var + self.eps).sqrt())
        return self._scale_and_shift(x / divisor).to(input.dtype)


def _variance(x: Tensor, axes: Shape) -> Tensor:
    # The numerator keeps its mean, which magnifies any error here. Centring twice removes what rounding left.
    return (x - x.detach().mean(axes, keepdim=True)).var(axes, keepdim=True, correction=0)
