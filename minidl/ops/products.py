"""Matrix products."""

import numpy as np

from minidl.backend.device import Array, is_array
from minidl.backend.seam import kernel
from minidl.tensor import Tensor
from minidl.tensor.arguments import checked
from minidl.tensor.dtypes import common_type, product_type
from minidl.tensor.primitive import Kind, primitive


@kernel
def matrix_product(a: Array, b: Array) -> Array:
    """a @ b for arrays of two or more axes. Every product in minidl goes through here."""
    return a @ b


@primitive(kind=Kind.BILINEAR, shape=lambda a, b: (*np.broadcast_shapes(a[:-2], b[:-2]), a[-2], b[-1]))
def _matmul(a: Array, b: Array) -> Array:
    return matrix_product(a, b)


@_matmul.gradient("a")
def _(dy: Tensor, b: Tensor) -> Tensor:
    return _matmul(dy, b.mT)


@_matmul.gradient("b")
def _(dy: Tensor, a: Tensor) -> Tensor:
    return _matmul(a.mT, dy)


@primitive()
def gram(x: Array) -> Array:
    """x' @ x for a matrix x. Its gradient is one product, where `matmul` would need two."""
    return matrix_product(x.T, x)


@gram.gradient("x")
def _(dy: Tensor, x: Tensor) -> Tensor:
    return _matmul(x, dy + dy.mT)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """(..., n, k) @ (..., k, m) -> (..., n, m). Leading axes broadcast; a vector counts as a row or a column."""
    a, b = product_type("matmul", *(common_type(a, b) if is_array(a) or is_array(b) else (a, b)))
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-min(2, b.ndim)]:
        raise ValueError(
            f"cannot multiply shapes {a.shape} @ {b.shape}: the first's columns must equal the second's rows"
        )
    if b.ndim == 1:
        return matmul(a, b.unsqueeze(1)).squeeze(-1)
    if a.ndim == 1:
        return _matmul(a.unsqueeze(0), b).squeeze(-2)
    if a.ndim > 2 and b.ndim == 2:  # one tall product, so that b's gradient is not made once for each sample
        return _matmul(a.flatten(0, -2), b).view(*a.shape[:-1], b.shape[1])
    return _matmul(a, b)


@checked
def dot(a: Tensor, b: Tensor) -> Tensor:
    """sum(a * b) for two vectors."""
    if a.ndim != 1 or b.ndim != 1:
        raise ValueError(f"dot needs two vectors, got shapes {a.shape} and {b.shape}. For matrices, use a @ b.")
    return matmul(a, b)
