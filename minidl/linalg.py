"""Linear algebra under PyTorch's names. Each function takes a matrix or a batch of them, and is differentiable."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from minidl.ops import decompositions, reductions
from minidl.ops.creation import eye
from minidl.ops.matrices import matrix_power
from minidl.ops.shapes import cat
from minidl.tensor import Tensor
from minidl.tensor.arguments import Dims, axes_of, axis_of, checked
from minidl.tensor.dtypes import common_type, float32, float64
from minidl.tensor.primitive import apply

__all__ = [
    "cholesky",
    "eigh",
    "eigvalsh",
    "inv",
    "matrix_norm",
    "matrix_power",
    "norm",
    "solve",
    "svd",
    "svdvals",
    "vector_norm",
]


class Eigenpairs(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class SingularTriples(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


def _require_matrices(name: str, a: Tensor, square: bool = True) -> None:
    if a.ndim < 2 or (square and a.shape[-1] != a.shape[-2]):
        raise ValueError(f"{name} takes a {'square ' * square}matrix or a batch of them, but got shape {a.shape}")
    if a.dtype not in (float32, float64):
        raise TypeError(f"{name} takes float32 or float64, not {a.dtype}. Convert the matrix with .float().")


@checked
def solve(A: Tensor, B: Tensor) -> Tensor:
    """The X with A @ X = B, for A (..., n, n). B is (..., n, k), or vectors (..., n)."""
    A, B = common_type(A, B)
    _require_matrices("solve", A)
    if B.ndim == 1 or B.shape == A.shape[:-1]:
        return solve(A, B.unsqueeze(-1)[(None,) * (B.ndim == 1 and A.ndim == 3)]).squeeze(-1)
    if B.ndim < 2 or B.shape[-2] != A.shape[-1]:
        raise ValueError(f"solve takes A (..., n, n) and B (..., n, k) or (..., n), but got {A.shape} and {B.shape}")
    return decompositions.solve(A, B)


@checked
def inv(A: Tensor) -> Tensor:
    """The inverse of A (..., n, n)."""
    _require_matrices("inv", A)
    return decompositions.solve(A, eye(A.shape[-1], dtype=A.dtype, device=A.device))


@checked
def cholesky(A: Tensor, *, upper: bool = False) -> Tensor:
    """The lower triangular L with L @ L' = A, or L' if `upper`. Only that triangle of the symmetric A is read."""
    _require_matrices("cholesky", A)
    return decompositions.cholesky(A.mT).mT if upper else decompositions.cholesky(A)


@checked
def eigh(A: Tensor, UPLO: str = "L") -> Eigenpairs:
    """The ascending values w (..., n) and the columns V (..., n, n) with A = V diag(w) V'.

    A is symmetric, and only its lower triangle is read, or with "U" its upper one. The gradient is symmetric too.
    Eigenvectors have no derivative where two eigenvalues are equal, and their gradient is then inf or NaN.
    """
    _require_matrices("eigh", A)
    if UPLO not in ("L", "U"):
        raise ValueError(f'UPLO must be "L" or "U", not {UPLO!r}')
    a = A if UPLO == "L" else A.mT
    vectors, values = apply(decompositions.eigenvectors, [a], {})
    return Eigenpairs(decompositions.eigenvalues(a, vectors, values), vectors)


def eigvalsh(A: Tensor, UPLO: str = "L") -> Tensor:
    """The eigenvalues of `eigh`."""
    return eigh(A, UPLO).eigenvalues


@checked
def svd(A: Tensor, full_matrices: bool = True) -> SingularTriples:
    """U (..., m, k), the descending S (..., k) and Vh (..., k, n) with A = U diag(S) Vh, where k = min(m, n).

    With `full_matrices`, U and Vh are filled up to squares, by vectors that have no gradient. U and Vh have no
    derivative where two singular values are equal.
    """
    _require_matrices("svd", A, square=False)
    rows, columns = A.shape[-2:]
    both, values = apply(decompositions.singular_vectors, [A], {})
    u, v = both.split([rows, columns], -2)
    if full_matrices:
        u, v = (x if x.shape[-2] == x.shape[-1] else cat([x, decompositions.complement(x)], -1) for x in (u, v))
    return SingularTriples(u, decompositions.singular_values(A, both, values), v.mT)


def svdvals(A: Tensor) -> Tensor:
    """The singular values of `svd`."""
    return svd(A, full_matrices=False).S


@checked
def vector_norm(x: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """sum(|x|^ord)^(1/ord) along `dim`. The orders inf, -inf and 0 give max |x|, min |x| and the count of nonzeros."""
    return reductions.norm(x, ord, dim, keepdim)


@checked
def matrix_norm(A: Tensor, ord: float | str = "fro", dim: Sequence[int] = (-2, -1), keepdim: bool = False) -> Tensor:
    """A norm of the matrices in the two axes `dim`.

    "fro" is the root of the sum of squares, and "nuc" the sum of the singular values. 2, 1 and inf are the largest
    singular value, column sum of |A| and row sum of |A|. Their negatives are the smallest.
    """
    if len(dim) != 2 or A.ndim < 2 or ord not in ("fro", "nuc", 1, -1, 2, -2, math.inf, -math.inf):
        raise ValueError(
            f'matrix_norm needs two axes and "fro", "nuc", ±1, ±2 or ±inf; got {dim} of {A.shape}, {ord!r}'
        )
    pair = [axis_of(axis, A.ndim) for axis in dim]
    a = A.permute([*(axis for axis in range(A.ndim) if axis not in pair), *pair])
    if isinstance(ord, str):
        y = svdvals(a).sum(-1) if ord == "nuc" else reductions.norm(a, 2, (-2, -1))
    else:
        sizes = svdvals(a) if abs(ord) == 2 else a.abs().sum(-2 if abs(ord) == 1 else -1)
        y = sizes.amax(-1) if ord > 0 else sizes.amin(-1)
    return y.view([1 if axis in pair else n for axis, n in enumerate(A.shape)]) if keepdim else y


@checked
def norm(A: Tensor, ord: Any = None, dim: Any = None, keepdim: bool = False) -> Tensor:
    """`matrix_norm` if `dim` is two axes, and otherwise `vector_norm`. Without `ord`, it is sqrt(sum(A^2))."""
    if ord is None:
        return vector_norm(A, 2, dim, keepdim)
    if len(axes := axes_of(dim, A.ndim)) > 2 or (isinstance(ord, str) and len(axes) < 2):
        raise ValueError(
            f"a norm of order {ord!r} does not fit {len(axes)} axes of shape {A.shape}. Choose them with dim."
        )
    return matrix_norm(A, ord, dim or axes, keepdim) if len(axes) == 2 else vector_norm(A, ord, dim, keepdim)
