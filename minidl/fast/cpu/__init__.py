"""Fast float32 kernels for the CPU, compiled by llvmlite. Importing this package offers them to the seam.

    values, language, kernels, machine_code   the little language that kernels are written in
    planned, program, buffers, team           a kernel's launches become a table, which a team of threads runs
    arranging, generator, vector_math         the compiler's loop nests as kernels
    linking                                   a whole trace as one program
    gemm, layout, single                      what the other files build on; each of those has one kind of op

Kernels check no bounds, so each one's `accepts` and its Python half must.
"""

from minidl.fast.cpu import attention, convolution, losses, moves, pooling, products, updates
from minidl.fast.cpu.generator import DTYPES
from minidl.fast.cpu.linking import Linked as plan
from minidl.fast.cpu.linking import has_kernel

__all__ = [
    "DTYPES",
    "attention",
    "convolution",
    "has_kernel",
    "losses",
    "moves",
    "plan",
    "pooling",
    "products",
    "updates",
]
