"""Datasets as PyTorch has them: anything with a length and a sample at each index."""

from __future__ import annotations

import bisect
import math
import operator
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any, Generic, TypeVar

from minidl.backend.random import Generator, host_stream
from minidl.tensor import Tensor

Sample = TypeVar("Sample", covariant=True)


class Dataset(Generic[Sample]):
    """The base for a data set of your own. Define `__getitem__` and `__len__`."""

    def __getitem__(self, index: Any) -> Sample:
        raise NotImplementedError(f"{type(self).__name__} must define __getitem__(self, index).")

    def __len__(self) -> int:
        raise NotImplementedError(f"{type(self).__name__} must define __len__(self).")

    def __add__(self, other: Dataset[Sample]) -> ConcatDataset[Sample]:
        return ConcatDataset([self, other])


class TensorDataset(Dataset[tuple[Tensor, ...]]):
    """Tensors of one length. Sample `i` is the tuple of their rows `i`."""

    def __init__(self, *tensors: Tensor) -> None:
        for tensor in tensors:
            if not isinstance(tensor, Tensor):
                raise TypeError(f"TensorDataset takes tensors, not {type(tensor).__name__}. Use minidl.tensor(...).")
        shapes = [tensor.shape for tensor in tensors]
        if () in shapes or len({shape[0] for shape in shapes}) != 1:
            raise ValueError(f"TensorDataset needs tensors whose first axes have one length, got the shapes {shapes}.")
        self.tensors = tensors

    def __getitem__(self, index: Any) -> tuple[Tensor, ...]:
        return tuple(tensor[index] for tensor in self.tensors)

    def __len__(self) -> int:
        return len(self.tensors[0])


class Subset(Dataset[Sample]):
    """The samples of `dataset` at `indices`, in that order."""

    def __init__(self, dataset: Dataset[Sample], indices: Sequence[int]) -> None:
        numbers = indices.tolist() if hasattr(indices, "tolist") else indices
        if any(isinstance(number, bool) for number in numbers):
            raise TypeError("Subset takes indices, not a mask. Use np.flatnonzero(mask).")
        self.dataset = dataset
        self.indices = [operator.index(number) for number in numbers]

    def __getitem__(self, index: Any) -> Sample:
        return self.dataset[[self.indices[i] for i in index] if isinstance(index, list) else self.indices[index]]

    def __len__(self) -> int:
        return len(self.indices)


class ConcatDataset(Dataset[Sample]):
    """The samples of several datasets, one dataset after the other."""

    def __init__(self, datasets: Iterable[Dataset[Sample]]) -> None:
        self.datasets = list(datasets)
        self._starts = [0, *accumulate(map(len, self.datasets))]

    def __getitem__(self, index: int) -> Sample:
        index = range(len(self))[index]
        part = bisect.bisect_right(self._starts, index) - 1
        return self.datasets[part][index - self._starts[part]]

    def __len__(self) -> int:
        return self._starts[-1]


def random_split(
    dataset: Dataset[Sample], lengths: Sequence[float], generator: Generator | None = None
) -> list[Subset[Sample]]:
    """Deal `dataset` at random into parts. `lengths` are counts that sum to its length, or fractions that sum to 1.

    Fractions are rounded down, and the samples left over go to the first parts, one each.
    """
    total = len(dataset)
    counts = [math.floor(length) for length in lengths]
    if math.isclose(sum(lengths), 1):
        counts = [math.floor(total * fraction) for fraction in lengths]
        left_over = total - sum(counts)
        counts = [count + (part < left_over) for part, count in enumerate(counts)]
    elif counts != list(lengths) or sum(counts) != total:
        raise ValueError(f"lengths must be counts that sum to {total} or fractions that sum to 1, not {list(lengths)}.")
    if min(lengths) < 0:
        raise ValueError(f"lengths must not be negative, got {list(lengths)}.")
    order = host_stream(generator).permutation(total).tolist()
    return [Subset(dataset, order[end - count : end]) for count, end in zip(counts, accumulate(counts), strict=True)]
