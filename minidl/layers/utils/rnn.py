"""Batches of sequences that differ in length."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from minidl.ops.creation import arange, as_tensor
from minidl.ops.shapes import cat, stack
from minidl.tensor import Tensor


class PackedSequence(NamedTuple):
    """`data` has every sequence's first step, longest sequence first, then every second step, and so on.

    `batch_sizes` counts the sequences at each step. The indices lead to that order and back, if they were sorted.
    """

    data: Tensor
    batch_sizes: Tensor
    sorted_indices: Tensor | None = None
    unsorted_indices: Tensor | None = None


def pad_sequence(sequences: Sequence[Tensor], batch_first: bool = False, padding_value: float = 0.0) -> Tensor:
    """N sequences (length, ...) as one tensor (longest, N, ...), or with N first."""
    longest = max(map(len, sequences))
    padded = [cat([x, x.new_full((longest - len(x), *x.shape[1:]), padding_value)]) for x in sequences]
    return stack(padded, 0 if batch_first else 1)


def pack_padded_sequence(
    input: Tensor, lengths: Any, batch_first: bool = False, enforce_sorted: bool = True
) -> PackedSequence:
    """(T, N, ...) without the steps beyond each sequence's length, which a recurrent layer then leaves out."""
    x, lengths = input.transpose(0, 1) if batch_first else input, as_tensor(lengths).cpu().long()
    if lengths.shape != x.shape[1:2] or lengths.min() < 1 or lengths.max() > len(x):
        raise ValueError(f"each of the {x.shape[1]} sequences needs a length from 1 to {len(x)}: {lengths.tolist()}")
    falling, order = lengths.sort(descending=True)
    if enforce_sorted and not falling.equal(lengths):
        raise ValueError("the lengths must be sorted with the longest first. Pass enforce_sorted=False to sort them.")
    is_step, order = arange(len(x))[:, None] < falling, order.to(x.device)
    indices = () if enforce_sorted else (order, order.argsort())
    return PackedSequence(x[:, order][is_step], is_step.sum(1)[: falling[0]], *indices)


def pad_packed_sequence(
    sequence: PackedSequence, batch_first: bool = False, padding_value: float = 0.0, total_length: int | None = None
) -> tuple[Tensor, Tensor]:
    """The padded tensor (T, N, ...) and the lengths (N,), in the order that they had before packing."""
    data, sizes, _, order = sequence
    if total_length is not None and total_length < len(sizes):
        raise ValueError(f"total_length is {total_length}, but the longest sequence has {len(sizes)} steps")
    count = int(sizes[0])
    is_step = arange(count) < sizes[:, None]
    x, lengths = data.new_full((total_length or len(sizes), count, *data.shape[1:]), padding_value), is_step.sum(0)
    x[is_step.nonzero(as_tuple=True)] = data
    if order is not None:
        x, lengths = x[:, order], lengths[order.cpu()]
    return x.transpose(0, 1) if batch_first else x, lengths
