"""One image file to an array, as a viewer would show it."""

from __future__ import annotations

import functools
import io
import os
import re
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from minidl.data.files import DataError, File, reading

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.ImageFile import ImageFile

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
_DEEP_COLOUR = re.compile(r"RGBA?;16[BLN]")  # the last letter is the order of the bytes


def read_image(path: str | os.PathLike[str], shape: tuple[int, ...], white: int = 255) -> np.ndarray:
    """Read an image file of any size and mode as uint8 of `shape`, which is (C, H, W) with C = 1 or 3.

    The image is turned upright by its EXIF tag and resized as a whole, without cropping. Transparent parts become
    white, or black behind a nearly white drawing. A file of 16 bits is scaled by the fewest of 8, 10, 12, 14 or 16 bits
    that hold both its pixels and `white`. To scale it as a data set was, pass that set's `white`.
    """
    if len(shape) != 3 or shape[0] not in (1, 3) or min(shape) < 1:
        raise ValueError(f"shape must be (channels, height, width) with 1 or 3 channels, not {tuple(shape)}.")
    return decode(File.on_disk(Path(path).expanduser()), shape, white)


def inspect(file: File) -> tuple[str, tuple[int, int]]:
    """The stored mode and the upright (height, width), from the header alone."""
    from PIL import ExifTags, Image

    with reading(file.path):
        image = _open(file)
        # PNG's own getexif would decode the pixels, to look for a tag behind them.
        is_sideways = _orientation(lambda: Image.Image.getexif(image)) in (5, 6, 7, 8)
        width, height = image.size
        if image.format == "TIFF":  # whether its size is already turned depends on Pillow's version
            tags = image.getexif()
            width, height = tags[ExifTags.Base.ImageWidth], tags[ExifTags.Base.ImageLength]
    return _stored_mode(image), (width, height) if is_sideways else (height, width)


def decode(file: File, shape: tuple[int, ...], white: int = 255) -> np.ndarray:
    """`read_image` for a file on disk or in an archive."""
    channels, height, width = shape
    image = as_shown(file, "L" if channels == 1 else "RGB", lambda: white, 4 * max(height, width))
    return np.array(np.atleast_3d(np.asarray(image.resize((width, height)))).transpose(2, 0, 1), order="C")


def as_shown(file: File, mode: str, white: Callable[[], int], least_side: int | None = None) -> Image:
    """The upright, opaque picture in Pillow's `mode`. `white` is only called for a file of more than 8 bits."""
    from PIL import Image

    with reading(file.path):
        stored = _open(file)
        has_more_bits = is_deep(_stored_mode(stored))
        if least_side:  # a large JPEG decodes much faster at a fraction of its size
            stored.draft(None, (least_side, least_side))
        stored.load()  # which turns a TIFF upright, and drops its tag
        turn = _TURNS.get(_orientation(stored.getexif))
        if stored.mode == "F":
            raise DataError(f"{file.path} has floating-point pixels of no known range. Save it with 8 or 16 bits.")
        image = _in_8_bits(stored, file, white()) if has_more_bits else stored
        if turn:
            image = image.transpose(Image.Transpose[turn])
        if image.has_transparency_data:
            image = _on_background(image.convert("RGBA"))
        return image.convert(mode)


def is_deep(mode: str) -> bool:
    """Whether a mode from `inspect` has more than 8 bits a channel."""
    return mode.startswith("I") or bool(_DEEP_COLOUR.fullmatch(mode))


def white_of(deep_files: Iterable[File], least: int = 255) -> int:
    """One scale for a whole set, so that a dark image stays darker than the others."""
    return max([least, *(_white_for(_levels(file)) for file in deep_files)])


def _white_for(levels: np.ndarray) -> int:
    bits = int(levels.max()).bit_length()
    return 2 ** (bits + bits % 2) - 1


def _in_8_bits(image: Image, file: File, least_white: int) -> Image:
    from PIL import Image

    levels = _levels(file)
    white = max(least_white, _white_for(levels))
    if levels.ndim == 3 and white == 2**16 - 1:  # Pillow has kept the high bytes
        return image
    scaled = Image.fromarray(np.rint(levels.clip(0) / np.float32(white / 255)).astype(np.uint8))
    if image.mode == "RGBA":
        scaled.putalpha(image.getchannel("A"))
    return scaled


def _levels(file: File) -> np.ndarray:
    """The grey or RGB values of a deep file, with all their bits."""
    with reading(file.path):
        image = _open(file)
        if image.mode.startswith("I"):
            return np.asarray(image)
        # Of a colour, Pillow keeps the high byte. Told that the bytes come the other way round, it keeps the low one.
        stored = _stored_mode(image)
        order = {"N": sys.byteorder[0].upper()}.get(stored[-1], stored[-1])
        swapped = stored[:-1] + ("L" if order == "B" else "B")
        low = _open(file)
        for index, tile in enumerate(low.tile):
            arguments = swapped if image.format == "PNG" else (swapped, *_decoder_arguments(low)[1:])
            low.tile[index] = tuple.__new__(type(tile), (*tile[:3], arguments))  # Pillow 10's tiles have no names
        return (np.asarray(image).astype(np.uint16) * 256 + np.asarray(low))[..., :3]


def _stored_mode(image: ImageFile) -> str:
    """Pillow's mode, which calls colours of 16 bits plain RGB, or else what its decoder calls them."""
    decoded = _decoder_arguments(image)[0] if image.format in ("PNG", "TIFF") and image.tile else ""
    return decoded if _DEEP_COLOUR.fullmatch(decoded) else image.mode


def _decoder_arguments(image: ImageFile) -> tuple[Any, ...]:
    arguments = image.tile[0][3]
    return arguments if isinstance(arguments, tuple) else (arguments,)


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


def _open(file: File) -> ImageFile:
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
