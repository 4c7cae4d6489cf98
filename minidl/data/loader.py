"""Batches from a dataset."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import nullcontext
from typing import Any

import numpy as np

from minidl.backend.device import CPU, is_array
from minidl.backend.random import Generator, host_stream
from minidl.data.datasets import Subset, TensorDataset
from minidl.data.samplers import BatchSampler, RandomSampler, SequentialSampler, require_count
from minidl.data.worker import Worker
from minidl.ops.creation import tensor
from minidl.ops.shapes import stack
from minidl.tensor import Tensor
from minidl.tensor.core import wrap
from minidl.tensor.modes import watchers
from minidl.tensor.remedies import remedy_for


def default_collate(samples: Sequence[Any]) -> Any:
    """Stack samples along a new first axis. Tuples, lists and dicts are collated field by field; strings stay.

    Python floats become float64, as in PyTorch, so that a timestamp or an id keeps its value.
    """
    first = samples[0]
    if isinstance(first, str | bytes):
        return list(samples)
    if isinstance(first, int | float | np.number | np.bool):
        return tensor(list(samples), np.float64 if float in map(type, samples) else None)
    if isinstance(first, Tensor) or is_array(first):
        _require_alike([getattr(sample, "shape", ()) for sample in samples], "shapes")
        if not watchers.get() and all(_is_plain(sample, first.dtype) for sample in samples):
            return wrap(np.array([sample._read() for sample in samples]))  # which spares an op for each sample
        return stack([sample if isinstance(sample, Tensor) else tensor(sample) for sample in samples])
    if isinstance(first, Mapping):
        _require_alike([set(sample) for sample in samples], "keys")
        return {key: default_collate([sample[key] for sample in samples]) for key in first}
    if isinstance(first, Sequence):
        _require_alike([len(sample) for sample in samples], "lengths")
        fields = [default_collate(field) for field in zip(*samples, strict=True)]
        return type(first)(*fields) if hasattr(first, "_fields") else fields  # a named tuple keeps its type
    if hasattr(first, "getbands"):
        raise TypeError(f"cannot batch samples of type {type(first).__name__}. {remedy_for(first)}")
    raise TypeError(
        f"cannot batch samples of type {type(first).__name__}. Return tensors, arrays, numbers or strings from "
        "__getitem__, alone or in tuples or dicts, or give the DataLoader a collate_fn."
    )


def _is_plain(sample: Any, dtype: np.dtype) -> bool:
    return type(sample) is Tensor and not sample.requires_grad and sample.device == CPU and sample.dtype == dtype


def _require_alike(values: list[Any], what: str) -> None:
    for value in values:
        if value != values[0]:
            raise ValueError(
                f"cannot batch samples with the {what} {values[0]} and {value}. "
                "Make them alike in __getitem__, or give the DataLoader a collate_fn."
            )


class DataLoader:
    """Iterates over `dataset` in batches. With `shuffle`, each pass draws a new order from `generator`.

    A `sampler` gives the order instead, and a `batch_sampler` the indices of each batch. `collate_fn` turns a list of
    samples into a batch. `drop_last` leaves out a last batch that is not full. Loading runs in the main process. With
    `num_workers` and a `worker_init_fn`, it acts as worker 0; otherwise, the arguments about workers are mere hints.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        shuffle: bool | None = False,
        sampler: Iterable[int] | None = None,
        batch_sampler: Iterable[Sequence[int]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
    ) -> None:
        require_count("batch_size", batch_size)
        if shuffle and sampler is not None:
            raise ValueError("A sampler sets the order, so leave out shuffle=True.")
        if batch_sampler is not None and (batch_size != 1 or shuffle or sampler is not None or drop_last):
            raise ValueError("A batch_sampler makes the batches, so leave out batch_size, shuffle, sampler, drop_last.")
        has_own_order = sampler is not None or batch_sampler is not None
        if not (hasattr(dataset, "__getitem__") and (has_own_order or hasattr(dataset, "__len__"))):
            raise TypeError(
                f"DataLoader needs a dataset with __getitem__ and __len__, not {type(dataset).__name__}. "
                "For arrays, use TensorDataset(minidl.tensor(inputs), minidl.tensor(labels))."
            )
        self.dataset, self.batch_size, self.drop_last = dataset, batch_size, drop_last
        self.shuffle, self.generator = shuffle, generator
        self.collate_fn = collate_fn or default_collate
        self.num_workers, self.pin_memory = num_workers, pin_memory
        self.worker_init_fn, self.persistent_workers = worker_init_fn, persistent_workers
        self._worker: Worker | None = None
        self._sampler, self._batch_sampler = sampler, batch_sampler
        if drop_last and isinstance(self.sampler, Sized) and len(self.sampler) < batch_size:
            raise ValueError(
                f"drop_last=True would leave no batch: there are {len(self.sampler)} samples and batch_size is "
                f"{batch_size}. Use a smaller batch_size."
            )

    @property
    def sampler(self) -> Any:
        if self._sampler is not None:
            return self._sampler
        return (
            RandomSampler(self.dataset, generator=self.generator) if self.shuffle else SequentialSampler(self.dataset)
        )

    @property
    def batch_sampler(self) -> Any:
        if self._batch_sampler is not None:
            return self._batch_sampler
        return BatchSampler(self.sampler, self.batch_size, self.drop_last)

    def __len__(self) -> int:
        return len(self.batch_sampler)

    def __iter__(self) -> Iterator[Any]:
        by_whole_batches = self.collate_fn is default_collate and _holds_only_tensors(self.dataset)
        if self.num_workers and self.worker_init_fn and not (self.persistent_workers and self._worker):
            self._worker = Worker(self.dataset, int(host_stream(self.generator).integers(2**32)))
            with self._worker.working():
                self.worker_init_fn(self._worker.id)
        working = self._worker.working if self._worker else nullcontext
        for indices in self.batch_sampler:
            with working():
                if by_whole_batches and all(type(index) is int for index in indices):
                    batch = list(self.dataset[list(indices)])
                else:
                    batch = self.collate_fn([self.dataset[index] for index in indices])
            yield batch


def _holds_only_tensors(dataset: Any) -> bool:
    """Only for these exact types: a subclass may do something to each sample."""
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return type(dataset) is TensorDataset
