"""The ops under `minidl.linalg`, on batches of matrices. In the formulas, ' is the transpose.

Eigenvalues and eigenvectors are separate ops, although one call computes both. That way the rule for the vectors, which
divides by the gaps between the values, runs only if the vectors are used.
"""

from contextlib import nullcontext
from importlib import import_module
from typing import Any

import numpy as np

from minidl.backend.checks import refuse_where
from minidl.backend.device import Array, array_module
from minidl.ops.creation import eye
from minidl.ops.elementwise import where
from minidl.tensor import Tensor
from minidl.tensor.dtypes import boolean
from minidl.tensor.primitive import primitive


def _lapack(name: str, a: Array, *others: Array, fault: str = "", **options: Any) -> list[Array]:
    """Call `linalg.name`. A matrix with NaN or inf gives NaN, and otherwise a failure is a `fault` of the input."""
    xp = array_module(a)
    is_finite = xp.isfinite(a).all((-2, -1), keepdims=True)
    a = xp.where(is_finite, a, xp.eye(*a.shape[-2:], dtype=a.dtype))
    try:
        with nullcontext() if xp is np else import_module("cupyx").errstate(linalg="raise"):  # or CuPy would not say
            found = getattr(xp.linalg, name)(a, *others, **options)
    except np.linalg.LinAlgError as error:
        raise ValueError(fault or str(error)) from error
    results = list(found) if isinstance(found, tuple) else [found]
    return [xp.where(is_finite if y.ndim >= a.ndim else is_finite[..., 0], y, np.nan) for y in results]


def _symmetric(a: Tensor) -> Tensor:
    return (a + a.mT) / 2


def _over_gaps(x: Tensor, values: Tensor) -> Tensor:
    """x[i, j] / (values[j] - values[i]). It is 0 on the diagonal, and for equal values whose vectors are unused."""
    gaps = values.unsqueeze(-2) - values.unsqueeze(-1)
    is_idle = eye(values.shape[-1], dtype=boolean, device=x.device) | ((gaps == 0) & (x == 0))
    return where(is_idle, 0, x / where(is_idle, 1, gaps))


@primitive()
def solve(a: Array, b: Array) -> Array:
    xp, batch = array_module(a), np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (xp.broadcast_to(x, batch + x.shape[-2:]) for x in (a, b))
    return _lapack("solve", a, b, fault="the matrix is singular. Add a small multiple of the identity to it.")[0]


@solve.gradient("a")
def _(dy: Tensor, a: Tensor, y: Tensor) -> Tensor:
    return -solve(a.mT, dy) @ y.mT


@solve.gradient("b")
def _(dy: Tensor, a: Tensor) -> Tensor:
    return solve(a.mT, dy)


@primitive()
def cholesky(a: Array) -> Array:
    xp = array_module(a)
    whole = xp.tril(a) + xp.tril(a, -1).swapaxes(-1, -2)
    return _lapack(
        "cholesky", whole, fault="the matrix is not positive definite. Add a small multiple of the identity."
    )[0]


@cholesky.gradient("a")
def _(dy: Tensor, y: Tensor) -> Tensor:
    """inv(L') P inv(L), where P is the lower triangle of L' dL with its diagonal halved (arXiv:1602.07527)."""
    product = y.mT @ dy
    halved = (product.tril() + product.tril(-1)) / 2
    return _symmetric(solve(y.mT, solve(y.mT, halved).mT))


@primitive(outputs=("y", "values"))
def eigenvectors(a: Array) -> tuple[Array, Array]:
    values, vectors = _lapack("eigh", a)
    return vectors, values


@eigenvectors.gradient("a")
def _(dy: Tensor, a: Tensor, y: Tensor, values: Tensor) -> Tensor:
    return _symmetric(y @ _over_gaps(y.mT @ dy, eigenvalues(a, y, values)) @ y.mT)


@primitive()
def eigenvalues(a: Array, vectors: Array, values: Array) -> Array:
    return values.copy()


@eigenvalues.gradient("a")
def _(dy: Tensor, vectors: Tensor) -> Tensor:
    return vectors * dy.unsqueeze(-2) @ vectors.mT


@primitive(outputs=("y", "values"))
def singular_vectors(a: Array) -> tuple[Array, Array]:
    """U above V, as (..., m + n, k)."""
    u, values, vh = _lapack("svd", a, full_matrices=False)
    return array_module(a).concatenate([u, vh.swapaxes(-1, -2)], -2), values


@singular_vectors.gradient("a")
def _(dy: Tensor, a: Tensor, y: Tensor, values: Tensor) -> Tensor:
    (u, v), (du, dv) = (x.split(a.shape[-2:], -2) for x in (y, dy))
    s = singular_values(a, y, values)
    turn_u, turn_v = (_over_gaps(x - x.mT, s * s) for x in (u.mT @ du, v.mT @ dv))
    da = u @ (turn_u * s.unsqueeze(-2) + s.unsqueeze(-1) * turn_v) @ v.mT
    if a.shape[-2] > a.shape[-1]:  # the vectors of the longer side can also leave the space that they span
        return da + (du - u @ (u.mT @ du)) / s.unsqueeze(-2) @ v.mT
    return da if a.shape[-2] == a.shape[-1] else da + u / s.unsqueeze(-2) @ (dv - v @ (v.mT @ dv)).mT


@primitive()
def singular_values(a: Array, vectors: Array, values: Array) -> Array:
    return values.copy()


@singular_values.gradient("a")
def _(dy: Tensor, vectors: Tensor, shapes: list[Any]) -> Tensor:
    u, v = vectors.split(shapes[0][-2:], -2)
    return u * dy.unsqueeze(-2) @ v.mT


@eigenvalues.gradient("vectors")
@singular_values.gradient("vectors")
def _(dy: Tensor) -> None:
    """To first order, a value does not change as its vector turns. Only the rules for `a` need the vectors."""


@primitive()
def complement(vectors: Array) -> Array:
    """Orthonormal columns that fill these up to a square."""
    return _lapack("svd", vectors, full_matrices=True)[0][..., vectors.shape[-1] :]


@complement.gradient("vectors")
def _(dy: Tensor) -> None:
    message = "the vectors that fill up U or Vh are not unique, and have no gradient. Pass full_matrices=False."
    refuse_where(dy._values != 0, dy._values, RuntimeError, message)


@primitive()
def square_root(a: Array) -> Array:
    """The symmetric S with S @ S = A, for a positive definite A. Unlike eigenvectors, it is smooth everywhere."""
    values, vectors = _lapack("eigh", (a + a.swapaxes(-1, -2)) / 2)
    roots = array_module(a).sqrt(abs(values))  # rounding can make a tiny value negative
    return vectors * roots[..., None, :] @ vectors.swapaxes(-1, -2)


@square_root.gradient("a")
def _(dy: Tensor, y: Tensor) -> Tensor:
    return _symmetric(_sylvester(y, dy))


@primitive()
def _sylvester(s: Array, c: Array) -> Array:
    """The X with S X + X S = C. It divides by sums of eigenvalues, and never by their gaps."""
    values, vectors = _lapack("eigh", s)
    turned = vectors.swapaxes(-1, -2) @ c @ vectors / (values[..., None] + values[..., None, :])
    return vectors @ turned @ vectors.swapaxes(-1, -2)


@_sylvester.gradient("c")
def _(dy: Tensor, s: Tensor) -> Tensor:
    return _sylvester(s, dy)


@_sylvester.gradient("s")
def _(dy: Tensor, s: Tensor, y: Tensor) -> Tensor:
    dc = _sylvester(s, dy)
    return -(dc @ y.mT + y.mT @ dc)
