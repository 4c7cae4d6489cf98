"""torchvision's `datasets`, `transforms` and `utils`, for small images."""

from minidl.vision import datasets, transforms, utils

__all__ = ["datasets", "transforms", "utils"]
