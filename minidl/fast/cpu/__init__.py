"""Fast float32 kernels for the CPU, compiled by Numba. Importing this package offers them to the seam.

    compiler, vectors, team, buffers    how a loop is compiled, vectorized, spread over threads and given memory
    layout, gemm                        transposition and the one matrix-product loop, which the rest build on
    arranging, generator, program       the compiler's loops, written with assembly and vector_math
    the other files                     one kind of op each

Loops take bare pointers and check no bounds, so each kernel's `accepts` and its Python half must.
"""

# ruff: noqa: F401
from minidl.fast.cpu import (
    adam,
    convolution,
    indexing,
    losses,
    normalization,
    pointwise,
    pooling,
    products,
    reductions,
)
