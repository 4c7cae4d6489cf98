"""Local response normalization (Krizhevsky, Sutskever and Hinton, 2012)."""

from minidl.layers.norm.base import Norm, check_channels, check_number, check_precision
from minidl.ops.indexing import among_zeros
from minidl.tensor import Tensor
from minidl.tensor.dtypes import widened


def local_response_norm(input: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> Tensor:
    """x / (k + alpha / size * S)^beta for (N, C, ...), with S the sum of x^2 over `size` neighbouring channels.

    They are c - size // 2 to c + (size - 1) // 2, as far as they exist.
    """
    check_number("size", size, least=1, whole=True)
    return divide_by_neighbours(input, size // 2, (size - 1) // 2, k=k, scale=alpha / size, power=beta)[0]


def divide_by_neighbours(
    input: Tensor, before: int, after: int, *, k: float, scale: float, power: float
) -> tuple[Tensor, Tensor]:
    """x / base^power and base = k + scale * S, with S the sum of x^2 over the channels c - before to c + after."""
    check_channels("local response norm", input, None)
    check_precision(input)
    x = widened(input)
    base = k + scale * _sum_of_neighbours(x * x, before, after)
    is_positive = k > 0 and scale >= 0
    factor = (-power * base.log()).exp() if is_positive else base**-power  # the gradient of exp needs no second power
    return (x * factor).to(input.dtype), base


def _sum_of_neighbours(x: Tensor, before: int, after: int) -> Tensor:
    # Shifted copies are added, since the difference of two running sums would lose a small channel beside a large one.
    samples, channels, *rest = x.shape
    before, after = min(before, channels - 1), min(after, channels - 1)
    place = slice(None), slice(before, before + channels)
    padded = among_zeros(x, (samples, before + channels + after, *rest), place)
    shifted = (padded[:, start : start + channels] for start in range(1, before + after + 1))
    return sum(shifted, padded[:, :channels])


class LocalResponseNorm(Norm):
    """`F.local_response_norm` as a layer. Given `num_features`, it refuses any other number of channels."""

    def __init__(
        self, size: int = 5, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0, *, num_features: int | None = None
    ) -> None:
        check_number("size", size, least=1, whole=True)
        for name, value in (("alpha", alpha), ("beta", beta), ("k", k)):
            check_number(name, value, least=0)
        self.size, self.alpha, self.beta, self.k, self.num_features = size, alpha, beta, k, num_features

    def forward(self, x: Tensor) -> Tensor:
        check_channels("LocalResponseNorm", x, self.num_features)
        return local_response_norm(x, self.size, self.alpha, self.beta, self.k)
