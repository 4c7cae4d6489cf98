"""Attention, a head and a block of queries at a time, so that the scores never leave the cache.

The scores lie as keys by queries, so that the softmax needs no sum across lanes. The backward pass computes them again.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from minidl.fast.cpu import gemm
from minidl.fast.cpu.kernels import kernel
from minidl.fast.cpu.language import PART, Lanes, View, blocks, loop, shared, vectors
from minidl.fast.cpu.layout import SQUARE, transpose, with_dense_rows
from minidl.fast.cpu.planned import Planned, are_float32, empty, scratch
from minidl.fast.cpu.program import offer
from minidl.fast.cpu.team import launch, parts_for
from minidl.fast.cpu.values import LANES, Int, Value, Variable, constant, larger, smaller, where
from minidl.fast.cpu.vector_math import exp
from minidl.tensor.dtypes import boolean

_MOST_QUERIES = 64  # in a block
_ROW = _MOST_QUERIES + LANES  # from one key's scores to the next; a power of two would crowd a few sets of the cache


class _Heads(NamedTuple):
    """Each is (batch, heads, tokens, features)."""

    query: Any
    key: Any
    value: Any


def _blocks(heads: _Heads, is_causal: Int) -> Iterator[tuple[Any, slice, Int]]:
    """This thread's heads, each with its blocks of queries, and how many keys those can see."""
    (*batch, queries, _), keys = heads.query.shape, heads.key.shape[2]
    size = where(is_causal != 0, _MOST_QUERIES // 2, _MOST_QUERIES)  # a smaller block skips more
    for head in shared(*batch):
        for first in loop(0, queries, size):
            stop = smaller(first + size, queries)
            yield tuple(head), slice(first, stop), where(is_causal != 0, smaller(stop, keys), keys)


def _dot_products(keys: View, queries: View, columns: View, scores: View) -> None:
    """scores = keys @ queries.T, by way of `columns`."""
    transpose(queries, columns)
    gemm.multiply(keys, columns[: keys.shape[1]], scores[:, : blocks(queries.shape[0], SQUARE) * SQUARE], 0)


@kernel
def _softmax(scores: View, mask: Any, first_query: Int, is_causal: Int, scale_bits: Int) -> None:
    """In place, along the keys. A query that may look nowhere gets zeros."""
    keys, queries = scores.shape
    scale = scale_bits.converted("bitcast", "double").to("float")
    for lanes in vectors(blocks(queries, LANES) * LANES, is_whole=True):
        last_seen = (lanes + where(is_causal != 0, first_query, keys)).numbers()
        peak, total = Variable(constant(-math.inf)), Variable(constant(0))
        for key in loop(keys):
            score = where(key.to("i32") <= last_seen, scores[key, lanes] * scale, -math.inf)
            if mask is not None:
                given = mask[Lanes(lanes.start, queries - lanes.start), key]
                score = where(given, score, -math.inf) if given.element == "i1" else score + given
            scores[key, lanes] = score
            peak.set(larger(score, peak))
        shift = where(peak == -math.inf, 0, peak)
        for key in loop(keys):
            scores[key, lanes] = (power := exp(scores[key, lanes] - shift))
            total += power
        inverse = 1 / where(total == 0, 1, total)
        for key in loop(keys):
            scores[key, lanes] *= inverse


def _weights(heads: _Heads, mask: Any, block: Any, is_causal: Int, scale: Value, work: View) -> View:
    head, queries, keys = block
    weights = work[0, :keys, : queries.stop - queries.start]
    _dot_products(heads.key[head][:keys], heads.query[head][queries], work[1], weights)
    _softmax(weights, mask and mask[head][queries], queries.start, is_causal, scale.converted("bitcast", "i64"))
    return weights


@kernel
def _forward(heads: _Heads, mask: Any, y: View, is_causal: Int, scale: Value, work: View) -> None:
    for block in _blocks(heads, is_causal):
        head, queries, keys = block
        weights = _weights(heads, mask, block, is_causal, scale, work[PART])
        gemm.multiply(weights.T, heads.value[head][:keys], y[head][queries], 0)


@kernel
def _backward(heads: _Heads, mask: Any, dy: View, gradients: _Heads, is_causal: Int, scale: Value, work: View) -> None:
    for block in _blocks(heads, is_causal):
        head, queries, keys = block
        weights = _weights(heads, mask, block, is_causal, scale, work[PART])
        slopes = work[PART, 2, :keys, : weights.shape[1]]
        _dot_products(heads.value[head][:keys], dy[head][queries], work[PART, 1], slopes)
        for first in loop(0, weights.shape[1], LANES):
            lanes, mean = Lanes(first), Variable(constant(0))
            for key in loop(keys):
                mean += weights[key, lanes] * slopes[key, lanes]
            for key in loop(keys):
                slopes[key, lanes] = weights[key, lanes] * (slopes[key, lanes] - mean) * scale.to("float")
        for left, right, sums in (weights, dy, gradients.value), (slopes, heads.query, gradients.key):
            gemm.multiply(left, right[head][queries], sums[head][:keys], queries.start)
            for key in loop(where(queries.start == 0, keys, sums.shape[2]), sums.shape[2]):  # which it has not seen
                for features in vectors(sums.shape[3]):
                    sums[head][key, features] = 0
        gemm.multiply(slopes.T, heads.key[head][:keys], gradients.query[head][queries], 0)


def _accepts(query: Any, key: Any, value: Any, mask: Any, **settings: Any) -> bool:
    is_mask_usual = mask is None or mask.dtype == boolean or are_float32(mask)
    is_usual = query.ndim <= 4 and query.shape[:-2] == key.shape[:-2] == value.shape[:-2]
    return is_usual and is_mask_usual and are_float32(query, key, value)


@offer("attention", _accepts)
def _attention(query: Planned, key: Planned, value: Planned, mask: Any, *, scale: float, is_causal: bool) -> Any:
    def with_four_axes(x: Planned) -> Planned:
        return with_dense_rows(x)[(None,) * (4 - x.ndim)]

    def like(x: Planned, features: int) -> Planned:
        """In the order of x, so that heads that were split from tokens can be joined again for free."""
        return empty(*x.shape[:3], features, order=[*sorted(range(3), key=x.place.order().index), 3])

    heads = _Heads(*map(with_four_axes, (query, key, value)))
    (*batch, queries, features), (keys, values) = heads.query.shape, heads.value.shape[2:]
    mask = None if mask is None else mask.broadcast_to((*batch, queries, keys))
    parts = parts_for(heads.query.size * keys // 8, most=math.prod(batch))

    def launched(loops: Any, *arrays: Any) -> None:
        work = scratch(parts, 3, max(keys, features, values), _ROW)
        launch(loops, parts, heads, mask, *arrays, int(is_causal), scale, work)

    def backward(dy: Planned, wanted: Sequence[bool]) -> list[Planned | None]:
        launched(_backward, with_four_axes(dy), gradients := _Heads(*(like(x, x.shape[3]) for x in heads)))
        return [*(each[(0,) * (4 - query.ndim)] for each in gradients), None]

    launched(_forward, y := like(heads.query, values))
    return y[(0,) * (4 - query.ndim)], backward
