"""The engine. Read `tape`, `primitive` and `core` in that order, then any file of ops."""

from minidl.tensor.core import Tensor

__all__ = ["Tensor"]
