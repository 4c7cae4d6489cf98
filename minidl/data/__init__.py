"""Image data sets by name or path, augmentation, and batching."""

from minidl.data.augmentation import augment
from minidl.data.datasets import ConcatDataset, Dataset, Subset, TensorDataset, random_split
from minidl.data.discovery import load
from minidl.data.images import read_image
from minidl.data.loader import DataLoader, default_collate
from minidl.data.samplers import (
    BatchSampler,
    RandomSampler,
    Sampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)
from minidl.data.splits import ImageData, Split

__all__ = [
    "BatchSampler",
    "ConcatDataset",
    "DataLoader",
    "Dataset",
    "ImageData",
    "RandomSampler",
    "Sampler",
    "SequentialSampler",
    "Split",
    "Subset",
    "SubsetRandomSampler",
    "TensorDataset",
    "WeightedRandomSampler",
    "augment",
    "default_collate",
    "load",
    "random_split",
    "read_image",
]
