"""CIFAR-10 and CIFAR-100, as binary records or as Python pickles. A pickle's code is never run."""

import io
import pickle
import re
from typing import Any

import numpy as np

from minidl.data.files import DataError, File, reading
from minidl.data.splits import Found, Split, make_split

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
            images, labels = _to_array(batch["data"]), _to_array(batch["labels" if is_cifar10 else "fine_labels"])
            split = make_split(images.reshape(-1, *_SHAPE), labels, file.path)
    if split.labels.max() >= (10 if is_cifar10 else 100):
        raise DataError(f"{file.path} is damaged: it has the label {split.labels.max()}. Download or copy it again.")
    return split


def _read_names(file: File) -> list[str]:
    with reading(file.path):
        if file.name.endswith(".txt"):
            return [line.strip() for line in file.read().decode("utf-8-sig").splitlines() if line.strip()]
        meta = _unpickle(file)
        return [_to_text(name) for name in meta.get("label_names") or meta["fine_label_names"]]


class _Call:
    """Stands in for the NumPy callables that a batch names. It only notes its arguments."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments
        self.state: tuple[Any, ...] = ()

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.state = state


class _InertUnpickler(pickle.Unpickler):
    def __init__(self, file: File, content: bytes) -> None:
        super().__init__(io.BytesIO(content), encoding="latin1")  # Python 2 wrote bytes as str
        self.path = file.path

    def find_class(self, module: str, name: str) -> type:
        is_numpy = module.split(".")[0] == "numpy"
        if is_numpy and name in ("ndarray", "dtype", "scalar", "_reconstruct", "_frombuffer"):
            return _Call
        if (module, name) == ("_codecs", "encode"):  # how Python 3 writes bytes for Python 2 to read
            return _Call
        raise DataError(f"{self.path} is not a CIFAR batch: it asks to run {module}.{name}, which was refused.")


def _unpickle(file: File) -> dict[str, Any]:
    import pickletools

    content = file.read()
    # The unpickler allocates whatever a length or a memo index claims. This dry run holds both to the file's size.
    for opcode, argument, _ in pickletools.genops(content):
        if opcode.name.endswith("PUT") and isinstance(argument, int) and argument > len(content):
            raise ValueError(f"it claims to hold {argument:,} objects")
    return {_to_text(key): value for key, value in _InertUnpickler(file, content).load().items()}


def _to_text(value: Any) -> str:
    return _to_bytes(value).decode("latin1")


def _to_bytes(value: Any) -> bytes:
    if isinstance(value, _Call):
        value = value.arguments[0]
    return value.encode("latin1") if isinstance(value, str) else bytes(memoryview(value))


def _to_array(value: Any) -> np.ndarray:
    """Build the array from the bytes that the pickle holds for it."""
    if isinstance(value, list):
        return np.array([_to_scalar(item) for item in value])
    if value.state:
        _, shape, dtype, is_fortran, data = value.state
    else:  # protocol 5
        data, dtype, shape, order = value.arguments
        is_fortran = order == "F"
    return _to_numbers(dtype, data).reshape(shape, order="F" if is_fortran else "C")


def _to_scalar(value: Any) -> float:
    return _to_numbers(*value.arguments).item() if isinstance(value, _Call) else value + 0


def _to_numbers(dtype: _Call, data: Any) -> np.ndarray:
    code, byte_order = _to_text(dtype.arguments[0]), _to_text(dtype.state[1])
    return np.frombuffer(_to_bytes(data), np.dtype(byte_order + code))
