"""Process-wide performance settings. Entry points apply them; the library never does."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def configure_process() -> None:
    """Tune OpenMP and glibc's allocator for matting. Call it before torch is imported."""
    # Idle OpenMP threads then stop spinning soon, which frees their cores for the encoders.
    os.environ.setdefault("GOMP_SPINCOUNT", "20000")
    # Reuse large buffers: unmapping them and faulting them in again for each frame is slow.
    if _is_glibc() and "MALLOC_TRIM_THRESHOLD_" not in os.environ:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def release_freed_memory() -> None:
    """Return the freed buffers of every thread's arena to the operating system."""
    if _is_glibc():
        ctypes.CDLL(None).malloc_trim(0)


def get_cpu_count() -> int:
    """Return the number of cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _is_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"
