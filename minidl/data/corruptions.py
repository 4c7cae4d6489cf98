"""Corrupted test sets (arXiv:1903.12261): made from any images, or read from a download of CIFAR-10-C or MNIST-C.

The five severities have the strengths of CIFAR-10-C, but the images are not those of the published files.
"""

import io
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from minidl.data.files import DataError, reading
from minidl.data.splits import Split, make_split

if TYPE_CHECKING:
    from PIL.Image import Image

SEVERITIES = (1, 2, 3, 4, 5)
_AT_ONCE = 256  # images


def _noise(x: np.ndarray, spread: float, rng: np.random.RandomState) -> np.ndarray:
    return x + rng.normal(0, spread, x.shape)


def _blur(x: np.ndarray, spread: float, _: Any) -> np.ndarray:
    """The spread is in pixels of an image of side 32."""
    from scipy import ndimage

    return ndimage.gaussian_filter(x, spread * min(x.shape[2:]) / 32, mode="nearest", axes=(2, 3))


def _contrast(x: np.ndarray, factor: float, _: Any) -> np.ndarray:
    mean = x.mean((2, 3), keepdims=True)
    return mean + factor * (x - mean)


def _brightness(x: np.ndarray, more: float, _: Any) -> np.ndarray:
    """It raises each pixel's highest channel, and keeps its hue and saturation."""
    value = x.max(1, keepdims=True)
    return np.divide(x, value, out=np.ones_like(x), where=value > 0) * np.minimum(value + more, 1)


def _pixelate(x: np.ndarray, share: float, _: Any) -> np.ndarray:
    from PIL.Image import Resampling

    small = [max(1, int(share * side)) for side in x.shape[:1:-1]]
    return _by_pillow(x, lambda image: image.resize(small, Resampling.BOX).resize(image.size, Resampling.BOX))


def _jpeg(x: np.ndarray, quality: float, _: Any) -> np.ndarray:
    from PIL import Image

    def compressed(image: Image.Image) -> Image.Image:
        image.save(file := io.BytesIO(), "JPEG", quality=quality)
        return Image.open(file)

    return _by_pillow(x, compressed)


def _by_pillow(x: np.ndarray, change: Callable[["Image"], "Image"]) -> np.ndarray:
    """Three channels are a colour image, and any others are grey ones."""
    from PIL import Image

    pixels, is_colour = np.rint(255 * x).astype(np.uint8), x.shape[1] == 3
    pictures = pixels.transpose(0, 2, 3, 1) if is_colour else pixels.reshape(-1, *x.shape[2:])
    changed = np.array([np.asarray(change(Image.fromarray(picture))) for picture in pictures]) / 255
    return changed.transpose(0, 3, 1, 2) if is_colour else changed.reshape(x.shape)


# Each takes values from 0 to 1, and has a strength for each severity.
CORRUPTIONS = {
    "noise": (_noise, (0.04, 0.06, 0.08, 0.09, 0.1)),
    "blur": (_blur, (0.4, 0.6, 0.7, 0.8, 1)),
    "contrast": (_contrast, (0.75, 0.5, 0.4, 0.3, 0.15)),
    "brightness": (_brightness, (0.05, 0.1, 0.15, 0.2, 0.3)),
    "pixelate": (_pixelate, (0.95, 0.9, 0.85, 0.75, 0.65)),
    "jpeg": (_jpeg, (80, 65, 58, 50, 40)),
}


class Corruption(NamedTuple):
    """One kind at one severity. A downloaded one has the `files` of its images and its labels."""

    name: str
    severity: int
    files: tuple[Path, Path] | None = None

    def applied_to(self, test: Split) -> Split:
        """The same images give the same result, always."""
        if self.files:
            return self._read(*self.files, test)
        (change, strengths), rng = CORRUPTIONS[self.name], np.random.RandomState(0)
        images = np.empty_like(test.images)
        for start in range(0, len(test), _AT_ONCE):
            x = change(test.images[start : start + _AT_ONCE] / 255, strengths[self.severity - 1], rng)
            images[start : start + _AT_ONCE] = np.rint(255 * x.clip(0, 1))
        return Split(images, test.labels)

    def _read(self, images_file: Path, labels_file: Path, test: Split) -> Split:
        with reading(images_file):
            images, labels = np.load(images_file, "r"), np.load(labels_file)
        if labels_file.name == "labels.npy":  # CIFAR-10-C has its severities one after another
            images, labels = (np.array_split(each, len(SEVERITIES))[self.severity - 1] for each in (images, labels))
        found = make_split(np.array(images), labels, images_file)
        if found.images.shape[1:] != test.images.shape[1:] or found.labels.max() > test.labels.max():
            raise DataError(
                f"{images_file} has images of shape {found.images.shape[1:]} and labels up to {found.labels.max()}, "
                f"but the test set has {test.images.shape[1:]} and {test.labels.max()}. Give the --data it is from."
            )
        return found


def parse_corruptions(texts: Iterable[str]) -> list[Corruption]:
    """Each text is a name, a downloaded folder or one corruption in it, and then perhaps `:SEVERITY`."""
    found = []
    for text in map(str, texts):
        source, chosen = match.groups() if (match := re.fullmatch(r"(.+):\s*(-?\d+)", text)) else (text, None)
        offered = [Corruption(source, each) for each in SEVERITIES] if source in CORRUPTIONS else _downloaded(source)
        if not offered:
            raise ValueError(
                f"unknown corruption {source!r}. Choose from {', '.join(CORRUPTIONS)}, or give the unpacked folder of "
                "CIFAR-10-C or MNIST-C."
            )
        if not (wanted := [each for each in offered if chosen is None or each.severity == int(chosen)]):
            raise ValueError(f"{source} has the severities 1 to {offered[-1].severity}, and not {chosen}")
        found += wanted
    return list(dict.fromkeys(found))


def _downloaded(source: str) -> list[Corruption]:
    path, found = Path(source).expanduser().absolute(), []
    files = [path.with_suffix(".npy"), *path.glob("*.npy"), *path.glob("*/*.npy")] if source and path.name else []
    for file in sorted(file for file in files if file.is_file() and not file.name.startswith(".")):
        if file.name == "test_images.npy" and (labels := file.with_name("test_labels.npy")).is_file():
            found.append(Corruption(f"{file.parents[1].name}/{file.parent.name}", 1, (file, labels)))
        elif (labels := file.with_name("labels.npy")).is_file() and file != labels:
            found += [Corruption(f"{file.parent.name}/{file.stem}", each, (file, labels)) for each in SEVERITIES]
    return found
