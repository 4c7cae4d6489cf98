"""A norm is one op, with one short rule. For a picture, this computes it again in stages, as its paper does."""

import math

from minidl.tensor import Tensor
from minidl.tensor.places import Shape


def in_stages(x: Tensor, label: str, *, axes: Shape, eps: float, center: bool, correction: int) -> Tensor:
    """(x - mean) / sqrt(var + eps). Each stage is named by `label`, with its own name in place of the star."""

    def named(name: str, stage: Tensor) -> Tensor:
        stage.name = name.join(label.rsplit("*", 1))
        return stage

    mean = named("mean", x.mean(axes, keepdim=True)) if center else None
    epsilon = x.new_full((), eps)
    epsilon.name = "eps"
    divisor = math.prod(x.shape[axis] for axis in axes) - correction
    squares = (x if mean is None else x - mean) ** 2
    var = named("var" if center else "mean_square", squares.sum(axes, keepdim=True) / divisor)
    return (x if mean is None else x - mean) * (var + epsilon) ** -0.5
