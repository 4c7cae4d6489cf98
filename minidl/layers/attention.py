"""Attention (arXiv:1706.03762). It is made of ordinary ops, so every derivative follows."""

import math
from typing import Any

import numpy as np

from minidl.layers import init
from minidl.layers.dropout import dropout
from minidl.layers.linear import Linear, linear
from minidl.layers.module import Module
from minidl.layers.parameter import Parameter
from minidl.ops.creation import arange, empty, zeros
from minidl.ops.elementwise import where
from minidl.ops.reductions import softmax_or_zeros
from minidl.tensor import Tensor
from minidl.tensor.arguments import checked
from minidl.tensor.dtypes import boolean, product_type
from minidl.tensor.fusable import fusable
from minidl.tensor.places import Shape
from minidl.tensor.primitive import Kind


@checked
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """softmax(query @ key' * scale + mask) @ value: (..., L, E), (..., S, E) and (..., S, V) give (..., L, V).

    `scale` defaults to 1 / sqrt(E). A boolean `attn_mask` is true where a query MAY look, and a float one is added.
    With `is_causal`, query i sees the keys up to i. A query that may look nowhere gives zeros. With `enable_gqa`,
    neighbouring heads of the query, along axis -3, share one head of the key and value.
    """
    if (
        min(query.ndim, key.ndim, value.ndim) < 2 + enable_gqa
        or (query.shape[-1], value.shape[-2]) != key.shape[:-3:-1]
    ):
        raise ValueError(
            "attention takes a query (..., L, E), a key (..., S, E) and a value (..., S, V), "
            f"but got {query.shape}, {key.shape} and {value.shape}"
        )
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    query, key = product_type("attention", query, key)
    _check_mask(attn_mask, (*np.broadcast_shapes(query.shape[:-2], key.shape[:-2]), query.shape[-2], key.shape[-2]))
    if dropout_p or (attn_mask is not None and attn_mask.requires_grad):
        return _weights(query @ key.mT, scale, attn_mask, is_causal, dropout_p) @ value
    return _attention(query, key, value, attn_mask, scale=float(scale), is_causal=is_causal)


def _check_mask(mask: Tensor | None, scores: Shape) -> None:
    if mask is None:
        return
    lengths = zip(mask.shape[::-1], scores[::-1], strict=False)
    if mask.ndim > len(scores) or any(own not in (1, needed) for own, needed in lengths):
        raise ValueError(f"a mask of shape {mask.shape} does not broadcast to the scores' shape {scores}")
    if mask.dtype != boolean and not mask.is_floating_point():
        raise TypeError(f"a mask must be boolean or floating-point, not {mask.dtype}. Convert it with .bool().")


@fusable(Kind.OTHER, shape=lambda query, key, value, mask, **_: (*query[:-1], value[-1]))
def _attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *, scale: float, is_causal: bool
) -> Tensor:
    return _weights(query @ key.mT, scale, mask, is_causal, 0) @ value


def _weights(products: Tensor, scale: float, mask: Tensor | None, is_causal: bool, dropout_p: float) -> Tensor:
    """How much each query attends to each key, (..., L, S)."""
    scores = products * scale
    if is_causal:
        queries, keys = (arange(length, device=scores.device) for length in scores.shape[-2:])
        scores = where(keys <= queries[:, None], scores, -math.inf)
    if mask is not None:
        scores = where(mask, scores, -math.inf) if mask.dtype == boolean else scores + mask
    return dropout(softmax_or_zeros(scores), dropout_p).to(products.dtype)


class MultiheadAttention(Module):
    """Projects queries, keys and values, attends in `num_heads` parts of `embed_dim`, and projects the joined result.

    Input is (L, N, E), or (N, L, E) if `batch_first`, or (L, E). For QK-norm (arXiv:2302.05442), set `q_norm` and
    `k_norm` to layers for input (N, heads, L, E / heads).
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        if min(embed_dim, num_heads) < 1 or embed_dim % num_heads:
            raise ValueError(f"num_heads={num_heads} must divide embed_dim={embed_dim}")
        if add_bias_kv or add_zero_attn:
            raise ValueError("minidl has neither add_bias_kv nor add_zero_attn; add such a token to the input instead")
        self.embed_dim, self.num_heads, self.dropout, self.batch_first = embed_dim, num_heads, dropout, batch_first
        self.kdim, self.vdim, self.head_dim = kdim or embed_dim, vdim or embed_dim, embed_dim // num_heads

        def weight(*shape: int) -> Parameter:
            return Parameter(init.xavier_uniform_(empty(shape, device=device, dtype=dtype)))

        is_packed = self.kdim == self.vdim == embed_dim
        self.in_proj_weight = weight(3 * embed_dim, embed_dim) if is_packed else None
        self.q_proj_weight, self.k_proj_weight, self.v_proj_weight = (
            None if is_packed else weight(embed_dim, width) for width in (embed_dim, self.kdim, self.vdim)
        )
        self.in_proj_bias = Parameter(zeros(3 * embed_dim, device=device, dtype=dtype)) if bias else None
        self.out_proj = Linear(embed_dim, embed_dim, bias, device, dtype)
        if self.out_proj.bias is not None:
            init.zeros_(self.out_proj.bias)
        self.q_norm: Module | None = None
        self.k_norm: Module | None = None

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """The output, and the weights: (N, L, S), or (N, heads, L, S) unless they are averaged.

        Here a boolean mask is true where a query may NOT look. `key_padding_mask` is (N, S), and `attn_mask` is (L, S)
        or (N * heads, L, S).
        """
        if query.ndim not in (2, 3) or key.ndim != query.ndim or key.shape[:-1] != value.shape[:-1]:
            raise ValueError(
                "attention takes three batches of tokens, or three single sequences, with a value for each key; "
                f"but got {query.shape}, {key.shape} and {value.shape}"
            )
        is_batched = query.ndim == 3
        q, k, v = (self._heads(x) for x in self._projected(query, key, value))
        q, k = (x if norm is None else norm(x) for x, norm in ((q, self.q_norm), (k, self.k_norm)))
        (samples, heads, queries, _), keys = q.shape, k.shape[2]
        if len(k) != samples:
            raise ValueError(f"the query has {samples} samples, but the key has {len(k)}. Check batch_first.")
        padding = {(samples, keys) if is_batched else (keys,): (samples, 1, 1, keys)}
        pairs = {(queries, keys): (queries, keys), (samples * heads, queries, keys): (samples, heads, queries, keys)}
        mask = _both(_allowed(key_padding_mask, "key_padding_mask", padding), _allowed(attn_mask, "attn_mask", pairs))

        dropout_p = self.dropout * self.training
        if need_weights:
            weights = _weights(q @ k.mT, self.head_dim**-0.5, mask, is_causal, dropout_p)
            mixed = weights @ v
        else:
            mixed = scaled_dot_product_attention(q, k, v, mask, dropout_p, is_causal)
        joined = mixed.permute((0, 2, 1, 3) if self.batch_first or not is_batched else (2, 0, 1, 3))
        output = self.out_proj(joined.reshape(query.shape))
        if not need_weights:
            return output, None
        weights = weights.mean(1) if average_attn_weights else weights
        return output, weights if is_batched else weights[0]

    def _projected(self, query: Tensor, key: Tensor, value: Tensor) -> Any:
        packed, bias = self.in_proj_weight, self.in_proj_bias
        if packed is not None and query is key is value:
            return linear(query, packed, bias).chunk(3, -1)
        weights: Any = (
            (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight) if packed is None else packed.chunk(3)
        )
        return map(linear, (query, key, value), weights, [None] * 3 if bias is None else bias.chunk(3))

    def _heads(self, x: Tensor) -> Tensor:
        """(N, heads, L, E / heads)"""
        x = x[None] if x.ndim == 2 else x if self.batch_first else x.transpose(0, 1)
        return x.unflatten(2, (self.num_heads, self.head_dim)).transpose(1, 2)


def _allowed(mask: Tensor | None, name: str, views: dict[Any, Any]) -> Tensor | None:
    """A layer's mask as the function's. `views` gives, for each shape that it may have, the one that broadcasts."""
    if mask is None:
        return None
    if mask.shape not in views:
        wanted = " or ".join(map(str, views))
        raise ValueError(f"{name} must have shape {wanted}, not {mask.shape}. Check batch_first, too.")
    _check_mask(mask, mask.shape)
    return (~mask if mask.dtype == boolean else mask).view(views[mask.shape])


def _both(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """One mask with the effect of two."""
    if first is None or second is None:
        return second if first is None else first
    if first.dtype == boolean:
        return first & second if second.dtype == boolean else where(first, second, -math.inf)
    return where(second, first, -math.inf) if second.dtype == boolean else first + second
