"""Batch renormalization (arXiv:1702.03275)."""

from minidl.layers.module import placeable
from minidl.layers.norm.base import batch_axes, check_number, per_channel
from minidl.layers.norm.batch import _BatchNorm, batch_count
from minidl.ops.normalization import normalize_over
from minidl.tensor import Tensor
from minidl.tensor.dtypes import widened


class BatchRenorm(_BatchNorm):
    """Batch norm of (N, C, ...), corrected toward the running statistics so that training resembles evaluation.

    y = weight * (r * (x - mean) / std + d) + bias, where r = std / running_std is clipped to [1 / r_max, r_max] and
    d = (mean - running_mean) / running_std to [-d_max, d_max]. No gradient passes through r and d.

    For `warmup_steps` batches this is plain batch norm. Then the limits widen, and reach d_max at 5 times that many
    batches and r_max at 8 times. The default is the paper's schedule, and 0 is none.
    """

    stops_gradient = True

    @placeable
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        *,
        r_max: float = 3.0,
        d_max: float = 5.0,
        warmup_steps: int = 5000,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine)
        check_number("r_max", r_max, least=1)
        check_number("d_max", d_max, least=0)
        check_number("warmup_steps", warmup_steps, least=0, whole=True)
        self.r_max, self.d_max, self.warmup_steps = r_max, d_max, warmup_steps

    def _normalize_by_input(self, x: Tensor) -> Tensor:
        if self.running_var is None:  # nothing to correct toward
            return super()._normalize_by_input(x)
        running_mean, running_var = per_channel(x, self.running_mean, self.running_var)
        count = batch_count(x)
        standardized, mean, var = normalize_over(widened(x), None, None, axes=batch_axes(x), eps=self.eps)

        r_max, d_max = self._limits(var)
        running_std = (running_var + self.eps).sqrt()
        r = ((var + self.eps).sqrt() / running_std).clamp(1 / r_max, r_max)
        d = ((mean - running_mean) / running_std).clamp(-d_max, d_max)

        y = self._scale_and_shift(standardized * r + d).to(x.dtype)
        self._track(mean, var, count)
        return y

    def _limits(self, like: Tensor) -> tuple[Tensor | float, Tensor | float]:
        """Today's r_max and d_max. They come from a buffer by tensor ops, so a captured step follows the schedule."""
        if not self.warmup_steps or self.num_batches_tracked is None:
            return self.r_max, self.d_max
        warmups_since = self.num_batches_tracked.to(like.dtype) / self.warmup_steps - 1
        r_share, d_share = (warmups_since / 7).clamp(0, 1), (warmups_since / 4).clamp(0, 1)
        return 1 + _part(r_share, self.r_max - 1), _part(d_share, self.d_max)


def _part(share: Tensor, whole: float) -> Tensor:
    return (share * whole).where(share > 0, 0)  # a limit may be infinite, and 0 * inf is NaN
