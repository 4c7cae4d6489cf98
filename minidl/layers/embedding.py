"""From whole numbers to vectors."""

from typing import Any

from minidl.backend.checks import refuse_where
from minidl.layers import init
from minidl.layers.module import Module
from minidl.layers.parameter import Parameter
from minidl.ops.creation import arange, empty
from minidl.tensor import Tensor
from minidl.tensor.arguments import checked


def _check_ids(ids: Tensor, count: int, what: str) -> None:
    if ids.dtype.kind not in "iu":
        raise TypeError(f"{what} are picked by whole numbers, not {ids.dtype}. Convert them with .long().")
    message = f"index {{value}} is out of range for {count} {what}: use 0 to {count - 1}"
    refuse_where((ids._values < 0) | (ids._values >= count), ids._values, IndexError, message)


@checked
def embedding(input: Tensor, weight: Tensor, padding_idx: int | None = None) -> Tensor:
    """weight[input]: (...) -> (..., D), with weight (V, D). The row `padding_idx` gets no gradient."""
    _check_ids(input, len(weight), "embeddings")
    rows = weight[input] if input.ndim else weight[input.view(1)][0]  # a lone id would give a view
    if padding_idx is None:
        return rows
    return rows.where((input != range(len(weight))[padding_idx]).unsqueeze(-1), rows.detach())


@checked
def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """(...) -> (..., num_classes) as int64: 1 at each label, otherwise 0. By default, up to the largest label."""
    count = int(tensor.max()) + 1 if num_classes == -1 else num_classes
    _check_ids(tensor, count, "classes")
    return (tensor.unsqueeze(-1) == arange(count, device=tensor.device)).long()


class Embedding(Module):
    """A table of learned vectors: ids (...) -> (..., embedding_dim). The row `padding_idx` starts and stays at 0."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        self.num_embeddings, self.embedding_dim, self.padding_idx = num_embeddings, embedding_dim, padding_idx
        self.weight = Parameter(empty(num_embeddings, embedding_dim, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        init.normal_(self.weight)
        if self.padding_idx is not None:
            init.zeros_(self.weight.data[self.padding_idx])

    def forward(self, x: Tensor) -> Tensor:
        return embedding(x, self.weight, self.padding_idx)
