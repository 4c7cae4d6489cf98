"""Matrix products and the dense layer."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from minidl.fast.cpu.gemm import contract
from minidl.fast.cpu.layout import copied, row_major, with_dense_rows
from minidl.fast.cpu.planned import Planned, are_float32, empty
from minidl.fast.cpu.program import offer
from minidl.fast.cpu.single import sum_along

_TINY = 2**18  # multiplications; BLAS starts no thread for so few, and returns before our loop would start
_ALL = slice(None)


def _is_worth_a_call(a: Any, multiplications: int) -> bool:
    return multiplications > _TINY or type(a) is not np.ndarray


def _accepts(a: Any, b: Any) -> bool:
    return _is_worth_a_call(a, max(a.size * b.shape[-1], b.size * a.shape[-2])) and are_float32(a, b)


@offer("matmul", _accepts)
@offer("matrix_product", _accepts)
def matmul(a: Planned, b: Planned, bias: Planned | None = None) -> Planned:
    """(..., M, K) @ (..., K, N) + (N,)"""
    leading = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    if a.shape[:-2] == leading != () and not any(b.place.steps[:-2]):  # one matrix for all, which is packed once
        return matmul(a.reshape(-1, a.shape[-1]), b[(0,) * (b.ndim - 2)], bias).reshape(*a.shape[:-1], -1)
    b = b if 1 in b.place.steps[-2:] else copied(b)
    two = (math.prod(leading[:-1]), *leading[-1:], 1)[:2]
    a, b = (x.broadcast_to(leading + x.shape[-2:]).reshape(two + x.shape[-2:]) for x in (a, b))
    c = empty(*two, a.shape[2], b.shape[3])
    contract(a[_ALL, _ALL, None, None, _ALL, None, None], b, c[_ALL, _ALL, None, None], bias)
    return c.reshape(leading + c.shape[2:])


def _accepts_linear(x: Any, weight: Any, bias: Any) -> bool:
    is_usual = weight.ndim == 2 and (bias is None or bias.shape == weight.shape[:1])
    return is_usual and are_float32(x, weight, bias)


@offer("linear", _accepts_linear)
def _linear(x: Planned, weight: Planned, bias: Planned | None) -> tuple[Planned, Any]:
    def backward(dy: Planned, wanted: Sequence[bool]) -> list[Planned | None]:
        dy = with_dense_rows(dy.reshape(-1, len(weight)))
        return [
            matmul(dy, weight).reshape(x.shape) if wanted[0] else None,
            matmul(dy.T, rows) if wanted[1] else None,
            sum_along(row_major(dy), axes=(0,), shape=weight.shape[:1]) if wanted[2] else None,
        ]

    rows = x.reshape(-1, x.shape[-1])
    y = matmul(rows, weight.T, None if bias is None else with_dense_rows(bias))
    return y.reshape(*x.shape[:-1], -1), backward
