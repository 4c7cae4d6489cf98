"""Decorrelated batch normalization (arXiv:1804.08450)."""

from minidl.layers.module import placeable
from minidl.layers.norm.base import AffineNorm, check_channels, check_groups, check_number, checked_eps, per_channel
from minidl.layers.norm.batch import batch_count
from minidl.linalg import inv
from minidl.ops.creation import eye, zeros
from minidl.ops.decompositions import square_root
from minidl.ops.elementwise import where
from minidl.ops.products import gram
from minidl.tensor import Tensor
from minidl.tensor.dtypes import widened
from minidl.tensor.modes import autocast, no_grad


class DecorrelatedBatchNorm(AffineNorm):
    """weight * (cov + eps I)^(-1/2) (x - mean) + bias for (N, C, ...), in each of `num_groups` runs of channels.

    The channels of a group come out uncorrelated. In evaluation, running averages stand in for the mean and covariance.
    """

    _needs_the_host = True  # an eigendecomposition cannot be part of a CUDA graph
    running_mean: Tensor
    running_covariance: Tensor

    @placeable
    def __init__(
        self, num_groups: int, num_features: int, eps: float = 1e-5, momentum: float = 0.1, affine: bool = True
    ) -> None:
        check_groups(num_groups, num_features)
        check_number("momentum", momentum, least=0, most=1)
        super().__init__(num_features, affine)
        self.num_groups, self.num_features = num_groups, num_features
        self.eps, self.momentum = checked_eps(eps), momentum
        self.register_buffer("running_mean", zeros(num_features))
        self.register_buffer("running_covariance", eye(num_features // num_groups).repeat(num_groups, 1, 1))

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.running_mean.zero_()
        self.running_covariance.copy_(eye(self.num_features // self.num_groups, device=self.running_mean.device))

    @autocast(False)
    def forward(self, x: Tensor) -> Tensor:
        check_channels("DecorrelatedBatchNorm", x, self.num_features)
        per_channel(x, self.running_mean)
        pixels = widened(x).permute(0, *range(2, x.ndim), 1)
        rows = pixels.reshape(-1, self.num_features)
        mean = rows.mean(0) if self.training else self.running_mean
        rows = rows - mean
        rows = rows - rows.mean(0) if self.training else rows  # what rounding left of a large mean
        covariance = self._covariance(rows, mean, batch_count(x)) if self.training else self.running_covariance
        identity = eye(covariance.shape[-1], device=x.device)
        whitening = inv(square_root(covariance.double() + self.eps * identity.double())).to(rows.dtype)
        y = rows @ _block_diagonal(whitening)
        return self._scale_and_shift(y.view(pixels.shape).permute(0, -1, *range(1, x.ndim - 1))).to(x.dtype)

    def _covariance(self, rows: Tensor, mean: Tensor, count: int) -> Tensor:
        """(groups, size, size). The running averages take it in, unless it holds NaN or inf."""
        groups = eye(self.num_groups, dtype=rows.dtype, device=rows.device)[:, None, :, None]
        whole = gram(rows).view(self.num_groups, -1, self.num_groups, self.num_features // self.num_groups)
        covariance = (whole * groups).sum(2) / count
        with no_grad():
            for running, batch in (
                (self.running_mean, mean),
                (self.running_covariance, covariance * count / (count - 1)),
            ):
                running += self.momentum * where(covariance.isfinite().all(), batch - running, 0)
        return covariance


def _block_diagonal(blocks: Tensor) -> Tensor:
    """(groups, size, size) -> (C, C). One product with this is faster than a narrow one for each group."""
    groups, size, _ = blocks.shape
    places = eye(groups, dtype=blocks.dtype, device=blocks.device)[:, None, :, None]
    return (blocks[:, :, None] * places).view(groups * size, groups * size)
