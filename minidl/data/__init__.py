"""Image data sets by name or path, augmentation, and batching."""

from minidl.data.augmentation import augment
from minidl.data.datasets import Dataset, Subset, TensorDataset, random_split
from minidl.data.discovery import load
from minidl.data.images import read_image
from minidl.data.loader import DataLoader, default_collate
from minidl.data.splits import ImageData, Split

__all__ = [
    "DataLoader",
    "Dataset",
    "ImageData",
    "Split",
    "Subset",
    "TensorDataset",
    "augment",
    "default_collate",
    "load",
    "random_split",
    "read_image",
]
