"""Real CuPy and real NVRTC on a machine without a GPU:  python -m tests.fast.cuda.mock_driver ARCH [PYTEST ARGS]

CuPy 14.3 takes its CUDA functions from the capsules of cuda.bindings, and this puts Python functions in their place.
Kernels are compiled and counted but never run, so no value means anything. What it shows is the memory that is held,
the work that is queued, and the calls that a stream capture forbids. cuDNN and cuBLAS only note their calls.
"""

import ctypes
import itertools
import mmap
import os
import site
import sys
from pathlib import Path
from types import SimpleNamespace

_CAPACITY = 15 << 30
_OUT_OF_MEMORY, _FORBIDDEN_IN_CAPTURE = 2, 900
_NO_RESERVE = 0x4000
_INT = 0xFFFFFFFF  # every argument arrives as 64 bits, and the upper half of a C int is arbitrary
# By cudaDeviceAttr: limits on threads, blocks and shared memory; the warp's size; multiprocessors and their threads.
_ATTRIBUTES = {1: 1024, 2: 1024, 3: 1024, 4: 64, 5: 2**31 - 1, 6: 65535, 7: 65535, 8: 49152, 10: 32, 16: 40, 39: 1024}
_MAJOR, _MINOR = 75, 76


def _put(address, value, kind=ctypes.c_uint64):
    kind.from_address(address).value = value


class Driver:
    """A card of 15 GiB. A method with the name of a CUDA function answers for it; all others succeed and do nothing."""

    def __init__(self, architecture):
        self.work = []  # the names of the kernels, copies and library calls that have been queued or recorded
        self.recorded = []  # the work of the latest graph
        self.replays = self.uploads = self.waits = 0
        self.violations = []
        self.search_room = 0  # the bytes that cuDNN's latest search was given
        self._attributes = _ATTRIBUTES | {_MAJOR: architecture // 10, _MINOR: architecture % 10}
        self._blocks, self._kernel_names, self._kept = {}, {}, []
        self._handles = itertools.count(1024, 8)
        self._capturing = None  # a stream
        self._message = ctypes.create_string_buffer(b"an error from the mock driver")

    def held(self):
        """Bytes of device memory."""
        return sum(map(len, self._blocks.values()))

    def queue(self, name, stream):
        self.work.append(name)
        if self._capturing and stream != self._capturing:
            self.violations.append(f"{name} on another stream")
        elif self._capturing:
            self.recorded.append(name)

    def forbid_in_capture(self, what):
        if self._capturing:
            self.violations.append(what)
            return _FORBIDDEN_IN_CAPTURE

    def _new_handle(self, out, *_):
        _put(out, next(self._handles))

    cudaStreamCreate = cudaStreamCreateWithFlags = cudaStreamCreateWithPriority = cudaEventCreateWithFlags = _new_handle
    cudaGraphInstantiate = cudaGraphInstantiateWithFlags = cuModuleLoadData = _new_handle

    # The device

    def cudaDriverGetVersion(self, out, *_):
        _put(out, 12090, ctypes.c_int)

    cudaRuntimeGetVersion = getLocalRuntimeVersion = cudaDriverGetVersion

    def cudaGetErrorName(self, *_):
        return ctypes.addressof(self._message)

    cudaGetErrorString = cudaGetErrorName

    def cudaGetDevice(self, out, *_):
        _put(out, 0, ctypes.c_int)

    cuCtxGetDevice = cudaGetDevice

    def cudaGetDeviceCount(self, out, *_):
        _put(out, 1, ctypes.c_int)

    def cudaGetDeviceProperties(self, out, *_):
        ctypes.memmove(out, b"Mock\0", 5)

    def cudaDeviceGetAttribute(self, out, key, *_):
        _put(out, self._attributes.get(key & _INT, 0), ctypes.c_int)

    def cuCtxGetCurrent(self, out, *_):
        _put(out, 1)

    # Memory

    def cudaMalloc(self, out, size, *_):
        if self.held() + size > _CAPACITY:
            return _OUT_OF_MEMORY
        block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
        self._blocks[address := ctypes.addressof(ctypes.c_char.from_buffer(block))] = block
        _put(out, address)

    def cudaFree(self, address, *_):
        if self._blocks.pop(address, None):
            self.forbid_in_capture("freeing memory, which waits for the device")

    def cudaHostAlloc(self, out, size, *_):
        self._kept.append(ctypes.create_string_buffer(size))
        _put(out, ctypes.addressof(self._kept[-1]))

    def cudaMemGetInfo(self, free, total, *_):
        _put(free, _CAPACITY - self.held())
        _put(total, _CAPACITY)

    def cudaPointerGetAttributes(self, out, *_):
        _put(out, 2)  # device memory, on device 0

    def is_on_device(self, address):
        return address in self._blocks or any(0 <= address - at < len(block) for at, block in self._blocks.items())

    def cudaMemcpyAsync(self, target, source, size, kind, stream, *_):
        if self.is_on_device(target) and self.is_on_device(source):
            return self.queue("copy", stream)
        if self.is_on_device(source):
            ctypes.memset(target, 0, size)
        else:
            self.uploads += 1
        return self.forbid_in_capture("a copy to or from the host")

    def cudaMemcpy(self, target, source, size, kind, *_):
        return self.cudaMemcpyAsync(target, source, size, kind, 0)

    def cudaMemsetAsync(self, address, value, size, stream, *_):
        self.queue("fill", stream)

    def cudaMemset(self, *_):
        self.queue("fill", 0)

    # Kernels and graphs

    def cuModuleGetFunction(self, out, module, name, *_):
        self._kernel_names[handle := next(self._handles)] = ctypes.string_at(name).decode()
        _put(out, handle)

    def cuFuncGetAttribute(self, out, *_):
        _put(out, 1024, ctypes.c_int)

    def cuLaunchKernel(self, function, blocks, _y, _z, threads, _ty, _tz, shared_bytes, stream, *_):
        if not (0 < blocks & _INT < 2**31 and 0 < threads & _INT <= 1024):
            self.violations.append(f"a launch of {blocks & _INT} blocks of {threads & _INT} threads")
        self.queue(self._kernel_names[function], stream)

    def cudaDeviceSynchronize(self, *_):
        self.waits += 1
        return self.forbid_in_capture("waiting for the device")

    cudaStreamSynchronize = cudaEventSynchronize = cudaDeviceSynchronize

    def cudaStreamBeginCapture(self, stream, *_):
        self._capturing, self.recorded = stream, []

    def cudaStreamEndCapture(self, stream, out, *_):
        self._capturing = None
        self._new_handle(out)

    def cudaStreamIsCapturing(self, stream, out, *_):
        _put(out, stream == self._capturing, ctypes.c_int)

    def cudaGraphLaunch(self, *_):
        self.replays += 1

    # Taking the real one's place

    def _answer(self, name):
        method = getattr(self, name, lambda *_: 0)

        def answer(*arguments):
            try:
                return method(*arguments) or 0
            except Exception as error:  # ctypes would print it and go on
                self.violations.append(f"the mock's {name} raised {error!r}")
                return 1

        return answer

    def install(self):
        from cuda import pathfinder
        from cuda.bindings import cydriver, cyruntime

        api, pointer = ctypes.pythonapi, ctypes.c_void_p
        api.PyCapsule_GetName.restype, api.PyCapsule_GetName.argtypes = pointer, [ctypes.py_object]
        api.PyCapsule_New.restype, api.PyCapsule_New.argtypes = ctypes.py_object, [pointer] * 3
        function_type = ctypes.CFUNCTYPE(*[ctypes.c_uint64] * 12)
        for capsules in (cyruntime.__pyx_capi__, cydriver.__pyx_capi__):
            for name, capsule in list(capsules.items()):
                self._kept += [capsule, function := function_type(self._answer(name))]
                capsules[name] = api.PyCapsule_New(ctypes.cast(function, pointer), api.PyCapsule_GetName(capsule), None)

        folder = str(Path(pathfinder.__file__).parents[2])  # NVRTC and CUDA's headers lie beside it, off the usual path
        site.getsitepackages = lambda: [folder]
        find, load = pathfinder.load_nvidia_dynamic_lib, ctypes.CDLL
        pathfinder.load_nvidia_dynamic_lib = lambda name: (
            SimpleNamespace(abs_path=f"/mock/lib{name}.so") if name in ("cudnn", "cublas") else find(name)
        )
        ctypes.CDLL = lambda path, *rest, **options: (
            _Library(self) if str(path).startswith("/mock/") else load(path, *rest, **options)
        )
        os.environ["CUPY_ACCELERATORS"] = ""  # CuPy's precompiled CUB would go past the mock, to the real driver


class _Library:
    """cuDNN or cuBLAS. Each search finds one algorithm, which needs no workspace."""

    def __init__(self, driver):
        self._driver, self._stream = driver, 0

    def __getattr__(self, name):
        def call(*arguments):
            if "SetStream" in name:
                self._stream = arguments[1].value or 0
            elif name.startswith("cudnnFind"):
                arguments[9].contents.value = 1
                self._driver.search_room = arguments[-1].value
                self._driver.forbid_in_capture("timing cuDNN's algorithms")
            elif name.endswith("_v7"):
                arguments[6].contents.value = 1
            elif name.startswith(("cudnnConvolution", "cublasGemm")):
                self._driver.queue(name, self._stream)
            return 91900 if name == "cudnnGetVersion" else 12090 if name.endswith("CudartVersion") else 0

        return call


def main(architecture, *arguments):
    import pytest

    driver = Driver(int(architecture.removeprefix("sm_")))
    driver.install()

    class Plugin:
        @pytest.fixture(name="driver", autouse=True)
        def checked_driver(self):
            yield driver
            violations, driver.violations = driver.violations, []
            assert not violations

    status = pytest.main(list(arguments), plugins=[Plugin()])
    sys.stdout.flush()
    os._exit(status)  # at an ordinary exit the functions above would die before CuPy, which still calls them


if __name__ == "__main__":
    main(*sys.argv[1:])
