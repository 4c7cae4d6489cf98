"""What a model was trained from, so that `eval` and `--resume` notice data or source files that have changed."""

import itertools
import warnings
import zlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from minidl.data import ImageData
from minidl.data.discovery import readings
from minidl.support.specs import parse_spec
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


def white_of(origin: Mapping[str, Any]) -> int:
    """The `white` of a run's data. Runs that do not say took all deep images for 16 bits."""
    return origin.get("white", 2**16 - 1)


def as_trained(source: str, size: int | tuple[int, int] | None, origin: Mapping[str, Any]) -> tuple[ImageData, bool]:
    """The data as the run of this `origin` saw it, and True; or, if it is other data, as it reads today, and False."""
    found = readings(source, size, white_of(origin))
    today = next(found)
    for data in itertools.chain([today], found):
        for read in _READINGS:
            train, test = (replace(split, images=read(split.images)) for split in (data.train, data.test))
            if fingerprint(seen := replace(data, train=train, test=test)) == origin.get("data_fingerprint"):
                return seen, True
    return today, False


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
