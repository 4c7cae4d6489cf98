"""The transformer's encoder: attention and a small network for each token, each with a shortcut and a norm."""

import copy
import math
from collections.abc import Callable
from typing import Any

from minidl.layers.activations import gelu, relu
from minidl.layers.attention import MultiheadAttention
from minidl.layers.containers import ModuleList
from minidl.layers.dropout import Dropout
from minidl.layers.linear import Linear
from minidl.layers.module import Module
from minidl.layers.norm import LayerNorm
from minidl.ops.creation import full
from minidl.tensor import Tensor

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"relu": relu, "gelu": gelu}


class TransformerEncoderLayer(Module):
    """x = norm(x + f(x)), with f first self-attention and then two linear layers; or x + f(norm(x)) if `norm_first`.

    Input and output are (T, N, d_model), or (N, T, d_model) if `batch_first`. The masks are `MultiheadAttention`'s.
    """

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Callable[[Tensor], Tensor] = relu,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        if isinstance(activation, str) and activation not in _ACTIVATIONS:
            raise ValueError(f'activation must be "relu", "gelu" or a function, not {activation!r}')
        self.self_attn = MultiheadAttention(
            d_model, nhead, dropout, bias, batch_first=batch_first, device=device, dtype=dtype
        )
        self.linear1, self.dropout = Linear(d_model, dim_feedforward, bias, device, dtype), Dropout(dropout)
        self.linear2, self.norm_first = Linear(dim_feedforward, d_model, bias, device, dtype), norm_first
        self.norm1: Module = LayerNorm(d_model, layer_norm_eps, bias=bias).to(self.linear1.weight)
        self.norm2: Module = copy.deepcopy(self.norm1)
        self.dropout1, self.dropout2 = Dropout(dropout), Dropout(dropout)
        self.activation = _ACTIVATIONS[activation] if isinstance(activation, str) else activation

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        def attend(x: Tensor) -> Tensor:
            masks = {"key_padding_mask": src_key_padding_mask, "attn_mask": src_mask, "is_causal": is_causal}
            return self.dropout1(self.self_attn(x, x, x, need_weights=False, **masks)[0])

        def feed_forward(x: Tensor) -> Tensor:
            return self.dropout2(self.linear2(self.dropout(self.activation(self.linear1(x)))))

        x = src
        for branch, norm in ((attend, self.norm1), (feed_forward, self.norm2)):
            x = x + branch(norm(x)) if self.norm_first else norm(x + branch(x))
        return x


class TransformerEncoder(Module):
    """`num_layers` copies of a layer, which start with equal weights, and then `norm`. The last two flags are hints."""

    def __init__(
        self,
        encoder_layer: Module,
        num_layers: int,
        norm: Module | None = None,
        enable_nested_tensor: bool = True,
        mask_check: bool = True,
    ) -> None:
        self.layers = ModuleList(copy.deepcopy(encoder_layer) for _ in range(num_layers))
        self.num_layers, self.norm = num_layers, norm

    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        x = src
        for layer in self.layers:
            x = layer(x, src_mask=mask, src_key_padding_mask=src_key_padding_mask, is_causal=bool(is_causal))
        return x if self.norm is None else self.norm(x)


class Transformer(Module):
    """Only the home of the causal mask, since minidl has no decoder."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError("minidl has no decoder. Use TransformerEncoder, or build one on MultiheadAttention.")

    @staticmethod
    def generate_square_subsequent_mask(sz: int, device: str | None = None, dtype: Any = None) -> Tensor:
        """A mask (sz, sz) to add to attention's scores: -inf where the key comes after the query, otherwise 0."""
        return full((sz, sz), -math.inf, device=device, dtype=dtype).triu(1)
