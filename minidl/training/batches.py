"""From stored bytes to the batches that a model sees."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from minidl.backend.device import Array, Device, move
from minidl.data import ImageData, Split, augment, load
from minidl.support.specs import Given
from minidl.tensor import Tensor
from minidl.tensor.core import wrap
from minidl.training.settings import Settings

_VALUES_AT_ONCE = 2**20
ORDER, AUGMENTATION, DROPOUT = 1, 2, 3


def stream(seed: int, purpose: int, position: int) -> np.random.Generator:
    """Random numbers that depend on nothing else, so that no draw elsewhere, and no restart, can shift them."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(purpose, position)))


def load_data(settings: Settings) -> ImageData:
    """The data set that `settings` names, at their image size."""
    return settings.data.value if isinstance(settings.data, Given) else load(settings.data, size=settings.image_size)


def limited(split: Split, limit: int | None) -> Split:
    """`limit` images, the same ones whatever the seed. Not the first ones, as files are often sorted by class."""
    if limit is None or limit >= len(split):
        return split
    chosen = np.sort(np.random.RandomState(0).permutation(len(split))[:limit])
    return Split(split.images[chosen], split.labels[chosen])


@dataclass(frozen=True)
class Inputs:
    """What a model takes: images of `shape`, (C, H, W), as (pixel / 255 - mean) / std with one pair a channel."""

    shape: tuple[int, ...]
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def measure(cls, images: np.ndarray) -> "Inputs":
        """The statistics of uint8 images (N, C, H, W). Counting each level needs no float copy of them."""
        shape, levels = images.shape[1:], np.arange(256) / 255
        parts = np.array_split(images, math.ceil(images.size / _VALUES_AT_ONCE))
        counts = [sum(np.bincount(part[:, c].ravel(), minlength=256) for part in parts) for c in range(shape[0])]
        shares = np.array(counts) / images[:, 0].size
        mean = (shares * levels).sum(1)
        std = np.sqrt((shares * (levels - mean[:, None]) ** 2).sum(1))
        return cls(shape, tuple(mean.tolist()), tuple(np.where(std > 0, std, 1).tolist()))

    def scale(self, images: Array, settings: Settings) -> Array:
        """uint8 (N, C, H, W) as floats on the settings' device. float16 runs take float32, which autocast narrows."""
        return self.scaling(settings)(images)

    def scaling(self, settings: Settings) -> Callable[[Array], Array]:
        """`scale` for many batches: the mean and std go to the device only once."""
        device, dtype = Device(settings.device), np.promote_types(settings.dtype, np.float32)
        mean, std = move(255 * np.array([self.mean, self.std], dtype)[:, :, None, None], device)
        return lambda images: (move(images, device).astype(dtype) - mean) / std


class Batches:
    """The training batches of a run, held on its device. Each follows from the seed and its step's number alone."""

    def __init__(self, split: Split, settings: Settings) -> None:
        self.settings, self.inputs = settings, Inputs.measure(split.images)
        self.images, self.labels = (move(array, Device(settings.device)) for array in (split.images, split.labels))
        self.sizes = batch_sizes(len(split), settings.batch_size)

    def __len__(self) -> int:
        return len(self.sizes)

    def starting_at(self, step: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Images and labels from this step of the run to the end of its epoch."""
        settings, (epoch, first) = self.settings, divmod(step, len(self))
        order = move(stream(settings.seed, ORDER, epoch).permutation(len(self.labels)), Device(settings.device))
        scale = self.inputs.scaling(settings)
        for number in range(first, len(self)):
            start = number * settings.batch_size
            chosen = order[start : start + self.sizes[number]]
            images = scale(self.images[chosen])
            rng = stream(settings.seed, AUGMENTATION, epoch * len(self) + number)
            images = augment(images, rng, flip=settings.flip, crop=settings.crop, cutout=settings.cutout)
            yield wrap(images), wrap(self.labels[chosen])


def batch_sizes(count: int, batch_size: int) -> list[int]:
    """A leftover of one image, or of under a quarter batch, has no statistics to speak of: it joins the last batch."""
    full, leftover = divmod(count, batch_size)
    if full and leftover < max(2, batch_size // 4):
        return [batch_size] * (full - 1) + [batch_size + leftover]
    return [batch_size] * full + [leftover]
