"""The GPU's fast kernels: cuDNN, cuBLAS and our own .cu files. Importing this package offers them to the seam."""

from minidl.fast.cuda import convolution, elementwise, losses, normalization, pooling, products, updates

__all__ = ["convolution", "elementwise", "losses", "normalization", "pooling", "products", "updates"]
