"""The transforms that draw no random numbers."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minidl.layers import Module
from minidl.tensor import Tensor
from minidl.vision.transforms import functional as F
from minidl.vision.transforms.functional import Fill, Interpolation, InterpolationMode, Picture, Size


class Compose(Module):
    """Applies `transforms` one after the other."""

    def __init__(self, transforms: Sequence[Callable[[Any], Any]]) -> None:
        self.transforms = transforms

    def forward(self, img: Any) -> Any:
        for transform in self.transforms:
            img = transform(img)
        return img


class Lambda(Module):
    """Applies a function."""

    def __init__(self, lambd: Callable[[Any], Any]) -> None:
        self.lambd = lambd

    def forward(self, img: Any) -> Any:
        return self.lambd(img)


class ToTensor(Module):
    """A Pillow image or an array (H, W, C) as a tensor (C, H, W). Bytes become floats from 0 to 1."""

    forward = staticmethod(F.to_tensor)


class PILToTensor(Module):
    """A Pillow image as a tensor (C, H, W) of bytes."""

    forward = staticmethod(F.pil_to_tensor)


class ToImage(Module):
    """As `PILToTensor`, but it takes arrays too, and lets tensors through."""

    def forward(self, img: Picture) -> Tensor:
        return img if isinstance(img, Tensor) else F.pil_to_tensor(img)


class ToDtype(Module):
    """Converts a tensor. With `scale`, the bytes 0 to 255 correspond to the floats 0 to 1."""

    def __init__(self, dtype: np.dtype, scale: bool = False) -> None:
        self.dtype, self.scale = np.dtype(dtype), scale

    def forward(self, img: Picture) -> Tensor:
        if not isinstance(img, Tensor):
            raise TypeError(f"{type(self).__name__} needs a tensor, got {type(img).__name__}. Put ToImage() before it.")
        if not self.scale or img.dtype == self.dtype or img.dtype.kind == self.dtype.kind == "f":
            return img.to(self.dtype)
        if img.dtype == np.uint8 and self.dtype.kind == "f":
            return img.to(self.dtype) / 255
        if img.is_floating_point() and self.dtype == np.uint8:
            return (img.float() * 255.999).to(self.dtype)  # so that each byte gets an equal share, and 1 fits
        raise TypeError(f"scaling goes between uint8 and floats, not from {img.dtype} to {self.dtype}.")


class ConvertImageDtype(ToDtype):
    """`ToDtype(dtype, scale=True)`."""

    def __init__(self, dtype: np.dtype) -> None:
        super().__init__(dtype, scale=True)


class ToPILImage(Module):
    """A tensor (C, H, W) or an array (H, W, C), of bytes or of floats from 0 to 1, as a Pillow image."""

    def __init__(self, mode: str | None = None) -> None:
        self.mode = mode

    def forward(self, pic: Tensor | np.ndarray) -> Picture:
        return F.to_pil_image(pic, self.mode)


class Normalize(Module):
    """(image - mean) / std for a tensor (..., C, H, W), with one mean and std for each channel or for all."""

    def __init__(self, mean: Any, std: Any, inplace: bool = False) -> None:
        self.mean, self.std, self.inplace = mean, std, inplace

    def forward(self, tensor: Tensor) -> Tensor:
        return F.normalize(tensor, self.mean, self.std, self.inplace)


class Grayscale(Module):
    """0.299 R + 0.587 G + 0.114 B, in one channel or three."""

    def __init__(self, num_output_channels: int = 1) -> None:
        self.num_output_channels = num_output_channels

    def forward(self, img: Picture) -> Picture:
        return F.to_grayscale(img, self.num_output_channels)


class Resize(Module):
    """To (height, width), or so that the shorter side has the one `size` given."""

    def __init__(
        self, size: Size, interpolation: Interpolation = InterpolationMode.BILINEAR, *, antialias: bool | None = True
    ) -> None:
        self.size, self.interpolation, self.antialias = size, interpolation, antialias

    def forward(self, img: Picture) -> Picture:
        return F.resize(img, self.size, self.interpolation, antialias=self.antialias)


class CenterCrop(Module):
    """The middle (height, width) of the image, with zeros around an image that is smaller."""

    def __init__(self, size: Size) -> None:
        self.size = F.as_pair(size)

    def forward(self, img: Picture) -> Picture:
        return F.center_crop(img, self.size)


class Pad(Module):
    """Adds a border: one width, (sides, top and bottom), or (left, top, right, bottom)."""

    def __init__(self, padding: Size, fill: Fill = 0, padding_mode: str = "constant") -> None:
        self.padding, self.fill, self.padding_mode = padding, fill, padding_mode

    def forward(self, img: Picture) -> Picture:
        return F.pad(img, self.padding, self.fill, self.padding_mode)
