"""Compiling and launching the kernels in the .cu files."""

import functools
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import cupy
import numpy as np

from minidl.backend.device import Array

THREADS = 256
_ENOUGH_BLOCKS = 1024  # several for each multiprocessor of the largest GPUs
_C_TYPES = {np.dtype("float16"): "Half", np.dtype("float32"): "float", np.dtype("float64"): "double"}
_SCALARS: dict[type, Any] = {bool: np.int32, int: np.int32, float: np.float64}


def supported(*arrays: Array | None) -> bool:
    """Whether the kernels take these arrays: floats, not empty, and well within the reach of 32-bit positions."""
    return all(array is None or (array.dtype in _C_TYPES and 0 < array.size <= 2**30) for array in arrays)


def real_type(array: Array) -> np.dtype:
    """The dtype that kernels compute in for `array`."""
    return np.promote_types(array.dtype, np.float32)


def pack_width(dtype: np.dtype, length: int) -> int:
    """How many neighbours a thread can load at once from rows of this length."""
    width = 16 // dtype.itemsize
    return 1 if length % width else width


def preamble(dtype: np.dtype, width: int, pool: int) -> str:
    definitions = f"struct Half;\ntypedef {_C_TYPES[dtype]} T;\nconstexpr int V = {width}, POOL = {pool};\n"
    return definitions + Path(__file__).with_name("common.cuh").read_text()


def source(file: str, dtype: np.dtype, width: int, pool: int) -> str:
    return preamble(dtype, width, pool) + Path(__file__).with_name(f"{file}.cu").read_text()


@functools.cache
def program(file: str, dtype: np.dtype, width: int = 1, pool: int = 1) -> Callable[..., None]:
    """`launch(kernel, blocks, threads, *arguments)` for one build of a .cu file. CuPy keeps the builds on disk.

    An int or bool argument is a C int, a float a double, and an array or None a pointer.
    """
    find = functools.cache(cupy.RawModule(code=source(file, dtype, width, pool), options=("--std=c++17",)).get_function)

    def launch(kernel: str, blocks: int, threads: int, *arguments: Any) -> None:
        values = tuple(_SCALARS[type(value)](value) if type(value) in _SCALARS else value for value in arguments)
        find(kernel)((blocks,), (threads,), values)

    return launch


def c_struct(layout: str, *fields: Any) -> np.ndarray:
    """A struct to pass by value, with a layout as for `struct.pack`. It does not keep its arrays alive."""
    values = [0 if field is None else field.data.ptr if isinstance(field, cupy.ndarray) else field for field in fields]
    packed = struct.pack(layout, *values)
    return np.frombuffer(packed, f"V{len(packed)}")


def blocks_for(count: int, per_block: int = THREADS) -> int:
    return -(-count // per_block)


def threads_for(count: int, limit: int = THREADS) -> int:
    """The least power of two that covers `count`, or else `limit`."""
    return min(1 << (count - 1).bit_length(), limit)


class Tiling(NamedTuple):
    """How blocks share an array of shape (outer, rows, channels): see common.cuh."""

    blocks: int
    threads: int
    chunks: int
    argument: np.ndarray


@functools.lru_cache(1024)
def tiling(outer: int, rows: int, channels: int, width: int, split_rows: bool = True) -> Tiling:
    packs = channels // width
    depth = threads_for(rows, THREADS // threads_for(packs, 32))  # a warp reads along a row, as far as that goes
    columns = threads_for(packs, THREADS // depth)
    tiles = outer * blocks_for(packs, columns)
    chunks = min(blocks_for(rows, 4 * depth), blocks_for(_ENOUGH_BLOCKS, tiles)) if split_rows else 1
    return Tiling(tiles * chunks, depth * columns, chunks, c_struct("5i", outer, rows, channels, chunks, columns))
