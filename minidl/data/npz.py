"""NumPy's .npz, as Keras stores MNIST: the arrays x_train, y_train, x_test and y_test."""

import io
import math
import re
from pathlib import PurePath

import numpy as np

from minidl.data.files import DataError, File, list_archive, reading
from minidl.data.splits import Found, Split, make_split

_TRAIN_KEYS = [("x_train", "y_train"), ("train_images", "train_labels"), ("x", "y"), ("images", "labels")]
_TEST_KEYS = [("x_test", "y_test"), ("test_images", "test_labels")]
_PART = re.compile(r"(?P<split>train|test)[-_](?P<kind>imgs|images|labels)\.npz$")


def accepts(file: File) -> bool:
    return file.name.endswith(".npz")


def is_part(file: File) -> bool:
    """Whether it is named as one array of a set, as Kuzushiji's `k49-train-imgs.npz` is."""
    return _PART.search(file.name) is not None


def home(file: File, others: list[File]) -> PurePath:
    """What the files of one set share. Parts belong together if there are labels among them."""
    if not is_part(file):
        return file.path
    pattern = _PART.sub("*.npz", file.name)
    labels = (other for other in others if other.name.endswith("labels.npz") and other.path.parent == file.path.parent)
    is_in_set = any(_PART.sub("*.npz", other.name) == pattern for other in labels)
    return file.path.with_name(pattern) if is_in_set else file.path


def read(files: list[File]) -> Found:
    """Read one .npz file, or the parts of one set."""
    path, members = files[0].path, {}
    for file in files:
        arrays = list_archive(file)
        if len(arrays) == 1 and (part := _PART.search(file.name)):
            members[f"{part['split']}_{part['kind'].replace('imgs', 'images')}"] = arrays[0]
        elif len(files) > 1:
            raise DataError(f"{file.path} is named as one array of a set, but holds {len(arrays)}. Rename the file.")
        else:
            members = {array.name.removesuffix(".npy"): array for array in arrays}

    def read_split(spellings: list[tuple[str, str]]) -> tuple[Split | None, bool]:
        """And whether its images were rows."""
        for images, labels in spellings:
            if images in members and labels in members:
                pixels, source = _read_array(members[images]), f"{path} ({images}, {labels})"
                return make_split(pixels, _read_array(members[labels]), source), pixels.ndim == 2
            if images in members or labels in members:
                raise DataError(f"{path} must hold both {images} and {labels}, but it has {sorted(members)}.")
        return None, False

    train, is_flat = read_split(_TRAIN_KEYS)
    if train is None:
        raise DataError(
            f"{path} holds the arrays {sorted(members)}. "
            "Save it as np.savez(path, x_train=..., y_train=..., x_test=..., y_test=...)."
        )
    test, is_test_flat = read_split(_TEST_KEYS)
    return Found(train, test, is_flat=is_flat and (test is None or is_test_flat))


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
