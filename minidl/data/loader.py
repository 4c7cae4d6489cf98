"""Batches from a dataset."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from minidl.backend.device import is_array
from minidl.backend.random import Generator, host_stream
from minidl.data.datasets import Subset, TensorDataset
from minidl.ops.creation import tensor
from minidl.ops.shapes import stack
from minidl.tensor import Tensor


def default_collate(samples: Sequence[Any]) -> Any:
    """Stack samples along a new first axis. Tuples, lists and dicts are collated field by field; strings stay.

    Python floats become float32, as everywhere in minidl. (PyTorch makes them float64 here.)
    """
    first = samples[0]
    if isinstance(first, str | bytes):
        return list(samples)
    if isinstance(first, int | float | np.number | np.bool):
        return tensor(list(samples))
    if isinstance(first, Tensor) or is_array(first):
        _require_alike([np.shape(sample) for sample in samples], "shapes")
        return stack([sample if isinstance(sample, Tensor) else tensor(sample) for sample in samples])
    if isinstance(first, Mapping):
        _require_alike([set(sample) for sample in samples], "keys")
        return {key: default_collate([sample[key] for sample in samples]) for key in first}
    if isinstance(first, Sequence):
        _require_alike([len(sample) for sample in samples], "lengths")
        fields = [default_collate(field) for field in zip(*samples, strict=True)]
        return type(first)(*fields) if hasattr(first, "_fields") else fields  # a named tuple keeps its type
    raise TypeError(
        f"cannot batch samples of type {type(first).__name__}. Return tensors, arrays, numbers or strings from "
        "__getitem__, alone or in tuples or dicts, or give the DataLoader a collate_fn."
    )


def _require_alike(values: list[Any], what: str) -> None:
    for value in values:
        if value != values[0]:
            raise ValueError(
                f"cannot batch samples with the {what} {values[0]} and {value}. "
                "Make them alike in __getitem__, or give the DataLoader a collate_fn."
            )


class DataLoader:
    """Iterates over `dataset` in batches. With `shuffle`, each pass draws a new order from `generator`.

    `collate_fn` turns a list of samples into a batch. `drop_last` leaves out a last batch that is not full.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        shuffle: bool | None = False,
        *,
        num_workers: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        generator: Generator | None = None,
    ) -> None:
        if num_workers != 0:
            raise ValueError(
                f"num_workers={num_workers} is not supported: minidl loads in the main process. Leave it out, "
                "and for speed hold the data in a TensorDataset and change whole batches with minidl.data.augment."
            )
        if pin_memory:
            raise ValueError('pin_memory is not supported. Leave it out, and move the data once with .to("cuda").')
        if isinstance(batch_size, bool) or not isinstance(batch_size, int | np.integer) or batch_size < 1:
            raise ValueError(f"batch_size must be a whole number of at least 1, not {batch_size!r}.")
        if not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")):
            raise TypeError(
                f"DataLoader needs a dataset with __getitem__ and __len__, not {type(dataset).__name__}. "
                "For arrays, use TensorDataset(minidl.tensor(inputs), minidl.tensor(labels))."
            )
        self.dataset = dataset
        self.batch_size = batch_size
        self.shuffle = shuffle
        self.collate_fn = collate_fn or default_collate
        self.drop_last = drop_last
        self.generator = generator
        if drop_last and len(dataset) < batch_size:
            raise ValueError(
                f"drop_last=True would leave no batch: the dataset has {len(dataset)} samples and batch_size is "
                f"{batch_size}. Use a smaller batch_size."
            )

    def __len__(self) -> int:
        return (math.floor if self.drop_last else math.ceil)(len(self.dataset) / self.batch_size)

    def __iter__(self) -> Iterator[Any]:
        count = len(self.dataset)
        order = host_stream(self.generator).permutation(count) if self.shuffle else np.arange(count)
        by_whole_batches = self.collate_fn is default_collate and _holds_only_tensors(self.dataset)
        for start in range(0, len(self) * self.batch_size, self.batch_size):
            indices = order[start : start + self.batch_size].tolist()
            if by_whole_batches:
                yield list(self.dataset[indices])
            else:
                yield self.collate_fn([self.dataset[index] for index in indices])


def _holds_only_tensors(dataset: Any) -> bool:
    """Only for these exact types: a subclass may do something to each sample."""
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return type(dataset) is TensorDataset
