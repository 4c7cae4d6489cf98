"""The stand-in's `RawModule`: it builds a .cu source with g++ and runs its kernels on the stand-in's arrays."""

import ctypes
import functools
import hashlib
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np

from tests.fast.cuda.strict_array import enqueue, ndarray

_HEADER = Path(__file__).with_name("cuda_on_cpu.h")
_BUILDS = Path(__file__).with_name("__pycache__")
# A misaligned load, which a CPU forgives and a GPU does not, ends the process.
_COMMAND = "g++ -std=c++17 -O1 -shared -fPIC -U_FORTIFY_SOURCE -fno-strict-aliasing -Wl,-Bsymbolic"
_COMMAND += " -fsanitize=alignment -fsanitize-undefined-trap-on-error -x c++ -"


@functools.cache
def is_available():
    """Whether there is a g++ that knows float16, as it does from version 12."""
    probe = ["g++", "-fsyntax-only", "-x", "c++", "-"]
    return bool(shutil.which("g++")) and not subprocess.run(probe, input=b"_Float16 x;", capture_output=True).returncode


@functools.cache
def _build(code):
    exports = "".join(f"EXPORT({name})\n" for name in re.findall(r"^KERNEL (\w+)", code, re.MULTILINE))
    text = _HEADER.read_text() + code + exports
    library = _BUILDS / f"{hashlib.sha256((_COMMAND + text).encode()).hexdigest()[:16]}.so"
    if not library.exists():
        _BUILDS.mkdir(exist_ok=True)
        unfinished = library.with_suffix(f".{os.getpid()}")  # other test processes may be building it too
        result = subprocess.run([*_COMMAND.split(), "-o", unfinished], input=text, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        unfinished.replace(library)
    return ctypes.CDLL(str(library))


def _by_value(argument, kind, size):
    """An argument's bytes, checked against its parameter. CuPy passes them on unchecked."""
    if kind == "p":
        if argument is None:
            return np.zeros(1, np.uintp)
        assert isinstance(argument, ndarray) and size in (argument.itemsize, 16), f"{argument.dtype} for {size} bytes"
        return np.array([argument.data.ptr], np.uintp)
    value = np.array(argument).reshape(1)
    assert (value.dtype.kind.replace("u", "i"), value.itemsize) == (kind, size), f"{value.dtype} for {kind}{size}"
    return value


class RawModule:
    def __init__(self, *, code, options):
        self.library = _build(code)

    def get_function(self, name):
        description = (ctypes.c_int * 64)()
        getattr(self.library, f"describe_{name}")(description)
        parameters = [(chr(kind), size) for kind, size in zip(description[::2], description[1::2], strict=True) if kind]
        run = getattr(self.library, f"launch_{name}")

        def launch(grid, block, arguments):
            (blocks,), (threads,) = grid, block
            assert 0 < blocks < 2**31 and 0 < threads <= 256
            values = [_by_value(argument, *kind) for argument, kind in zip(arguments, parameters, strict=True)]
            assert sum(value.nbytes for value in values) <= 4096

            def work():
                addresses = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
                assert run(blocks, threads, addresses), f"some threads of {name} miss a barrier"

            enqueue(work)

        return launch
