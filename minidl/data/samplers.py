"""Samplers: the order in which a loader visits a dataset. Each pass over a random one draws anew."""

import math
from collections.abc import Iterable, Iterator, Sequence, Sized
from itertools import islice
from typing import Any, Generic, TypeVar

import numpy as np

from minidl.backend.random import Generator, host_stream

Index = TypeVar("Index", covariant=True)


class Sampler(Generic[Index]):
    """The base for an order of your own. Define `__iter__`, and `__len__` if the loader is to have a length."""

    def __iter__(self) -> Iterator[Index]:
        raise NotImplementedError(f"{type(self).__name__} must define __iter__(self).")


class SequentialSampler(Sampler[int]):
    """0, 1, 2 and so on."""

    def __init__(self, data_source: Sized) -> None:
        self.data_source = data_source

    def __len__(self) -> int:
        return len(self.data_source)

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))


class RandomSampler(Sampler[int]):
    """`num_samples` indices, by default one for each sample. Without `replacement`, none repeats until all are used."""

    def __init__(
        self,
        data_source: Sized,
        replacement: bool = False,
        num_samples: int | None = None,
        generator: Generator | None = None,
    ) -> None:
        if num_samples is not None:
            require_count("num_samples", num_samples)
            require_count("the length of the dataset", len(data_source))
        self.data_source, self.replacement, self.generator = data_source, replacement, generator
        self._num_samples = num_samples

    def __len__(self) -> int:
        return self._num_samples or len(self.data_source)

    num_samples = property(__len__)

    def __iter__(self) -> Iterator[int]:
        stream, count, left = host_stream(self.generator), len(self.data_source), len(self)
        while left > 0:
            drawn = stream.integers(count, size=count) if self.replacement else stream.permutation(count)
            yield from drawn[:left].tolist()
            left -= count


class SubsetRandomSampler(Sampler[int]):
    """The given `indices` in random order."""

    def __init__(self, indices: Sequence[int], generator: Generator | None = None) -> None:
        self.indices, self.generator = indices, generator

    def __len__(self) -> int:
        return len(self.indices)

    def __iter__(self) -> Iterator[int]:
        return iter(np.asarray(self.indices)[host_stream(self.generator).permutation(len(self))].tolist())


class WeightedRandomSampler(Sampler[int]):
    """`num_samples` indices, where i is drawn with probability weights[i] / sum(weights)."""

    def __init__(
        self, weights: Any, num_samples: int, replacement: bool = True, generator: Generator | None = None
    ) -> None:
        require_count("num_samples", num_samples)
        weights = np.array(weights.tolist() if hasattr(weights, "tolist") else list(map(float, weights)), np.float64)
        if weights.ndim != 1 or (weights < 0).any() or not 0 < weights.sum() < math.inf:
            raise ValueError("weights must be one finite number for each sample, none negative and not all 0.")
        if not replacement and num_samples > (usable := np.count_nonzero(weights)):
            raise ValueError(f"cannot draw {num_samples} of {usable} samples with a weight. Pass replacement=True.")
        self.weights, self.num_samples, self.replacement, self.generator = weights, num_samples, replacement, generator

    def __len__(self) -> int:
        return self.num_samples

    def __iter__(self) -> Iterator[int]:
        chances = self.weights / self.weights.sum()
        return iter(host_stream(self.generator).choice(len(chances), len(self), self.replacement, chances).tolist())


class BatchSampler(Sampler[list[int]]):
    """The indices of `sampler` in lists of `batch_size`. `drop_last` leaves out a last list that is not full."""

    def __init__(self, sampler: Iterable[int], batch_size: int, drop_last: bool) -> None:
        require_count("batch_size", batch_size)
        self.sampler, self.batch_size, self.drop_last = sampler, batch_size, drop_last

    def __len__(self) -> int:
        return (math.floor if self.drop_last else math.ceil)(len(self.sampler) / self.batch_size)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[list[int]]:
        indices = iter(self.sampler)
        while len(batch := list(islice(indices, self.batch_size))) >= (self.batch_size if self.drop_last else 1):
            yield batch


def require_count(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 1:
        raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}.")
