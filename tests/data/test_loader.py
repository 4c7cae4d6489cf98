import subprocess
import sys
from collections import namedtuple

import numpy as np
import pytest

from minidl import data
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
            (
                make([n, 0.5]),
                {"array": np.full((2, 3), n, np.uint8), "pair": Pair(n / 3, np.float32(n)), "odd": n % 2 > 0},
            )
            for n in range(7)
        ]
        datasets = (samples, tensor_dataset(make(np.arange(14.0).reshape(7, 2)), make(np.arange(7))))
        loaders = [loader(dataset, batch_size, drop_last=drop_last) for dataset in datasets]
        return [(len(each), [plain(batch) for batch in each]) for each in loaders]

    expected = batches(torch.utils.data.DataLoader, torch.utils.data.TensorDataset, torch.tensor)
    assert batches(DataLoader, TensorDataset, tensor) == expected


@pytest.mark.parametrize("first", [1700000001.0, 1700000001])
def test_strings_stay_and_python_floats_keep_their_values(first):
    names, values = default_collate([("a", first), ("b", 1700000002.0)])
    assert (names, values.tolist(), values.dtype) == (["a", "b"], [1700000001, 1700000002], np.float64)


def test_collating_keeps_gradients_and_promotes_dtypes_as_stack_does():
    x = tensor([1.0, 2.0], requires_grad=True)
    default_collate([tensor([0.0, 0.0]), x * 3]).sum().backward()
    assert x.grad.tolist() == [3, 3] and default_collate([arange(2), x.detach()]).dtype == np.float32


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


def test_hints_about_workers_change_nothing():
    hints = {"num_workers": 2, "pin_memory": True, "persistent_workers": True, "prefetch_factor": 4}
    assert labels_of(DataLoader(numbers(5), 2, **hints)) == [[0, 1], [2, 3], [4]]


class Draws(Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return np.random.rand()


@pytest.mark.parametrize("persistent", [False, True])
def test_a_worker_init_fn_seeds_the_loading_and_nothing_else(persistent):
    def seed(worker):
        np.random.seed(5 + worker)

    loader = DataLoader(Draws(), num_workers=1, worker_init_fn=seed, persistent_workers=persistent)
    np.random.seed(0)
    loaded, own = zip(*((batch.item(), np.random.rand()) for _ in range(2) for batch in loader), strict=True)
    expected = np.random.RandomState(5).rand(4).tolist()
    assert list(loaded) == (expected if persistent else expected[:2] * 2)
    assert list(own) == np.random.RandomState(0).rand(4).tolist()
    assert len(list(DataLoader(Draws(), worker_init_fn=pytest.fail))) == 2  # as in PyTorch, there is no worker


def test_a_seed_gives_the_order_that_it_gave_before_there_were_samplers():
    loader = DataLoader(numbers(), 10, shuffle=True, generator=Generator().manual_seed(3))
    stream = np.random.default_rng(3)
    assert labels_of(loader) + labels_of(loader) == [stream.permutation(10).tolist() for _ in range(2)]


def test_a_sampler_or_a_batch_sampler_chooses_the_samples():
    loader = DataLoader(numbers(), 2, sampler=tensor([7, 1, 4]))
    assert (labels_of(loader), len(loader), len(loader.sampler)) == ([[7, 1], [4]], 2, 3)
    batches = data.BatchSampler(data.SequentialSampler(range(5)), 2, drop_last=True)
    assert labels_of(DataLoader(numbers(), batch_sampler=batches)) == [[0, 1], [2, 3]] and len(batches) == 2


def test_random_samplers_draw_what_they_promise():
    manual_seed(0)
    subset = list(data.SubsetRandomSampler(arange(20, 40)))
    assert subset != sorted(subset) == list(range(20, 40))
    assert sorted(np.bincount(list(data.RandomSampler(range(4), num_samples=9)))) == [2, 2, 2, 3]
    assert 55 < len(set(data.RandomSampler(range(100), replacement=True))) < 72  # 100 (1 - 1/e) are expected
    counts = np.bincount(list(data.WeightedRandomSampler(tensor([1.0, 0.0, 3.0]), 4000)))
    np.testing.assert_allclose(counts, [1000, 0, 3000], rtol=0.1)
    assert sorted(data.WeightedRandomSampler([1, 0, 99], 2, replacement=False)) == [0, 2]


def test_datasets_are_joined_by_plus():
    joined = numbers(2) + Subset(numbers(), []) + numbers(3)
    assert labels_of(DataLoader(joined, 5)) == [[0, 1, 0, 1, 2]] and joined[-1][1] == 2


MISTAKES = {
    "leave out shuffle": lambda: DataLoader(numbers(), shuffle=True, sampler=[0]),
    "leave out batch_size": lambda: DataLoader(numbers(), 2, batch_sampler=[[0]]),
    "num_samples must be": lambda: data.RandomSampler(numbers(), num_samples=0),
    "none negative": lambda: data.WeightedRandomSampler([1, -1], 1),
    "replacement=True": lambda: data.WeightedRandomSampler([1, 0], 2, replacement=False),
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
print([name for name in ("PIL", "pooch", "tqdm", "scipy", "matplotlib", "llvmlite") if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
