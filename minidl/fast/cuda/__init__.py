"""The GPU's fast kernels: cuDNN, cuBLAS and our own .cu files. Importing this package offers them to the seam."""

from minidl.fast.cuda import convolution, elementwise, losses, normalization, pooling, products, updates
from minidl.fast.cuda.planning import has_kernel, plan
from minidl.fast.cuda.program import DTYPES

__all__ = [
    "DTYPES",
    "convolution",
    "elementwise",
    "has_kernel",
    "losses",
    "normalization",
    "plan",
    "pooling",
    "products",
    "updates",
]
