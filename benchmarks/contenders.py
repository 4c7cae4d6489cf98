"""Each contender in a process of its own, so that neither's threads or allocator can disturb the other's."""

import multiprocessing
import os
from contextlib import contextmanager, suppress
from unittest import mock

# With glibc's defaults, PyTorch returns its large buffers to the system and spends much of a step in page faults.
# Its tuning guide advises another allocator, and this setting has the same effect. minidl runs without it.
FAIR_ALLOCATOR = {"GLIBC_TUNABLES": "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=17179869184"}


@contextmanager
def contender(work, *arguments, is_peer):
    """Run `work(pipe, *arguments)` in a new process, and give the other end of that pipe."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=work, args=(theirs, *arguments))
    with mock.patch.dict(os.environ, FAIR_ALLOCATOR if is_peer else {}):
        process.start()
    theirs.close()
    try:
        yield ours
    finally:
        with suppress(OSError):
            ours.send(False)  # asks it to end
        process.join(10)
        process.kill()
