"""What `load` returns, and the checks that arrays pass on their way into it, whatever file they came from."""

import hashlib
import math
import unicodedata
from dataclasses import dataclass
from pathlib import PurePath
from typing import NamedTuple

import numpy as np

from minidl.data.files import DataError, File
from minidl.support.system import readable

MAX_CLASSES = 100_000
HELD_OUT_FRACTION = 0.1


@dataclass(frozen=True, eq=False, repr=False)
class Split:
    """`images`, uint8 of shape (N, C, H, W), and their `labels`, int64 of shape (N,). Both are NumPy arrays."""

    images: np.ndarray
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    def __repr__(self) -> str:
        return f"Split({len(self)} images of shape {self.images.shape[1:]})"


class HeldOut(Split):
    """A test split that `load` chose itself, and would choose otherwise if the data changed."""


@dataclass(frozen=True, eq=False)
class ImageData:
    """A `train` and a `test` split. Label `i` stands for `classes[i]`.

    `white` is the level of the files that became 255, such as 4095 for images of 12 bits.
    """

    train: Split
    test: Split
    classes: list[str]
    white: int = 255


class Found(NamedTuple):
    """What a reader found. Not every format has a test split or class names."""

    train: Split
    test: Split | None = None
    classes: list[str] | None = None
    white: int = 255
    is_flat: bool = False  # each image was a row, which does not say in what order its colours come


def make_split(images: np.ndarray, labels: np.ndarray, source: PurePath | str) -> Split:
    """Check arrays that were read from `source`, and bring them to the layout and dtypes of a Split."""
    images = _as_nchw(images, source)
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim != 1 or labels.dtype.kind not in "buif":
        raise DataError(
            f"{source}: labels must be one class number an image, not {labels.dtype} of shape {labels.shape}. "
            "If they are one-hot, store labels.argmax(1)."
        )
    if len(images) != len(labels):
        raise DataError(f"{source}: {len(images)} images but {len(labels)} labels. Do they belong together?")
    valid = (labels >= 0) & (labels < MAX_CLASSES) & (labels == np.round(labels))
    if not valid.all():
        index = valid.argmin()
        raise DataError(
            f"{source}: image {index} has the label {labels[index]}. "
            f"A label must be a whole number from 0 to {MAX_CLASSES - 1}."
        )
    return Split(np.require(_as_bytes(images, source), requirements=["C", "W"]), labels.astype(np.int64))


def runs_pixel_by_pixel(images: np.ndarray) -> bool:
    """Whether images that were read as three planes are smoother as R, G, B, R, G, B and so on."""

    def roughness(pictures: np.ndarray) -> float:
        return sum(np.square(np.diff(pictures.astype(np.float32), axis=axis)).mean() for axis in (2, 3))

    sample = images[:: math.ceil(len(images) / 200)]
    return images.shape[1] == 3 and roughness(pixel_by_pixel(sample)) < 0.9 * roughness(sample)


def pixel_by_pixel(images: np.ndarray) -> np.ndarray:
    N, C, H, W = images.shape
    return images.reshape(N, H, W, C).transpose(0, 3, 1, 2).copy()


def class_name(text: str) -> str:
    """One spelling for names that look alike: a Mac may store an accent apart from its letter."""
    return unicodedata.normalize("NFC", readable(text))


def upright(images: np.ndarray, file: File) -> np.ndarray:
    """EMNIST stores its 28 by 28 images column by column, and only the names of its files say so."""
    if file.name.startswith("emnist-") and images.size == len(images) * 784:
        return images.reshape(-1, 28, 28).swapaxes(1, 2)
    return images


def flat_image_shape(count: int) -> tuple[int, int, int] | None:
    """The (C, H, W) of a square grey or RGB image of `count` values, if there is one."""
    for channels in (1, 3):
        side = math.isqrt(count // channels)
        if side > 1 and channels * side * side == count:
            return channels, side, side
    return None


def first_copies(images: np.ndarray) -> np.ndarray:
    """For each image, the index of the first with the same pixels."""
    first: dict[bytes, int] = {}
    indices = [first.setdefault(hashlib.sha256(image.tobytes()).digest(), i) for i, image in enumerate(images)]
    return np.array(indices) if len(first) > 1 else np.arange(len(images))  # one picture throughout gives nothing away


def hold_out(split: Split, source: PurePath, originals: np.ndarray) -> tuple[Split, Split]:
    """Set a tenth of each class aside. Each image goes with the one that `originals` gives for it.

    The same data always gives the same choice, so `eval` sees `train`'s split.
    """
    if len(split) < 2:
        raise DataError(f"{source} holds one image, which is too few to train on and to test with.")
    # RandomState's stream is frozen, whereas Generator's may change with NumPy's version.
    order = np.random.RandomState(0).permutation(np.unique(originals))
    order = order[np.argsort(split.labels[order], kind="stable")]
    held = np.zeros(len(split), dtype=bool)
    for members in np.split(order, np.flatnonzero(np.diff(split.labels[order])) + 1):
        if len(members) > 1:
            held[members[: max(1, round(HELD_OUT_FRACTION * len(members)))]] = True
    held = held[originals]
    if not held.any():
        raise DataError(
            f"{source} has no test split, and no class has a second image to hold out, copies aside. Add images."
        )
    return Split(split.images[~held], split.labels[~held]), HeldOut(split.images[held], split.labels[held])


def _as_nchw(images: np.ndarray, source: PurePath | str) -> np.ndarray:
    if images.size == 0:
        raise DataError(f"{source} holds no images.")
    if images.ndim == 2 and (shape := flat_image_shape(images.shape[1])):
        return images.reshape(-1, *shape)
    if images.ndim == 3:
        return images[:, None]
    if images.ndim == 4:
        first, last = images.shape[1], images.shape[3]
        if first <= 4 and first <= last:
            return images
        if last <= 4:
            return images.transpose(0, 3, 1, 2)
    raise DataError(
        f"{source}: an array of shape {images.shape} is not a set of images. Use (N, H, W), (N, H, W, C) or "
        "(N, C, H, W) with up to 4 channels, or one square image a row."
    )


def _as_bytes(images: np.ndarray, source: PurePath | str) -> np.ndarray:
    if images.dtype == np.uint8:
        return images
    if images.dtype.kind not in "buif":
        raise DataError(f"{source}: pixels must be numbers, not {images.dtype}.")
    low, high = images.min(), images.max()
    if images.dtype.kind in "bf" and low >= 0 and high <= 1:
        return np.rint(images * np.float32(255)).astype(np.uint8)
    if low >= 0 and high <= 255 and np.array_equal(pixels := images.astype(np.uint8), images):
        return pixels
    raise DataError(
        f"{source}: pixels must be whole numbers from 0 to 255 or fractions from 0 to 1, but these are "
        f"{images.dtype} from {low} to {high}. Store them as they were before any normalization."
    )
