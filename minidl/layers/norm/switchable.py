"""Switchable normalization (arXiv:1806.10779)."""

from typing import NamedTuple

from minidl.layers.module import placeable
from minidl.layers.norm.base import check_channels, has_maps, map_axes, per_channel
from minidl.layers.norm.batch import batch_count
from minidl.layers.norm.running import RunningNorm, read_running
from minidl.layers.parameter import Parameter
from minidl.ops.creation import ones
from minidl.ops.normalization import apply_statistics
from minidl.tensor import Tensor
from minidl.tensor.dtypes import widened


class _Moments(NamedTuple):
    mean: Tensor
    var: Tensor

    def pooled(self, dim: int) -> "_Moments":
        """The moments of all the values together, from those of equal parts along `dim`."""
        mean = self.mean.mean(dim, keepdim=True)
        return _Moments(mean, (self.var + (self.mean - mean).square()).mean(dim, keepdim=True))


class SwitchableNorm(RunningNorm):
    """Normalizes (N, C, ...) by a learned blend of the instance, layer and batch statistics, in that order.

    mean = sum(softmax(mean_logits) * means) and var = sum(softmax(var_logits) * variances). In evaluation the batch
    pair comes from running averages. With one value per channel there is no instance pair, and its logits are idle.
    """

    @placeable
    def __init__(self, num_features: int, eps: float = 1e-5, momentum: float | None = 0.1, affine: bool = True) -> None:
        self.num_features = num_features
        super().__init__(num_features, eps, momentum, affine)
        self.mean_logits, self.var_logits = Parameter(ones(3)), Parameter(ones(3))

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.mean_logits.data.fill_(1)
        self.var_logits.data.fill_(1)

    def forward(self, input: Tensor) -> Tensor:
        check_channels("SwitchableNorm", input, self.num_features)
        weight, bias, _ = per_channel(input, self.weight, self.bias, self.running_var)
        # Any shift gives the same result, and one near the mean keeps float32 accurate. Evaluation keeps samples apart.
        shared_by = range(0 if self._uses_input_statistics() else 1, input.ndim)
        shift = widened(input).detach().mean(shared_by, keepdim=True)
        x = widened(input) - shift
        choices = self._moments(x, shift)
        mean = _blend([choice.mean for choice in choices], self.mean_logits)
        var = _blend([choice.var for choice in choices], self.var_logits)
        return apply_statistics(x, mean, var, weight, bias, eps=self.eps).to(input.dtype)

    def _moments(self, x: Tensor, shift: Tensor) -> list[_Moments]:
        if has_maps(x):
            instance = _Moments(x.mean(map_axes(x), keepdim=True), x.var(map_axes(x), keepdim=True, correction=0))
        else:
            instance = _Moments(x, x.new_zeros(()))
        layer = instance.pooled(1)
        if self._uses_input_statistics():
            count, batch = batch_count(x), instance.pooled(0)
            self._track(batch.mean + shift, batch.var, count)
        else:
            running_mean, running_var = read_running(x, self.running_mean, self.running_var)
            batch = _Moments(running_mean - shift, running_var)
        return [instance, layer, batch] if has_maps(x) else [layer, batch]


def _blend(values: list[Tensor], logits: Tensor) -> Tensor:
    shares = widened(logits)[-len(values) :].softmax(0)
    first, *others = (share * value for share, value in zip(shares, values, strict=True))
    return sum(others, first)
