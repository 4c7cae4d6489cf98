"""Turns Python loops over pointers into C functions: on first use, once for all shapes, and cached on disk."""

import contextlib
import functools
import hashlib
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import numba
from llvmlite import binding, ir
from numba import types
from numba.core import caching, cgutils
from numba.extending import intrinsic

# A loop's annotations are its C signature. Each of these is passed as one 64-bit word.
Floats: TypeAlias = Any
Doubles: TypeAlias = Any
Ints: TypeAlias = Any
_C_TYPES = {
    "int": types.int64,
    "Floats": types.CPointer(types.float32),
    "Doubles": types.CPointer(types.float64),
    "Ints": types.CPointer(types.int64),
}

# Numba's cache sees a change only in the file that defines a loop, and keeps a function's variants in numbered files
# that a failed write can leave swapped. So each loop is cached under a name that says all that its code depends on.
_BUILD = hashlib.sha256(
    repr(
        [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
        + [numba.__version__, numba.config.CPU_NAME, numba.config.CPU_FEATURES]
        + [binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()]
    ).encode()
).hexdigest()

# For functions that only loops call.
helper = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
inline = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True)


class Loop:
    """Decorates a function that is to run as machine code."""

    def __init__(self, function: Callable[..., None]) -> None:
        variant = repr([_BUILD, inspect.getclosurevars(function).nonlocals if function.__closure__ else None])
        function.__qualname__ = f"{function.__name__}_{hashlib.sha256(variant.encode()).hexdigest()[:12]}"
        self.function = function

    @functools.cached_property
    def address(self) -> int:
        return self.compiled.address

    @functools.cached_property
    def compiled(self) -> Any:
        """Numba's CFunc, which has the code's `address` and a `ctypes` wrapper."""
        parameters = inspect.signature(self.function).parameters.values()
        signature = types.void(*(_C_TYPES[parameter.annotation] for parameter in parameters))
        build = functools.partial(numba.cfunc, signature, error_model="numpy")
        with numba.core.event.install_listener("numba:run_pass", _Notice()):
            with contextlib.suppress(Exception):  # a damaged pickle raises errors of nearly every type
                return build(cache=True)(self.function)
            with contextlib.suppress(Exception):
                caching.FunctionCache(self.function).flush()
                return build(cache=True)(self.function)
            return build()(self.function)  # no folder can take the cache; a fault in the loop itself recurs here


@intrinsic
def call(_: Any, address: Any, arguments: Any) -> Any:
    """Call the C function at `address`. A loop that is called this way is compiled once, not into every caller."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        words = cgutils.unpack_tuple(builder, values[1], len(arguments))
        kind = ir.FunctionType(ir.VoidType(), [word.type for word in words])
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), words)

    return types.void(address, arguments), emit


class _Notice(numba.core.event.Listener):
    """Explains the wait. Numba runs no compiler pass for what it finds in its cache."""

    def on_start(self, event: Any) -> None:
        _announce()

    def on_end(self, event: Any) -> None:
        pass


@functools.cache
def _announce() -> None:
    print("minidl: compiling CPU kernels, which takes some seconds the first time", file=sys.stderr, flush=True)
