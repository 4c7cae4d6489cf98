"""CIFAR-10 and CIFAR-100, as binary records or as Python pickles. A pickle's code is never run."""

import io
import re
from typing import Any

import numpy as np

from minidl.data.files import DataError, File, reading
from minidl.data.splits import Found, Split, make_split
from minidl.serialization import pickles

_SHAPE = (3, 32, 32)
_PIXELS = 3 * 32 * 32
_BATCH = re.compile(r"(data_batch_\d+|test_batch|train|test)(\.bin)?")
_NAME_FILES = ("batches.meta.txt", "fine_label_names.txt", "batches.meta", "meta")


def accepts(file: File) -> bool:
    return _BATCH.fullmatch(file.name) is not None or file.name in _NAME_FILES


def is_batch(file: File) -> bool:
    return _BATCH.fullmatch(file.name) is not None


def read(files: list[File]) -> Found:
    """Read the batches of one folder. CIFAR-100 gets its 100 fine labels."""
    return Found(read_train(files), read_test(files), read_names(files))


def read_train(files: list[File]) -> Split:
    folder, by_name = files[0].path.parent, _by_name(files)
    numbers = sorted(int(name.removeprefix("data_batch_")) for name in by_name if name.startswith("data_batch_"))
    train_names = [f"data_batch_{n}" for n in range(1, len(numbers) + 1)] or ["train"]
    if missing := [name for name in train_names if name not in by_name]:
        wanted = missing[0] if numbers else "data_batch_1 (CIFAR-10) or train (CIFAR-100)"
        raise FileNotFoundError(f"{folder} lacks the training batch {wanted}. Unpack the archive again.")
    batches = [_read_batch(by_name[name]) for name in train_names]
    if 0 < len(numbers) < 5 and len(batches[0]) == 10_000:
        raise FileNotFoundError(f"{folder} has {len(numbers)} of CIFAR-10's 5 training batches. Unpack it again.")
    return Split(np.concatenate([b.images for b in batches]), np.concatenate([b.labels for b in batches]))


def read_test(files: list[File]) -> Split | None:
    by_name = _by_name(files)
    test = by_name.get("test" if "train" in by_name and "data_batch_1" not in by_name else "test_batch")
    return _read_batch(test) if test else None


def read_names(files: list[File]) -> list[str] | None:
    by_name = _by_name(files)
    return next((_read_names(by_name[name]) for name in _NAME_FILES if name in by_name), None)


def _by_name(files: list[File]) -> dict[str, File]:
    return {file.name.removesuffix(".bin"): file for file in files}


def _read_batch(file: File) -> Split:
    is_cifar10 = "batch" in file.name
    if file.name.endswith(".bin"):
        label_bytes = 1 if is_cifar10 else 2  # CIFAR-100 has the coarse label, then the fine one
        content = np.frombuffer(file.read(), np.uint8)
        if len(content) % (label_bytes + _PIXELS):
            raise DataError(
                f"{file.path} is damaged or cut off: {len(content):,} bytes are not a whole number of "
                f"{label_bytes + _PIXELS}-byte CIFAR records. Download or copy it again."
            )
        records = content.reshape(-1, label_bytes + _PIXELS)
        split = make_split(records[:, label_bytes:].reshape(-1, *_SHAPE), records[:, label_bytes - 1], file.path)
    else:
        with reading(file.path):
            batch = _unpickle(file)
            labels = _to_array(batch["labels" if is_cifar10 else "fine_labels"])
            split = make_split(_to_array(batch["data"]).reshape(-1, *_SHAPE), labels, file.path)
    if split.labels.max() >= (10 if is_cifar10 else 100):
        raise DataError(f"{file.path} is damaged: it has the label {split.labels.max()}. Download or copy it again.")
    return split


def _read_names(file: File) -> list[str]:
    with reading(file.path):
        if file.name.endswith(".txt"):
            return [line.strip() for line in file.read().decode("utf-8-sig").splitlines() if line.strip()]
        meta = _unpickle(file)
        return [_to_text(name) for name in meta.get("label_names") or meta["fine_label_names"]]


def _unpickle(file: File) -> dict[str, Any]:
    content = file.read()
    try:
        batch = pickles.Reader(len(content)).run(io.BytesIO(content))
    except pickles.Refusal as refusal:
        raise DataError(f"{file.path} is not a CIFAR batch: it {refusal}") from None
    return {_to_text(key): value for key, value in batch.items()}


def _to_text(value: str | bytes) -> str:
    return str(value) if isinstance(value, str) else value.decode("latin1")


def _to_array(value: np.ndarray | list[float]) -> np.ndarray:
    """A list must be flat, since one that holds itself many times over would fill the memory."""
    return value if isinstance(value, np.ndarray) else np.array([float(item) for item in value])
