"""Matrix ops and `einsum`. As in `composites`, they need no gradient rules of their own."""

import math
import re
from collections.abc import Sequence

from minidl.ops.creation import arange, eye
from minidl.ops.decompositions import solve
from minidl.ops.elementwise import where
from minidl.ops.shapes import cat
from minidl.tensor import Tensor
from minidl.tensor.arguments import checked
from minidl.tensor.core import require_tensor

_TERM = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")


@checked
def t(x: Tensor) -> Tensor:
    """The transpose of a matrix. A vector stays as it is."""
    if x.ndim > 2:
        raise ValueError(f"t() takes a matrix, not shape {x.shape}. Use transpose(dim0, dim1).")
    return x.T


@checked
def mm(x: Tensor, mat2: Tensor) -> Tensor:
    """(n, k) @ (k, m) -> (n, m)"""
    if (x.ndim, mat2.ndim) != (2, 2):
        raise ValueError(f"mm takes two matrices, got shapes {x.shape} and {mat2.shape}. a @ b takes any shapes.")
    return x @ mat2


@checked
def bmm(x: Tensor, mat2: Tensor) -> Tensor:
    """(B, n, k) @ (B, k, m) -> (B, n, m)"""
    if (x.ndim, mat2.ndim) != (3, 3) or len(x) != len(mat2):
        raise ValueError(f"bmm takes (B, n, k) and (B, k, m), got {x.shape} and {mat2.shape}. a @ b broadcasts.")
    return x @ mat2


@checked
def addmm(x: Tensor, mat1: Tensor, mat2: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    """beta * x + alpha * mm(mat1, mat2)"""
    return _scaled_sum(beta, x, alpha, mm(mat1, mat2))


@checked
def baddbmm(x: Tensor, batch1: Tensor, batch2: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    """beta * x + alpha * bmm(batch1, batch2)"""
    return _scaled_sum(beta, x, alpha, bmm(batch1, batch2))


def _scaled_sum(beta: float, x: Tensor, alpha: float, product: Tensor) -> Tensor:
    return (beta * x if beta else _zeroed(x)).add(product, alpha=alpha)


def _zeroed(x: Tensor) -> Tensor:
    """0 * x, even if x holds NaN."""
    return x.masked_fill(x.new_ones((), dtype=bool), 0)


@checked
def matrix_power(x: Tensor, n: int) -> Tensor:
    """x @ x @ ... with n factors, for x (..., m, m). A negative n gives that power of the inverse."""
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise ValueError(f"matrix_power takes a square matrix or a batch of them, but got shape {x.shape}")
    if n < 1:
        identity = eye(x.shape[-1], dtype=x.dtype, device=x.device)
        return matrix_power(solve(x, identity), -n) if n else _zeroed(x) + identity
    if n == 1:
        return x.clone()
    even = x @ x if n < 4 else matrix_power(x @ x, n // 2)
    return even @ x if n % 2 else even


@checked
def outer(x: Tensor, vec2: Tensor) -> Tensor:
    """y[i, j] = x[i] * vec2[j]"""
    if (x.ndim, vec2.ndim) != (1, 1):
        raise ValueError(f"outer takes two vectors, got shapes {x.shape} and {vec2.shape}")
    return x[:, None] * vec2


@checked
def triu(x: Tensor, diagonal: int = 0) -> Tensor:
    """x with zeros below the given diagonal of its last two axes."""
    return x.mT.tril(-diagonal).mT.contiguous()


@checked
def diag(x: Tensor, diagonal: int = 0) -> Tensor:
    """The values x[i, i + diagonal] of a matrix, or the square matrix that has a vector there."""
    if x.ndim not in (1, 2):
        raise ValueError(f"diag takes a vector or a matrix, got shape {x.shape}")
    return x.diagonal(diagonal).clone() if x.ndim == 2 else diag_embed(x, diagonal)


@checked
def diagonal(x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """The values x[i, i + offset] in the axes `dim1` and `dim2`, along a new last axis. They cannot be written to."""
    x, top, left = x.movedim((dim1, dim2), (-2, -1)), max(-offset, 0), max(offset, 0)
    positions = arange(min(x[..., top:, left:].shape[-2:]), device=x.device)
    y = x[..., positions + top, positions + left]
    y._storage.read_only = "diagonal() gives a copy, so a write to it would be lost. Add a multiple of eye() instead."
    return y


@checked
def diag_embed(x: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    """Square matrices in the axes `dim1` and `dim2`, with the last axis of x at [i, i + offset] and zeros elsewhere."""
    before, after = (x.new_zeros(*x.shape[:-1], max(n, 0)) for n in (offset, -offset))
    columns = cat([before, x, after], -1)
    positions = arange(columns.shape[-1], device=x.device)
    y = where(positions[:, None] + offset == positions, columns.unsqueeze(-2), 0).to(x.dtype)
    return y.movedim((-2, -1), (dim1, dim2)).contiguous()


@checked
def trace(x: Tensor) -> Tensor:
    """The sum of a matrix's diagonal."""
    if x.ndim != 2:
        raise ValueError(f"trace takes a matrix, got shape {x.shape}")
    return diag(x).sum()


def einsum(equation: str, *operands: Tensor) -> Tensor:
    """Multiply the operands, and sum over each letter that the output lacks: "ij,jk->ik" is a matrix product.

    "..." stands for any other axes, which broadcast. Without "->", the output is those, and then in alphabetical order
    the letters that occur once. A letter that repeats within a term takes its diagonal.
    """
    for x in operands:
        require_tensor(x, "einsum")
    terms, output = _spelled_out(equation, operands)
    operands = tuple(map(_diagonals, operands, terms))
    terms = ["".join(dict.fromkeys(term)) for term in terms]
    lengths = {
        c: n for term, x in zip(terms, operands, strict=True) for c, n in zip(term, x.shape, strict=True) if n != 1
    }
    operands = tuple(
        x.expand([lengths.get(c, 1) if n == 1 else n for c, n in zip(term, x.shape, strict=True)])
        if 1 in x.shape
        else x
        for term, x in zip(terms, operands, strict=True)
    )
    x, letters = operands[0], terms[0]
    for i in range(1, len(terms)):
        x, letters = _contract(x, letters, operands[i], terms[i], needed="".join([*terms[i + 1 :], output]))
    x = x.permute([letters.index(c) for c in [*output, *(c for c in letters if c not in output)]])
    return x.sum(tuple(range(len(output), x.ndim))) if x.ndim > len(output) else x


def _spelled_out(equation: str, operands: Sequence[Tensor]) -> tuple[list[str], str]:
    """The terms and the output with a character for each axis. Those of "..." are Greek letters."""
    given, arrow, output = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    counts = [x.ndim - len(term) + 3 if "..." in term else 0 for term, x in zip(terms, operands, strict=False)]
    others = "".join(chr(0x3B1 + i) for i in range(max(counts, default=0)))
    output = output if arrow else "..." + "".join(sorted(c for c in given if c.isalpha() and given.count(c) == 1))
    is_well_formed = len(terms) == len(operands) and all(map(_TERM.fullmatch, [*terms, output]))
    terms = [term.replace("...", others[len(others) - count :]) for term, count in zip(terms, counts, strict=False)]
    output = output.replace("...", others)
    if (
        not is_well_formed
        or [len(term) for term in terms] != [x.ndim for x in operands]
        or len(set(output)) < len(output)
        or not set(output) <= set("".join(terms))
    ):
        raise ValueError(
            f'einsum needs "inputs->output" with a letter for each axis, and none twice in the output. '
            f"{equation!r} does not fit shapes {[x.shape for x in operands]}."
        )
    return terms, output


def _diagonals(x: Tensor, term: str) -> Tensor:
    """x with one axis for each different letter of `term`."""
    lengths = dict(zip(term, x.shape, strict=True))
    if len(lengths) == x.ndim:
        return x
    if x.shape != tuple(lengths[c] for c in term):
        raise ValueError(f"einsum: a letter has two lengths in {term} {x.shape}")
    grid = {c: arange(n, device=x.device).view(n, *[1] * i) for i, (c, n) in enumerate(reversed(lengths.items()))}
    return x[tuple(grid[c] for c in term)]


def _contract(a: Tensor, left: str, b: Tensor, right: str, needed: str) -> tuple[Tensor, str]:
    """(batch, rows, inner) @ (batch, inner, columns), with the result's letters."""
    lengths = dict(zip(left, a.shape, strict=True))
    if any(lengths.setdefault(c, n) != n for c, n in zip(right, b.shape, strict=True)):
        raise ValueError(f"einsum: a letter has two lengths in {left} {a.shape} and {right} {b.shape}")
    batch, inner = ([c for c in left if c in right and (c in needed) == kept] for kept in (True, False))
    rows, columns = [c for c in left if c not in right], [c for c in right if c not in left]

    def grouped(x: Tensor, letters: str, *groups: list[str]) -> Tensor:
        x = x.permute([letters.index(c) for group in groups for c in group])
        return x.reshape([math.prod(lengths[c] for c in group) for group in groups])

    product = grouped(a, left, batch, rows, inner) @ grouped(b, right, batch, inner, columns)
    return product.view([lengths[c] for c in batch + rows + columns]), "".join(batch + rows + columns)
