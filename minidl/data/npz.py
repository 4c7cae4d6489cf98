"""NumPy's .npz, as Keras stores MNIST: the arrays x_train, y_train, x_test and y_test."""

import io
import math

import numpy as np

from minidl.data.files import DataError, File, list_archive, reading
from minidl.data.splits import Found, Split, make_split

_TRAIN_KEYS = [("x_train", "y_train"), ("train_images", "train_labels"), ("x", "y"), ("images", "labels")]
_TEST_KEYS = [("x_test", "y_test"), ("test_images", "test_labels")]


def accepts(file: File) -> bool:
    return file.name.endswith(".npz")


def read(files: list[File]) -> Found:
    """Read one .npz file."""
    (file,) = files
    members = {member.name.removesuffix(".npy"): member for member in list_archive(file)}

    def read_split(spellings: list[tuple[str, str]]) -> Split | None:
        for images, labels in spellings:
            if images in members and labels in members:
                source = f"{file.path} ({images}, {labels})"
                return make_split(_read_array(members[images]), _read_array(members[labels]), source)
            if images in members or labels in members:
                raise DataError(f"{file.path} must hold both {images} and {labels}, but it has {sorted(members)}.")
        return None

    train = read_split(_TRAIN_KEYS)
    if train is None:
        raise DataError(
            f"{file.path} holds the arrays {sorted(members)}. "
            "Save it as np.savez(path, x_train=..., y_train=..., x_test=..., y_test=...)."
        )
    return Found(train, read_split(_TEST_KEYS))


def _read_array(member: File) -> np.ndarray:
    """np.load, except that it would allocate whatever the header claims."""
    content = member.read()
    stream = io.BytesIO(content)
    with reading(member.path):
        is_version_1 = np.lib.format.read_magic(stream) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
        shape, is_fortran, dtype = read_header(stream)
        if dtype.hasobject:
            raise DataError(f"{member.path} holds pickled objects, which could run code. Save an array of numbers.")
        if math.prod(shape) * dtype.itemsize != len(content) - stream.tell():
            raise ValueError(f"its header claims shape {shape}, and {len(content) - stream.tell():,} bytes follow")
        return np.frombuffer(content, dtype, offset=stream.tell()).reshape(shape, order="F" if is_fortran else "C")
