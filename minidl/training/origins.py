"""What a model was trained from, so that `eval` and `--resume` notice data or source files that have changed."""

import warnings
import zlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from minidl.data import ImageData
from minidl.specs import parse_spec
from minidl.training.settings import Settings

# Version 0.1.0 read EMNIST sideways, and left a table of 0s and 1s unscaled. Its runs go on seeing their data so.
_READINGS: tuple[Callable[[np.ndarray], np.ndarray], ...] = (
    lambda images: images,
    lambda images: images.swapaxes(2, 3).copy(),
    lambda images: images // 255 if np.isin(images[0], (0, 255)).all() else images,
)


def fingerprint(data: ImageData) -> int:
    """A checksum that tells changed data from data that has only moved."""
    checksum = 0
    for array in (data.train.images, data.train.labels, data.test.images, data.test.labels):
        checksum = zlib.crc32(np.ascontiguousarray(array).data, checksum)
    return checksum


def as_trained(data: ImageData, wanted: int | None) -> ImageData | None:
    """`data` as the run with this fingerprint saw it, or None if it is other data."""
    for read in _READINGS:
        train, test = (replace(split, images=read(split.images)) for split in (data.train, data.test))
        if fingerprint(seen := replace(data, train=train, test=test)) == wanted:
            return seen
    return None


def source_checksums(settings: Settings) -> dict[str, int]:
    """Of the user's own model and norm files, by the option that names them. Line ends do not count."""
    files = {option: parse_spec(getattr(settings, option) or "").file for option in ("model", "norm")}
    return {
        option: zlib.crc32(Path(file).expanduser().read_bytes().replace(b"\r", b""))
        for option, file in files.items()
        if file
    }


def note_edited_sources(settings: Settings, earlier: dict[str, int]) -> None:
    for option, checksum in source_checksums(settings).items():
        if earlier.get(option, checksum) != checksum:
            warnings.warn(
                f"the file of --{option} {getattr(settings, option)} has been edited since this run was saved. "
                "If it now computes something else, the trained weights no longer fit it.",
                stacklevel=3,
            )
