"""What the transforms do once their random numbers are drawn.

An image is a Pillow image or a tensor (..., H, W), and comes back as the same kind. Pillow resamples both kinds.
"""

import enum
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from minidl.layers.functional import interpolate
from minidl.ops.creation import as_tensor
from minidl.ops.elementwise import where
from minidl.ops.shapes import cat, stack
from minidl.tensor import Tensor
from minidl.tensor.dtypes import get_default_dtype

Picture = Any  # a Pillow image or a tensor
Size = int | Sequence[int]
Fill = float | Sequence[float] | None


class InterpolationMode(enum.Enum):
    NEAREST = "nearest"
    BILINEAR = "bilinear"
    BICUBIC = "bicubic"
    BOX = "box"
    HAMMING = "hamming"
    LANCZOS = "lanczos"


Interpolation = InterpolationMode | int  # or one of Pillow's numbers

# Between kinds of image


def pil_to_tensor(pic: Image.Image | np.ndarray) -> Tensor:
    """A Pillow image or an array (H, W, C) as a tensor (C, H, W) of the same values."""
    return Tensor(_planes(pic))


def to_tensor(pic: Image.Image | np.ndarray) -> Tensor:
    """As `pil_to_tensor`, but bytes become floats from 0 to 1."""
    planes = _planes(pic.convert("L") if getattr(pic, "mode", None) == "1" else pic)  # type: ignore[union-attr]
    return Tensor(np.divide(planes, 255, dtype=get_default_dtype()) if planes.dtype == np.uint8 else planes)


def to_pil_image(pic: Tensor | np.ndarray, mode: str | None = None) -> Image.Image:
    """A tensor (C, H, W) or an array (H, W, C), of bytes or of floats from 0 to 1, as a Pillow image."""
    pixels = np.moveaxis(np.array(pic.detach().cpu().numpy(), ndmin=3), 0, -1) if isinstance(pic, Tensor) else pic
    if not isinstance(pixels, np.ndarray) or (pixels := np.atleast_3d(pixels)).ndim != 3 or pixels.shape[2] > 4:
        raise ValueError(f"expected one image of up to 4 channels, got {getattr(pic, 'shape', type(pic).__name__)}.")
    if pixels.dtype.kind == "f" and mode != "F":
        pixels = (pixels * 255).clip(0, 255).astype(np.uint8)
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    if mode not in (None, image.mode):
        raise ValueError(f"these pixels have the mode {image.mode}, not {mode}. Call convert({mode!r}) on the result.")
    return image


def _planes(pic: Image.Image | np.ndarray) -> np.ndarray:
    if not isinstance(pic, Image.Image | np.ndarray):
        raise TypeError(f"expected a Pillow image or an array, got {type(pic).__name__}. Is ToTensor there twice?")
    if (pixels := np.asarray(pic)).ndim not in (2, 3):
        raise ValueError(f"expected one image (H, W) or (H, W, C), got shape {pixels.shape}.")
    return (pixels[None] if pixels.ndim == 2 else pixels.transpose(2, 0, 1)).copy()


# Colours


def normalize(tensor: Tensor, mean: Any, std: Any, inplace: bool = False) -> Tensor:
    """(tensor - mean) / std for a tensor (..., C, H, W), with one mean and std for each channel or for all."""
    if not (isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.ndim >= 3):
        raise TypeError(
            "Normalize needs a float tensor (C, H, W). Put it after ToTensor() or ToDtype(..., scale=True)."
        )
    mean, std = (np.asarray(each, tensor.dtype).reshape(-1, 1, 1) for each in (mean, std))
    if not {len(mean), len(std)} <= {1, tensor.shape[-3]} or not std.all():
        raise ValueError(
            f"Normalize needs a mean and a std other than 0 for each of the image's {tensor.shape[-3]} channels, "
            f"got {mean.ravel()} and {std.ravel()}."
        )
    result = (tensor - as_tensor(mean, device=tensor.device)) / as_tensor(std, device=tensor.device)
    return tensor.copy_(result) if inplace else result


def to_grayscale(img: Picture, num_output_channels: int = 1) -> Picture:
    """0.299 R + 0.587 G + 0.114 B, in one channel or three."""
    if num_output_channels not in (1, 3):
        raise ValueError(f"num_output_channels must be 1 or 3, not {num_output_channels!r}.")
    if isinstance(img, Tensor):
        return cat([_grey(img)] * num_output_channels, -3)
    return _checked(img).convert("L").convert("L" if num_output_channels == 1 else "RGB")


def adjust_brightness(img: Picture, brightness_factor: float) -> Picture:
    """A factor of 0 gives black, and 1 changes nothing."""
    if isinstance(img, Tensor):
        return _blend(img, 0, brightness_factor)
    return ImageEnhance.Brightness(_checked(img)).enhance(brightness_factor)


def adjust_contrast(img: Picture, contrast_factor: float) -> Picture:
    """A factor of 0 gives the image's mean grey, and 1 changes nothing."""
    if isinstance(img, Tensor):
        return _blend(img, _in_floats(_grey(img)).mean((-3, -2, -1), keepdim=True), contrast_factor)
    return ImageEnhance.Contrast(_checked(img)).enhance(contrast_factor)


def adjust_saturation(img: Picture, saturation_factor: float) -> Picture:
    """A factor of 0 gives a grey image, and 1 changes nothing."""
    if isinstance(img, Tensor):
        return img if _is_grey(img) else _blend(img, _grey(img), saturation_factor)
    return ImageEnhance.Color(_checked(img)).enhance(saturation_factor)


def adjust_hue(img: Picture, hue_factor: float) -> Picture:
    """Turn the colour wheel by this fraction of a full turn."""
    if isinstance(img, Tensor):
        return img if _is_grey(img) else _turn_hue(img, hue_factor)
    if len(_checked(img).getbands()) == 1:
        return img
    hue, *others = img.convert("HSV").split()
    table = [(level + int(hue_factor * 255)) % 256 for level in range(256)]
    return Image.merge("HSV", [hue.point(table), *others]).convert(img.mode)


def _turn_hue(img: Tensor, turns: float) -> Tensor:
    """Each pixel keeps its highest and its lowest value. Hues are in sixths of a turn from red."""
    values = _in_floats(img)
    (red, green, blue), high = values.unbind(-3), values.amax(-3)
    spread = high - values.amin(-3)
    divisor = where(spread > 0, spread, 1)
    hue = where(high == green, 2 + (blue - red) / divisor, 4 + (red - green) / divisor)
    hue = where(high == red, (green - blue) / divisor, hue) + 6 * turns
    distances = stack([((hue - own + 3) % 6 - 3).abs() for own in (0, 2, 4)], -3)  # from red, green and blue
    turned = high.unsqueeze(-3) - spread.unsqueeze(-3) * (distances - 1).clamp(0, 1)
    return (turned if img.is_floating_point() else turned.round()).to(img.dtype)


def _blend(img: Tensor, other: Tensor | float, factor: float) -> Tensor:
    white = 1 if img.is_floating_point() else np.iinfo(img.dtype).max
    return (factor * _in_floats(img) + (1.0 - factor) * other).clamp(0, white).to(img.dtype)


def _grey(img: Tensor) -> Tensor:
    if _is_grey(img):
        return img
    red, green, blue = _in_floats(img).split(1, -3)
    return (0.2989 * red + 0.587 * green + 0.114 * blue).to(img.dtype)


def _is_grey(img: Tensor) -> bool:
    if img.ndim < 3 or img.shape[-3] not in (1, 3):
        raise ValueError(f"colours are changed in a tensor (..., C, H, W) with 1 or 3 channels, not {img.shape}.")
    return img.shape[-3] == 1


def _in_floats(img: Tensor) -> Tensor:
    return img if img.is_floating_point() else img.float()


# Geometry


def hflip(img: Picture) -> Picture:
    return img.flip(-1) if isinstance(img, Tensor) else _checked(img).transpose(Image.Transpose.FLIP_LEFT_RIGHT)


def vflip(img: Picture) -> Picture:
    return img.flip(-2) if isinstance(img, Tensor) else _checked(img).transpose(Image.Transpose.FLIP_TOP_BOTTOM)


def pad(img: Picture, padding: Size, fill: Fill = 0, padding_mode: str = "constant") -> Picture:
    """`padding` is one number, (sides, top and bottom), or (left, top, right, bottom)."""
    border = tuple(padding) if isinstance(padding, Sequence) else (padding,)
    if len(border) not in (1, 2, 4) or min(border) < 0:
        raise ValueError(f"padding must be 1, 2 or 4 numbers of pixels, none negative, not {padding!r}.")
    left, top, right, bottom = border * (4 // len(border))
    if padding_mode not in ("constant", "edge", "reflect", "symmetric"):
        raise ValueError(f"padding_mode must be constant, edge, reflect or symmetric, not {padding_mode!r}.")
    if padding_mode == "constant" and not isinstance(img, Tensor):
        return _by_pillow(img, fill, lambda image, colour: ImageOps.expand(image, (left, top, right, bottom), colour))
    (H, W), planes = height_and_width(img), img.cpu().numpy() if isinstance(img, Tensor) else _planes(img)
    if padding_mode == "constant":
        padded = np.empty((*planes.shape[:-2], top + H + bottom, left + W + right), planes.dtype)
        padded[...] = np.reshape(fill, (-1, 1, 1)) if isinstance(fill, Sequence) else fill or 0
        padded[..., top : top + H, left : left + W] = planes
    else:
        widths = [(0, 0)] * (planes.ndim - 2) + [(top, bottom), (left, right)]
        padded = np.pad(planes, widths, padding_mode)  # type: ignore[call-overload]
    if isinstance(img, Tensor):
        return Tensor(padded).to(img.device)
    result = img.crop((-left, -top, W + right, H + bottom))  # which keeps the mode and the palette
    result.frombytes(Image.fromarray(padded[0] if len(padded) == 1 else padded.transpose(1, 2, 0)).tobytes())
    return result


def crop(img: Picture, top: int, left: int, height: int, width: int) -> Picture:
    """The window of this size and place. It is 0 where it hangs over the edge."""
    H, W = height_and_width(img)
    if isinstance(img, Tensor) and 0 <= top <= H - height and 0 <= left <= W - width:
        return img[..., top : top + height, left : left + width]
    box = left, top, left + width, top + height
    return _by_pillow(img, 0, lambda image, _: image.crop(box)) if isinstance(img, Tensor) else img.crop(box)


def center_crop(img: Picture, output_size: Size) -> Picture:
    size = as_pair(output_size)
    spare = [have - want for have, want in zip(height_and_width(img), size, strict=True)]
    top, left = (round(each / 2) if each > 0 else int(each / 2) for each in spare)
    return crop(img, top, left, *size)


def resize(
    img: Picture,
    size: Size,
    interpolation: Interpolation = InterpolationMode.BILINEAR,
    *,
    antialias: bool | None = True,
) -> Picture:
    """To (height, width), or so that the shorter side has the one `size` given."""
    (H, W), (height, width) = height_and_width(img), as_pair(size)
    if np.size(size) == 1:
        height, width = height * H // min(H, W), width * W // min(H, W)
    if isinstance(img, Tensor) and _filter(interpolation) == Image.Resampling.NEAREST:
        # For tensors, torchvision goes by a pixel's corner, where Pillow goes by its centre.
        return interpolate(img.reshape(-1, 1, H, W), (height, width)).reshape(*img.shape[:-2], height, width)
    if not antialias and isinstance(img, Tensor):
        # Without smoothing, PyTorch's cubic is not Pillow's, even where the image grows.
        if _filter(interpolation) != Image.Resampling.BILINEAR:
            raise ValueError("antialias=False works with bilinear and nearest interpolation only, so leave it out.")
        resized = interpolate(_in_floats(img).reshape(-1, 1, H, W), (height, width), mode="bilinear")
        resized = resized if img.is_floating_point() else resized.round()
        return resized.to(img.dtype).reshape(*img.shape[:-2], height, width)
    return _by_pillow(img, 0, lambda image, _: image.resize((width, height), _filter(interpolation)))


def rotate(
    img: Picture,
    angle: float,
    interpolation: Interpolation = InterpolationMode.NEAREST,
    expand: bool = False,
    center: Sequence[float] | None = None,
    fill: Fill = None,
) -> Picture:
    """By `angle` degrees counterclockwise. With `expand`, the image grows to hold all of the result."""
    pivot, resampling = None if center is None else (center[0], center[1]), _filter(interpolation)
    return _by_pillow(img, fill, lambda image, colour: image.rotate(angle, resampling, expand, pivot, None, colour))


def affine(
    img: Picture,
    angle: float,
    translate: Sequence[float],
    scale: float,
    shear: float | Sequence[float],
    interpolation: Interpolation = InterpolationMode.NEAREST,
    fill: Fill = None,
    center: Sequence[float] | None = None,
) -> Picture:
    """Shear along x and then y, turn clockwise and scale, all about the centre; then move by (x, y). In degrees."""
    H, W = height_and_width(img)
    pivot = np.array((W / 2, H / 2) if center is None else center)
    cos, sin = math.cos(math.radians(angle)), math.sin(math.radians(angle))
    along_x, along_y = np.tan(np.radians(np.append(shear, 0)[:2]))
    # Pillow asks where each new pixel comes from, so this undoes the steps, the last one first.
    back = np.array([[1, along_x], [0, 1]]) @ [[1, 0], [along_y, 1]] @ [[cos, sin], [-sin, cos]] / scale
    matrix = np.column_stack([back, pivot - back @ (pivot + translate)]).ravel().tolist()

    def moved(image: Image.Image, colour: Any) -> Image.Image:
        return image.transform((W, H), Image.Transform.AFFINE, matrix, _filter(interpolation), fillcolor=colour)

    return _by_pillow(img, fill, moved)


def _by_pillow(img: Picture, fill: Fill, change: Callable[[Image.Image, Any], Image.Image]) -> Picture:
    """`change(image, colour)`. A tensor goes through it a plane at a time, in float32."""
    channels = (img.shape[-3:-2] or (1,))[0] if isinstance(img, Tensor) else len(_checked(img).getbands())
    colour = list(fill) if isinstance(fill, Sequence) else [fill or 0]
    if len(colour := colour * channels if len(colour) == 1 else colour) != channels:
        raise ValueError(f"fill must be one value, or one for each of the image's {channels} channels, not {fill!r}.")
    if not isinstance(img, Tensor):
        return change(
            img, colour[0] if img.mode == "F" else tuple(map(int, colour)) if channels > 1 else int(colour[0])
        )
    planes = img.cpu().numpy().reshape(-1, *height_and_width(img)).astype(np.float32)
    changed = np.array([change(Image.fromarray(plane), colour[i % channels]) for i, plane in enumerate(planes)])
    if img.dtype.kind in "iu":
        changed = changed.round().clip(np.iinfo(img.dtype).min, np.iinfo(img.dtype).max)
    return Tensor(changed.reshape(*img.shape[:-2], *changed.shape[1:]).astype(img.dtype)).to(img.device)


def _filter(interpolation: Interpolation) -> Image.Resampling:
    if isinstance(interpolation, int):
        return Image.Resampling(interpolation)
    return Image.Resampling[InterpolationMode(interpolation).name]


def _checked(img: Picture) -> Image.Image:
    if not isinstance(img, Image.Image):
        raise TypeError(f"expected a Pillow image or a tensor, got {type(img).__name__}. Start with ToPILImage().")
    return img


def height_and_width(img: Picture) -> tuple[int, ...]:
    return img.shape[-2:] if isinstance(img, Tensor) else _checked(img).size[::-1]


def as_pair(size: Size) -> tuple[int, int]:
    """(height, width), from those two or from one side."""
    sides = tuple(size) if isinstance(size, Sequence) else (size,)
    if len(sides) not in (1, 2) or min(sides) < 1:
        raise ValueError(f"size must be a positive number of pixels or (height, width), not {size!r}.")
    return int(sides[0]), int(sides[-1])
