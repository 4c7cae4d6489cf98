"""A CUDA graph, with the memory that it works in and the numbers that change between its launches."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import cupy

from minidl.backend.device import Array, explain_full_memory
from minidl.backend.replay import recording_graph


class Graph:
    def __init__(self) -> None:
        self.after_launch: list[Callable[[], Any]] = []
        self._graph: Any = None
        self._blocks: list[Any] = []  # all memory that the graph's temporaries use; nobody else may have it
        self._allocate_outside = cupy.cuda.get_allocator()
        self._unset: list[tuple[Array, Any]] = []
        self._live: list[tuple[Array, Callable[[], Any]]] = []
        self._uploaded: dict[int, Any] = {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Inside this block GPU work is recorded, and not run."""
        cupy.get_default_memory_pool().free_all_blocks()  # the plain call's temporaries would double the need
        blocks = self._blocks

        def new_block(size: int) -> Any:
            blocks.append(cupy.cuda.Memory(size))
            return cupy.cuda.MemoryPointer(blocks[-1], 0)

        pool = cupy.cuda.MemoryPool(new_block)
        stream = cupy.cuda.Stream(non_blocking=True)  # the default stream cannot record
        with stream, cupy.cuda.using_allocator(explain_full_memory(pool.malloc)):
            stream.begin_capture()
            token = recording_graph.set(self)
            try:
                yield
            except BaseException as error:
                with suppress(RuntimeError):  # an illegal call has also spoiled the recording
                    stream.end_capture()
                if type(error).__module__.startswith("cupy") or re.search("stream (is )?captur", str(error)):
                    raise RuntimeError(
                        f"this step cannot be captured ({error}). Boolean-mask indexing, sorting, CuPy's own @ and "
                        "whatever else waits for the GPU must stay outside it; where() can often replace a mask."
                    ) from error
                raise
            finally:
                recording_graph.reset(token)
            self._graph = stream.end_capture()

    def lasting_number(self, value: Any, dtype: Any) -> Array:
        """A 0-d array that starts as `value` and keeps its contents between launches."""
        with cupy.cuda.using_allocator(self._allocate_outside):  # the graph's own memory is overwritten by each launch
            number = cupy.empty((), dtype)
        self._unset.append((number, value))  # filling it now would be recorded
        return number

    def live_number(self, read: Callable[[], Any], dtype: Any) -> Array:
        """A 0-d array that holds `read()`, which is called once for each launch."""
        number = self.lasting_number(read(), dtype)
        self._live.append((number, read))
        return number

    def launch(self) -> None:
        """Queue the recorded work on the current stream."""
        numbers = self._unset or [(number, read()) for number, read in self._live]
        self._unset = []
        for number, value in numbers:
            if self._uploaded.get(id(number)) != value:
                number.fill(value)
                self._uploaded[id(number)] = value
        self._graph.launch()
        for action in self.after_launch:
            action()
