"""A CUDA graph, with the memory that it works in and the numbers that change between its launches."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import cupy

from minidl.backend.device import Array, explain_full_memory
from minidl.backend.replay import recording_graph


def _on_stream(allocate: Callable[[int], Any], stream: Any) -> Callable[[int], Any]:
    """CuPy's pool reuses memory only on the stream that it was taken on."""

    def allocator(size: int) -> Any:
        with stream:
            return allocate(size)

    return allocator


def _pointer(address: int, size: int, owner: Any) -> Any:
    memory = cupy.cuda.UnownedMemory(address, size, owner, cupy.cuda.runtime.getDevice())
    return cupy.cuda.MemoryPointer(memory, 0)


class Graph:
    def __init__(self) -> None:
        self.after_launch: list[Callable[[], Any]] = []
        self.may_postpone = False  # whether nothing in the step looks at running statistics once they have moved
        self._graph: Any = None
        self._blocks: list[Any] = []  # all memory that the graph's temporaries use; nobody else may have it
        self._addresses: set[int] = set()  # of those temporaries
        self._allocate_outside = _on_stream(cupy.cuda.get_allocator(), cupy.cuda.get_current_stream())
        self._postponed: dict[Callable[[list[Any]], None], list[Any]] = defaultdict(list)
        self._unset: list[tuple[Array, Any]] = []
        self._live: list[tuple[Array, Callable[[], Any]]] = []
        self._uploaded: dict[int, Any] = {}

    def _private_allocator(self) -> Callable[[int], Any]:
        """A pool in blocks that return to CuPy's own once the graph, and every array made in it, has gone.

        CuPy never frees a dead pool's memory. So this pool only borrows its blocks, and each array owns them instead.
        """
        blocks, addresses, allocate_outside = self._blocks, self._addresses, self._allocate_outside

        def new_block(size: int) -> Any:
            blocks.append(allocate_outside(size))
            return _pointer(blocks[-1].ptr, size, owner=None)

        def allocate(size: int) -> Any:
            chunk = pool.malloc(size)
            addresses.add(chunk.ptr)
            return _pointer(chunk.ptr, size, owner=(chunk, blocks))

        pool = cupy.cuda.MemoryPool(new_block)
        return allocate

    def owns(self, array: Array) -> bool:
        """Whether the array's memory was allocated in the recording."""
        return array.data.mem.ptr in self._addresses

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Inside this block GPU work is recorded, and not run."""
        cupy.get_default_memory_pool().free_all_blocks()  # now, since freeing would spoil the recording
        stream = cupy.cuda.Stream(non_blocking=True)  # the default stream cannot record
        with stream, cupy.cuda.using_allocator(explain_full_memory(self._private_allocator())):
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

    def postpone(self, launch_all: Callable[[list[Any]], None], job: Any) -> None:
        """Leave a small job for `catch_up`, which starts all of its kind with one `launch_all(jobs)`."""
        self._postponed[launch_all].append(job)

    def catch_up(self) -> None:
        while self._postponed:
            launch_all, jobs = self._postponed.popitem()
            launch_all(jobs)

    def lasting(self, shape: tuple[int, ...], value: Any, dtype: Any) -> Array:
        """An array that starts full of `value`, and keeps its contents between launches."""
        with cupy.cuda.using_allocator(self._allocate_outside):  # the graph's own memory is overwritten by each launch
            array = cupy.empty(shape, dtype)
        self._unset.append((array, value))  # filling it now would be recorded
        return array

    def live_number(self, read: Callable[[], Any], dtype: Any) -> Array:
        """A 0-d array that holds `read()`, which is called once for each launch."""
        number = self.lasting((), read(), dtype)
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
