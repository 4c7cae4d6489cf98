"""PyTorch's `utils`. `minidl.utils.data` is the same module as `minidl.data`, and `tensorboard` must be imported."""

import sys

from minidl import data
from minidl.utils import checkpoint

sys.modules[f"{__name__}.data"] = data

__all__ = ["checkpoint", "data"]
