"""Counting values into bins. NumPy does it on the host, and nothing here has a gradient."""

from typing import Any, NamedTuple

import numpy as np

from minidl.ops.creation import tensor
from minidl.tensor import Tensor
from minidl.tensor.arguments import checked


class Histogram(NamedTuple):
    hist: Tensor
    bin_edges: Tensor


def _on_host(x: Any) -> Any:
    return x.detach().cpu().numpy() if isinstance(x, Tensor) else x


@checked
def histogram(
    x: Tensor, bins: int | Tensor = 100, *, range: Any = None, weight: Tensor | None = None, density: bool = False
) -> Histogram:
    """How many values, or how much weight, lie in each bin (bins,), and the edges (bins + 1,).

    `bins` is a count or the edges. The last bin includes its right edge. A `density` integrates to 1.
    """
    found = np.histogram(_on_host(x), _on_host(bins), range, density, _on_host(weight))
    return Histogram(*(tensor(each, x.dtype if x.is_floating_point() else np.float32, x.device) for each in found))


@checked
def bincount(x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """How often each of 0, 1, ... max(x) occurs in the vector x, or the sum of its `weights`."""
    dtype = weights.dtype if weights is not None and weights.is_floating_point() else None
    return tensor(np.bincount(_on_host(x), _on_host(weights), minlength), dtype, x.device)
