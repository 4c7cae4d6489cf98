"""Four other systems' operations, under their names and conventions. docs/porting.md is the table.

Every function returns new tensors and is differentiable, so none of them has a `*_gradient` twin.
"""

from minidl.compat import deepboof, dlib, paddle, tensorflow

__all__ = ["deepboof", "dlib", "paddle", "tensorflow"]
