"""One image file to an array, as a viewer would show it."""

from __future__ import annotations

import functools
import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from minidl.data.files import DataError, File, reading

if TYPE_CHECKING:
    from PIL.Image import Image

SUFFIXES: tuple[str, ...] = (
    ".png",
    ".jpg",
    ".jpeg",
    ".jfif",
    ".bmp",
    ".gif",
    ".webp",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
    ".pbm",
)
SUFFIXES += (".avif", ".heic", ".heif")  # which `is_readable` may turn down
EXPORT_ADVICE = "Pillow cannot read HEIC, and older versions cannot read AVIF: export the photos as JPEG."
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "WEBP", "TIFF", "PPM")
_TURNS = {  # what undoes each EXIF orientation
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
_LIGHT = 200  # a drawing brighter than this would vanish on white


def read_image(path: str | os.PathLike[str], shape: tuple[int, ...]) -> np.ndarray:
    """Read an image file of any size and mode as uint8 of `shape`, which is (C, H, W) with C = 1 or 3.

    The image is turned upright by its EXIF tag and resized as a whole, without cropping. Transparent parts become
    white, or black behind a nearly white drawing.
    """
    if len(shape) != 3 or shape[0] not in (1, 3) or min(shape) < 1:
        raise ValueError(f"shape must be (channels, height, width) with 1 or 3 channels, not {tuple(shape)}.")
    return decode(File.on_disk(Path(path).expanduser()), shape)


def inspect(file: File) -> tuple[str, tuple[int, int]]:
    """Pillow's mode and the upright (height, width), from the header alone."""
    from PIL import ExifTags, Image

    with reading(file.path):
        image = _open(file)
        # PNG's own getexif would decode the pixels, to look for a tag behind them.
        is_sideways = _orientation(lambda: Image.Image.getexif(image)) in (5, 6, 7, 8)
        width, height = image.size
        if image.format == "TIFF":  # whether its size is already turned depends on Pillow's version
            tags = image.getexif()
            width, height = tags[ExifTags.Base.ImageWidth], tags[ExifTags.Base.ImageLength]
    return image.mode, (width, height) if is_sideways else (height, width)


def decode(file: File, shape: tuple[int, ...]) -> np.ndarray:
    """`read_image` for a file on disk or in an archive."""
    from PIL import Image

    channels, height, width = shape
    with reading(file.path):
        image = _open(file)
        image.draft(None, (4 * max(height, width),) * 2)  # a large JPEG decodes much faster at a fraction of its size
        image.load()  # which turns a TIFF upright, and drops its tag
        if turn := _TURNS.get(_orientation(image.getexif)):
            image = image.transpose(Image.Transpose[turn])
        if image.mode == "F":
            raise DataError(f"{file.path} has floating-point pixels of no known range. Save it with 8 or 16 bits.")
        if image.mode.startswith("I"):  # 16 bits, which convert() would clip instead of scale
            image = Image.fromarray(np.rint(np.asarray(image).clip(0, 65535) / np.float32(257)).astype(np.uint8))
        if image.has_transparency_data:
            image = _on_background(image.convert("RGBA"))
        image = image.convert("L" if channels == 1 else "RGB").resize((width, height))
    return np.array(np.atleast_3d(np.asarray(image)).transpose(2, 0, 1), order="C")


def resize(images: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resize uint8 (N, C, H, W) with the filter that image files get."""
    from PIL import Image

    resized = np.empty((*images.shape[:2], height, width), np.uint8)
    for index in np.ndindex(images.shape[:2]):
        resized[index] = np.asarray(Image.fromarray(images[index]).resize((width, height)))
    return resized


def is_readable(file: File) -> bool:
    """Whether Pillow has a reader for a file of this name, which is one of `SUFFIXES`."""
    return not file.name.endswith((".heic", ".heif") if "AVIF" in _formats() else (".heic", ".heif", ".avif"))


@functools.cache
def _formats() -> tuple[str, ...]:
    from PIL import features

    return (*_FORMATS, "AVIF") if "avif" in features.get_supported_modules() else _FORMATS


def _orientation(read_tags: Callable[[], Any]) -> int:
    """The EXIF orientation, or 1. Cameras and editors write many a broken tag around good pixels."""
    from PIL import ExifTags

    try:
        return int(read_tags().get(ExifTags.Base.Orientation, 1))
    except Exception:
        return 1


def _open(file: File) -> Image:
    from PIL import Image

    content = file.read()
    try:
        return Image.open(io.BytesIO(content), formats=_formats())
    except Image.UnidentifiedImageError:
        if content[4:8] == b"ftyp":
            raise DataError(f"{file.path} is a HEIC or AVIF file, or a video. {EXPORT_ADVICE}") from None
        raise DataError(f"{file.path} is damaged, or not an image in one of {', '.join(_FORMATS)}.") from None
    except Image.DecompressionBombError as error:
        raise DataError(f"{file.path} is too large. {error} Scale it down first.") from None


def _on_background(rgba: Image) -> Image:
    from PIL import Image, ImageStat

    visible = ImageStat.Stat(rgba.convert("L"), mask=rgba.getchannel("A"))
    is_light = visible.sum[0] > _LIGHT * visible.count[0]
    return Image.alpha_composite(Image.new("RGBA", rgba.size, "black" if is_light else "white"), rgba)
