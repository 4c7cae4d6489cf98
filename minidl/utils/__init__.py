"""PyTorch's spelling: `minidl.utils.data` is the same module as `minidl.data`."""

import sys

from minidl import data

sys.modules[f"{__name__}.data"] = data

__all__ = ["data"]
