"""IDX, the format of MNIST: the bytes 00 00 08, the number of axes, their lengths as big-endian uint32, the data."""

import math
import re
import struct
from pathlib import PurePath

import numpy as np

from minidl.data.files import DataError, File, check_size
from minidl.data.splits import Found, Split, make_split, upright

_NAME = re.compile(r"(?P<set>.*?)(?P<split>train|t10k|test)[-_.](?P<kind>images|labels)[-_.]idx\d[-_.](ubyte|int)")


def accepts(file: File) -> bool:
    return _NAME.fullmatch(file.name) is not None


def home(file: File) -> PurePath:
    """What the files of one set share: their folder and, where sets share a folder as EMNIST's do, a prefix."""
    folder = file.path.parent
    if _NAME.fullmatch(folder.name.lower()):  # Kaggle puts each file into a folder of the same name
        folder = folder.parent
    return folder / f"{_prefix(file)}*" if _prefix(file) else folder


def read(files: list[File]) -> Found:
    """Read the two or four files of one data set."""
    has_test = _find(files, False, "images") or _find(files, False, "labels")
    return Found(read_split(files, train=True), read_split(files, train=False) if has_test else None)


def is_complete(files: list[File], train: bool) -> bool:
    """Whether both files of the training or the test split are there."""
    return all(_find(files, train, kind) for kind in ("images", "labels"))


def read_split(files: list[File], train: bool) -> Split:
    """Read the training or the test split. `files` are sorted, so an unpacked file comes before its .gz."""

    def find(kind: str, axes: int) -> File:
        if file := _find(files, train, kind):
            return file
        name = f"{_prefix(files[0])}{'train' if train else 't10k'}-{kind}-idx{axes}-ubyte"
        raise FileNotFoundError(f"{files[0].path.parent} lacks {name}. Put it there, gzipped or not.")

    images, labels = find("images", 3), find("labels", 1)
    pixels, classes = _read_array(images, (3, 4)), _read_array(labels, (1,))
    return make_split(upright(pixels, images), classes, f"{images.path} and {labels.path}")


def _find(files: list[File], train: bool, kind: str) -> File | None:
    for file in files:
        if (match := _NAME.fullmatch(file.name)) and (match["split"] == "train", match["kind"]) == (train, kind):
            return file
    return None


def _prefix(file: File) -> str:
    return _NAME.sub(r"\g<set>", file.name)


def _read_array(file: File, allowed_axes: tuple[int, ...]) -> np.ndarray:
    content = file.read()
    is_qmnist_labels = content.startswith(b"\0\0\x0c\x02") and allowed_axes == (1,)  # rows of int32, the class first
    if not is_qmnist_labels and (len(content) < 4 or not content.startswith(b"\0\0\x08")):
        raise DataError(
            f"{file.path} is not an IDX file of bytes: it starts with {content[:4].hex(' ')}, not 00 00 08."
        )
    axes = content[3]
    if axes not in allowed_axes and not is_qmnist_labels:
        raise DataError(f"{file.path} holds {axes} axes, not {allowed_axes[0]}. Were images and labels swapped?")
    start = 4 + 4 * axes
    if len(content) < start:
        raise DataError(f"{file.path} is cut off inside its header. Download or copy it again.")
    shape = struct.unpack_from(f">{axes}I", content, 4)
    promised, present = math.prod(shape) * (4 if is_qmnist_labels else 1), len(content) - start
    check_size(file.path, promised)
    if present != promised or promised == 0:
        raise DataError(
            f"{file.path} is {'cut off' if present < promised else 'damaged'}: its header promises shape {shape}, "
            f"or {promised:,} bytes, and {present:,} follow. Download or copy it again."
        )
    if is_qmnist_labels:
        return np.frombuffer(content, ">i4", offset=start).reshape(shape)[:, 0]
    return np.frombuffer(content, np.uint8, offset=start).reshape(shape)
