"""The engine. Read `core`, `primitive` and `backward`, in that order. `modes` has the switches that they consult.

For a second reading: `storage` (views), `writes` (in-place changes), `dtypes`, `arguments`, `hooks`, `fusable` (the
seam for fast kernels), and last `methods`, which gives Tensor its PyTorch spellings. The ops are in `minidl.ops`.
"""

from minidl.tensor.core import Tensor

__all__ = ["Tensor"]
