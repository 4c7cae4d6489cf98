"""Changes to one image, which is a Pillow image or a tensor (C, H, W). `transforms.v2` is this module too."""

# ruff: noqa: F401
import sys

from minidl.vision.transforms import functional
from minidl.vision.transforms.fixed import (
    CenterCrop,
    Compose,
    ConvertImageDtype,
    Grayscale,
    Lambda,
    Normalize,
    Pad,
    PILToTensor,
    Resize,
    ToDtype,
    ToImage,
    ToPILImage,
    ToTensor,
)
from minidl.vision.transforms.functional import InterpolationMode
from minidl.vision.transforms.random import (
    ColorJitter,
    RandomAffine,
    RandomApply,
    RandomCrop,
    RandomErasing,
    RandomHorizontalFlip,
    RandomResizedCrop,
    RandomRotation,
    RandomVerticalFlip,
)

v2 = sys.modules[f"{__name__}.v2"] = sys.modules[__name__]
sys.modules[f"{__name__}.v2.functional"] = functional

__all__ = [name for name in dir() if name[0].isupper() or name in ("functional", "v2")]
