"""Filter response normalization with its thresholded linear unit (arXiv:1911.09737)."""

from minidl.layers.module import placeable
from minidl.layers.norm.base import AffineNorm, check_channels, checked_eps, map_axes, per_channel
from minidl.layers.parameter import Parameter
from minidl.ops.creation import zeros
from minidl.ops.normalization import normalize_over
from minidl.tensor import Tensor


def filter_response_norm(
    input: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    tau: Tensor | None = None,
    eps: float = 1e-6,
) -> Tensor:
    """max(weight * x / sqrt(mean(x^2) + eps) + bias, tau), with the mean over each feature map of (N, C, ...).

    weight, bias and tau are (C,), and None leaves one out. A sample with one value per channel counts as a single map.
    """
    weight, bias, tau = per_channel(input, weight, bias, tau)
    y = normalize_over(input, weight, bias, axes=map_axes(input), eps=eps, center=False)[0]
    return y if tau is None else y.maximum(tau.to(y.dtype))


class FilterResponseNorm(AffineNorm):
    """Stands in for both norm and ReLU, with a learned threshold `tau`. `F.filter_response_norm` has the formula."""

    includes_activation = True

    @placeable
    def __init__(self, num_features: int, eps: float = 1e-6) -> None:
        self.num_features, self.eps = num_features, checked_eps(eps)
        super().__init__(num_features)
        self.tau = Parameter(zeros(num_features))

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.tau.data.zero_()

    def forward(self, x: Tensor) -> Tensor:
        check_channels("FilterResponseNorm", x, self.num_features)
        return filter_response_norm(x, self.weight, self.bias, self.tau, self.eps)
