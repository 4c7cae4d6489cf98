"""Image data sets by name or path, augmentation, and batching."""

from minidl.data.augmentation import augment
from minidl.data.images import read_image
from minidl.data.loading import load
from minidl.data.splits import ImageData, Split

__all__ = ["ImageData", "Split", "augment", "load", "read_image"]
