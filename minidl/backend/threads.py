"""How many threads the CPU kernels use, and the lock that lets only one thread compile."""

import ctypes
import functools
import math
import os
import sys
import threading
from pathlib import Path

_chosen: int | None = None
_rivals = 1

# Held while code is imported on first use, planned or compiled. A fork waits for it, since the child would inherit that
# work half done, and not the thread that does it.
compiling = threading.RLock()
if sys.platform != "win32":
    os.register_at_fork(before=compiling.acquire, after_in_parent=compiling.release, after_in_child=compiling.release)


def set_num_threads(count: int) -> None:
    """Let the fast CPU kernels use `count` threads. Without them, NumPy's own settings decide."""
    global _chosen
    if not isinstance(count, int) or count < 1:
        raise ValueError(f"set_num_threads needs a whole number of at least 1, got {count!r}")
    _chosen = count


def get_num_threads() -> int:
    """The count from `set_num_threads`, else OMP_NUM_THREADS, else the CPUs that this process may use."""
    return _chosen or _default_count()


def share_cores(processes: int) -> None:
    """Run on this process's share of the threads. Work is cut up as for all of them, so no result changes."""
    global _rivals
    _rivals = processes


def running_threads() -> int:
    return max(1, get_num_threads() // _rivals)


@functools.cache
def _default_count() -> int:
    asked = os.environ.get("OMP_NUM_THREADS", "")
    if asked.isdecimal() and int(asked) > 0:
        return int(asked)
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if sys.platform == "darwin":  # jobs are cut evenly, so each would wait for an efficiency core
        cpus = _performance_cores(ctypes.CDLL(None)) or cpus
    return min(cpus, _container_limit(Path("/sys/fs/cgroup")) or cpus)


def _performance_cores(libc: ctypes.CDLL) -> int:
    """How many of its fastest cores a Mac has, or 0 before macOS 12."""
    count = ctypes.c_int(0)
    size = ctypes.c_size_t(ctypes.sizeof(count))
    libc.sysctlbyname(
        b"hw.perflevel0.physicalcpu", ctypes.pointer(count), ctypes.pointer(size), None, ctypes.c_size_t(0)
    )
    return count.value


def _container_limit(cgroup: Path) -> int | None:
    """The CPU quota of `docker run --cpus`, which affinity does not show. Versions 2 and 1 of cgroups differ."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = " ".join((cgroup / name).read_text() for name in names).split()
        except OSError:
            continue
        return math.ceil(int(quota) / int(period)) if quota.isdecimal() else None
    return None
