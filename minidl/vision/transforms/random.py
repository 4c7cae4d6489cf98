"""The transforms that draw anew on each call, from the stream that `manual_seed` sets."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from minidl.backend.random import host_stream
from minidl.layers import Module
from minidl.ops.creation import randn
from minidl.tensor import Tensor
from minidl.vision.transforms import functional as F
from minidl.vision.transforms.fixed import Compose
from minidl.vision.transforms.functional import Fill, Interpolation, InterpolationMode, Picture, Size

_Range = float | Sequence[float]


class _Sometimes(Module):
    def __init__(self, p: float = 0.5) -> None:
        if not 0 <= p <= 1:
            raise ValueError(f"p is a probability from 0 to 1, not {p!r}.")
        self.p = p

    def forward(self, img: Picture) -> Picture:
        return self._change(img) if host_stream().random() < self.p else img

    _change: Callable[..., Picture]


class RandomHorizontalFlip(_Sometimes):
    """Mirrors left and right with probability `p`."""

    _change = staticmethod(F.hflip)


class RandomVerticalFlip(_Sometimes):
    """Mirrors top and bottom with probability `p`."""

    _change = staticmethod(F.vflip)


class RandomApply(_Sometimes):
    """Applies all of `transforms` with probability `p`."""

    def __init__(self, transforms: Sequence[Callable[[Any], Any]], p: float = 0.5) -> None:
        super().__init__(p)
        self._change = Compose(transforms)


class RandomErasing(_Sometimes):
    """With probability `p`, sets a box of a tensor to `value`, or to draws from N(0, 1) if that is "random".

    `scale` is the range of the box's share of the area, and `ratio` that of its height over its width.
    """

    def __init__(
        self,
        p: float = 0.5,
        scale: Sequence[float] = (0.02, 0.33),
        ratio: Sequence[float] = (0.3, 3.3),
        value: float | Sequence[float] | str = 0,
        inplace: bool = False,
    ) -> None:
        super().__init__(p)
        self.scale, self.ratio, self.value, self.inplace = (
            _range("scale", scale),
            _range("ratio", ratio),
            value,
            inplace,
        )

    def _change(self, img: Picture) -> Picture:
        if not isinstance(img, Tensor):
            raise TypeError("RandomErasing needs a tensor. Put it after ToTensor().")
        C, H, W = img.shape[-3:]
        for height, width in _boxes(H * W, self.scale, self.ratio):
            if height < H and width < W:
                top, left = _place(H - height, W - width)
                img = img if self.inplace else img.clone()
                is_noise = self.value == "random"
                patch = randn(C, height, width) if is_noise else Tensor(np.array(self.value, float).reshape(-1, 1, 1))
                img[..., top : top + height, left : left + width] = patch.to(img)
                break
        return img


class RandomCrop(Module):
    """A window of `size` at a random place, after `Pad(padding, fill, padding_mode)`."""

    def __init__(
        self,
        size: Size,
        padding: Size | None = None,
        pad_if_needed: bool = False,
        fill: Fill = 0,
        padding_mode: str = "constant",
    ) -> None:
        self.size, self.padding, self.pad_if_needed = F.as_pair(size), padding, pad_if_needed
        self.fill, self.padding_mode = fill, padding_mode

    def forward(self, img: Picture) -> Picture:
        if self.padding is not None:
            img = F.pad(img, self.padding, self.fill, self.padding_mode)
        (H, W), (height, width) = F.height_and_width(img), self.size
        if height > H or width > W:
            if not self.pad_if_needed:
                raise ValueError(f"cannot crop {self.size} from an image of {(H, W)}. Pass pad_if_needed=True.")
            img = F.pad(img, (max(width - W, 0), max(height - H, 0)), self.fill, self.padding_mode)
        return F.crop(img, *_place(abs(H - height), abs(W - width)), height, width)


class RandomResizedCrop(Module):
    """A random window, resized to `size`. `scale` is the range of its share of the area, `ratio` of width / height."""

    def __init__(
        self,
        size: Size,
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        interpolation: Interpolation = InterpolationMode.BILINEAR,
        antialias: bool | None = True,
    ) -> None:
        self.size, self.scale, self.ratio = F.as_pair(size), _range("scale", scale), _range("ratio", ratio)
        self.interpolation, self.antialias = interpolation, antialias

    def forward(self, img: Picture) -> Picture:
        H, W = F.height_and_width(img)
        for width, height in _boxes(H * W, self.scale, self.ratio):
            if 0 < height <= H and 0 < width <= W:
                top, left = _place(H - height, W - width)
                break
        else:  # the largest middle part that has an allowed shape
            height, width = min(H, round(W / self.ratio[0])), min(W, round(H * self.ratio[1]))
            top, left = (H - height) // 2, (W - width) // 2
        return F.resize(F.crop(img, top, left, height, width), self.size, self.interpolation, antialias=self.antialias)


class RandomRotation(Module):
    """Turns counterclockwise by an angle from (low, high), or from -degrees to degrees."""

    def __init__(
        self,
        degrees: _Range,
        interpolation: Interpolation = InterpolationMode.NEAREST,
        expand: bool = False,
        center: Sequence[float] | None = None,
        fill: Fill = 0,
    ) -> None:
        self.degrees, self.interpolation = _range("degrees", degrees), interpolation
        self.expand, self.center, self.fill = expand, center, fill

    def forward(self, img: Picture) -> Picture:
        angle = host_stream().uniform(*self.degrees)
        return F.rotate(img, angle, self.interpolation, self.expand, self.center, self.fill)


class RandomAffine(Module):
    """Shears, turns, scales and moves. `translate` is the largest move, as shares of the width and the height.

    `shear` is a range of degrees along x, or four numbers for x and y.
    """

    def __init__(
        self,
        degrees: _Range,
        translate: Sequence[float] | None = None,
        scale: Sequence[float] | None = None,
        shear: _Range | None = None,
        interpolation: Interpolation = InterpolationMode.NEAREST,
        fill: Fill = 0,
        center: Sequence[float] | None = None,
    ) -> None:
        self.degrees, self.scale = _range("degrees", degrees), _range("scale", scale or (1, 1))
        self.translate = translate or (0, 0)
        if len(self.translate) != 2 or not all(0 <= share <= 1 for share in self.translate):
            raise ValueError(f"translate must be two shares from 0 to 1, not {translate!r}.")
        shears = (shear[:2], shear[2:]) if isinstance(shear, Sequence) else (shear, None)
        self.shear = tuple(_range("shear", each or 0) for each in shears)
        self.interpolation, self.fill, self.center = interpolation, fill, center

    def forward(self, img: Picture) -> Picture:
        draw, sides = host_stream().uniform, F.height_and_width(img)[::-1]
        move = [round(side * draw(-share, share)) for side, share in zip(sides, self.translate, strict=True)]
        angle, scale, *shear = (draw(*each) for each in (self.degrees, self.scale, *self.shear))
        return F.affine(img, angle, move, scale, shear, self.interpolation, self.fill, self.center)


class ColorJitter(Module):
    """Changes four things in random order. Each argument is a range, or the most that a draw strays from no change."""

    def __init__(self, brightness: _Range = 0, contrast: _Range = 0, saturation: _Range = 0, hue: _Range = 0) -> None:
        self.brightness = _factors("brightness", brightness)
        self.contrast = _factors("contrast", contrast)
        self.saturation = _factors("saturation", saturation)
        self.hue = _range("hue", hue) if hue else None

    def forward(self, img: Picture) -> Picture:
        stream, spans = host_stream(), (self.brightness, self.contrast, self.saturation, self.hue)
        adjustments = (F.adjust_brightness, F.adjust_contrast, F.adjust_saturation, F.adjust_hue)
        for index in stream.permutation(4):
            if span := spans[index]:
                img = adjustments[index](img, stream.uniform(*span))
        return img


def _range(name: str, value: _Range, middle: float = 0) -> tuple[float, float]:
    ends = tuple(value) if isinstance(value, Sequence) else (middle - value, middle + value)
    if len(ends) != 2 or ends[0] > ends[1]:
        raise ValueError(f"{name} must be (low, high) or a number that is not negative, not {value!r}.")
    return ends[0], ends[1]


def _factors(name: str, value: _Range) -> tuple[float, float] | None:
    low, high = _range(name, value or 0, middle=1)
    return (max(low, 0), high) if value else None


def _place(spare_rows: int, spare_columns: int) -> tuple[int, int]:
    return divmod(int(host_stream().integers((spare_rows + 1) * (spare_columns + 1))), spare_columns + 1)


def _boxes(area: int, scale: tuple[float, float], ratio: tuple[float, float]) -> Iterator[tuple[int, int]]:
    """Ten tries at two sides. Their product is a share of `area`, and the logarithm of their quotient is uniform."""
    draw = host_stream().uniform
    for _ in range(10):
        side, stretch = math.sqrt(area * draw(*scale)), math.exp(draw(math.log(ratio[0]), math.log(ratio[1])) / 2)
        yield round(side * stretch), round(side / stretch)
