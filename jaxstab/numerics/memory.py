"""The memory and cores that this process may use, and a check that an allocation will fit."""

import contextlib
import math
import os
import sys
from pathlib import Path
from typing import Any

# The memory assumed when the operating system or the device does not report it.
ASSUMED_BYTES = 8 * 2**30


def host_bytes() -> int:
    """The machine's physical memory, or the limit of this process or its container if less."""
    if sys.platform == "win32":
        return ASSUMED_BYTES
    import resource

    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    with contextlib.suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limit for limit in limits if limit > 0)


def num_cores() -> int:
    """How many cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def require(size: float, what: str, advice: str) -> None:
    """Raise if `size` bytes exceed the host's memory. `what` and `advice` go into the message."""
    if size > (limit := host_bytes()):
        raise ValueError(
            f"{what} would take {readable(size)}, and the limit of memory here is "
            f"{readable(limit)}: {advice}."
        )


def nbytes(array: Any) -> int:
    """Return the bytes of anything with a shape and a dtype, and 0 for anything else."""
    return math.prod(array.shape) * array.dtype.itemsize if hasattr(array, "dtype") else 0


def readable(size: float) -> str:
    """A number of bytes, for a message."""
    return f"{size / 1e9:,.1f} GB" if size >= 1e8 else f"{size / 1e6:,.2f} MB"
