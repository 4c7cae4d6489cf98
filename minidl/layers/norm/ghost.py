"""Ghost batch normalization (arXiv:1705.08741)."""

from minidl.layers.module import placeable
from minidl.layers.norm.base import check_number, per_channel
from minidl.layers.norm.batch import _BatchNorm, batch_count
from minidl.ops.normalization import normalize_over
from minidl.ops.shapes import cat
from minidl.tensor import Tensor


class GhostBatchNorm(_BatchNorm):
    """Batch norm of each run of `ghost_size` consecutive samples of (N, C, ...) alone, with one weight and bias.

    Leftover samples make a shorter run, but a single one joins the run before it. The running statistics move once a
    batch, toward the average over its runs.
    """

    @placeable
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        *,
        ghost_size: int = 32,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine)
        check_number("ghost_size", ghost_size, least=1, whole=True)
        self.ghost_size = ghost_size

    def _normalize_by_input(self, x: Tensor) -> Tensor:
        if len(x) <= self.ghost_size:
            return super()._normalize_by_input(x)
        leftover = len(x) % self.ghost_size
        if leftover == 1:
            leftover += self.ghost_size
        if leftover in (0, len(x)):
            y, mean, var = self._normalize_runs(x, leftover or self.ghost_size)
        else:
            whole_runs = self._normalize_runs(x[:-leftover], self.ghost_size)
            last_run = self._normalize_runs(x[-leftover:], leftover)
            y, mean, var = (cat(pair) for pair in zip(whole_runs, last_run, strict=True))
        self._track(mean.mean(0), var.mean(0), count=None)
        return y

    def _normalize_runs(self, x: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor]:
        """The output, and for each sample its run's mean and unbiased variance as (N, C)."""
        count = batch_count(x.detach()[:size])
        runs = x.view(-1, size, *x.shape[1:])
        axes = (1, *range(3, runs.ndim))
        y, mean, var = normalize_over(runs, *per_channel(x, self.weight, self.bias), axes=axes, eps=self.eps)
        mean, var = (s.flatten(2).expand(runs.shape[:3]).flatten(0, 1) for s in (mean, var * (count / (count - 1))))
        return y.view(x.shape), mean, var
