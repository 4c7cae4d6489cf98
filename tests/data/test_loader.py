import subprocess
import sys
from collections import namedtuple

import numpy as np
import pytest

from minidl.backend.random import Generator, manual_seed
from minidl.data import DataLoader, Dataset, Subset, TensorDataset, default_collate, random_split
from minidl.ops.creation import arange, tensor

Pair = namedtuple("Pair", ["left", "right"])


def numbers(count=10):
    return TensorDataset(arange(2.0 * count).reshape(count, 2), arange(count))


def labels_of(loader):
    return [labels.tolist() for _, labels in loader]


def plain(batch):
    """A batch of either library, as values that compare with ==."""
    if isinstance(batch, dict):
        return {key: plain(value) for key, value in batch.items()}
    if hasattr(batch, "numpy"):
        return batch.tolist(), batch.numpy().dtype
    return batch if isinstance(batch[0], str) and list(batch) else (type(batch), [plain(field) for field in batch])


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("batch_size", [1, 3, 7])
def test_batches_match_pytorch(batch_size, drop_last):
    torch = pytest.importorskip("torch")

    def batches(loader, tensor_dataset, make):
        samples = [
            (make([n, 0.5]), {"array": np.full((2, 3), n, np.uint8), "pair": Pair(n, np.float64(n)), "odd": n % 2 > 0})
            for n in range(7)
        ]
        datasets = (samples, tensor_dataset(make(np.arange(14.0).reshape(7, 2)), make(np.arange(7))))
        loaders = [loader(dataset, batch_size, drop_last=drop_last) for dataset in datasets]
        return [(len(each), [plain(batch) for batch in each]) for each in loaders]

    expected = batches(torch.utils.data.DataLoader, torch.utils.data.TensorDataset, torch.tensor)
    assert batches(DataLoader, TensorDataset, tensor) == expected


def test_strings_stay_and_python_floats_become_float32():
    names, values = default_collate([("a", 0.5), ("b", 2)])
    assert (names, values.tolist(), values.dtype) == (["a", "b"], [0.5, 2], np.float32)


def test_each_pass_is_a_new_order_that_keeps_rows_together():
    loader = DataLoader(numbers(50), 8, shuffle=True, generator=Generator().manual_seed(0))
    first, second = (np.concatenate(labels_of(loader)).tolist() for _ in range(2))
    assert first != second and sorted(first) == sorted(second) == list(range(50))
    assert all(rows[:, 0].tolist() == (2 * labels).tolist() for rows, labels in loader)


def test_the_order_follows_the_generator_or_else_the_global_seed():
    def order(global_seed, generator=None):
        manual_seed(global_seed)
        return labels_of(DataLoader(numbers(), 4, shuffle=True, generator=generator))

    assert order(1) == order(1) != order(2)
    assert order(1, Generator().manual_seed(5)) == order(2, Generator().manual_seed(5))


def test_tensors_are_indexed_once_a_batch_even_through_subsets(monkeypatch):
    keys, getitem = [], TensorDataset.__getitem__
    monkeypatch.setattr(TensorDataset, "__getitem__", lambda self, key: keys.append(key) or getitem(self, key))
    dataset = Subset(Subset(numbers(), np.array([9, 7, 5, 3])), tensor([3, 0, 1]))
    assert labels_of(DataLoader(dataset, 2)) == keys == [[3, 9], [7]]


def test_a_subclass_or_a_collate_fn_sees_single_samples():
    class Summed(TensorDataset):
        def __getitem__(self, index):
            row, _ = super().__getitem__(index)
            return row, row.sum()

    assert labels_of(DataLoader(Summed(*numbers(3).tensors), 2)) == [[1, 5], [9]]
    assert list(DataLoader(numbers(3), 2, collate_fn=lambda samples: [y.item() for _, y in samples])) == [[0, 1], [2]]


def test_writing_to_a_batch_leaves_the_dataset_alone():
    dataset = numbers()
    for rows, _ in DataLoader(dataset, 5):
        rows *= 0
    assert dataset[9][0].tolist() == [18, 19]


@pytest.mark.parametrize("lengths", [[7, 4], [0.8, 0.2], [0.3, 0.3, 0.4], [0.25] * 4, [11, 0], [1.0]])
def test_random_split_has_pytorchs_sizes_and_uses_each_sample_once(lengths):
    torch = pytest.importorskip("torch")
    parts = random_split(range(11), lengths, Generator().manual_seed(0))
    assert list(map(len, parts)) == list(map(len, torch.utils.data.random_split(range(11), lengths)))
    dealt = [sample for part in parts for sample in part]
    assert dealt != sorted(dealt) == list(range(11))
    assert random_split(range(11), lengths, Generator().manual_seed(0))[0].indices == parts[0].indices


MISTAKES = {
    "main process": lambda: DataLoader(numbers(), num_workers=2),
    "move the data once": lambda: DataLoader(numbers(), pin_memory=True),
    "batch_size must be": lambda: DataLoader(numbers(), 0),
    "would leave no batch": lambda: DataLoader(numbers(), 11, drop_last=True),
    "__getitem__ and __len__": lambda: DataLoader(iter([1])),
    "must define __len__": lambda: list(DataLoader(Dataset())),
    "one length": lambda: TensorDataset(arange(3), arange(4)),
    "takes tensors, not ndarray": lambda: TensorDataset(np.zeros(3)),
    "not a mask": lambda: Subset(numbers(), np.arange(10) > 4),
    "sum to 10": lambda: random_split(numbers(), [5, 4]),
    "sum to 1,": lambda: random_split(numbers(), [5.5, 5.5]),
    "negative": lambda: random_split(numbers(), [11, -1]),
    "shapes": lambda: default_collate([arange(2), arange(3)]),
    "keys": lambda: default_collate([{"a": 1}, {"a": 1, "b": 2}]),
    "lengths 1 and 2": lambda: default_collate([[1], [1, 2]]),
    "type NoneType": lambda: default_collate([None]),
}


@pytest.mark.parametrize(("message", "mistake"), MISTAKES.items(), ids=MISTAKES)
def test_a_mistake_is_explained(message, mistake):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        mistake()


def test_utils_data_is_the_same_module_and_loads_nothing_heavy():
    script = """
import sys
from minidl.utils.data import DataLoader
import minidl.data, minidl.utils.data
assert minidl.utils.data is minidl.data and DataLoader is minidl.data.DataLoader
print([name for name in ("PIL", "pooch", "tqdm", "scipy", "matplotlib", "numba") if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
