"""Lengths of vectors, and the angles between them."""

import numpy as np

from minidl.tensor import Tensor
from minidl.tensor.arguments import Dims, checked


@checked
def normalize(input: Tensor, p: float = 2, dim: Dims = 1, eps: float = 1e-12) -> Tensor:
    """x / max(|x|, eps), with the p-norm taken along `dim`."""
    return input / input.norm(p, dim, keepdim=True).clamp(min=eps)


@checked
def cosine_similarity(x1: Tensor, x2: Tensor, dim: Dims = 1, eps: float = 1e-8) -> Tensor:
    """x1 . x2 / (max(|x1|, eps) max(|x2|, eps)) along `dim`. The two broadcast."""
    shape = np.broadcast_shapes(x1.shape, x2.shape)
    return (normalize(x1.expand(shape), 2, dim, eps) * normalize(x2.expand(shape), 2, dim, eps)).sum(dim)
