"""How much host memory a check may use. Linux kills a process that takes too much, so asking comes first."""

import math
import mmap
from contextlib import suppress
from pathlib import Path

from gradwatch._core.errors import NotCheckable

# A container's limit, its use, and the key in memory.stat for the cache that it can drop: cgroup v2, then v1.
_CGROUPS = (
    ("/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def free_host_bytes() -> float:
    """Infinite where the system does not say."""
    free = math.inf
    with suppress(OSError, KeyError):
        free = 1024 * _table(Path("/proc/meminfo"))["MemAvailable:"]
    for root, limit, used, cache in _CGROUPS:
        with suppress(OSError, KeyError, ValueError):  # the limit may read "max"
            left = int(Path(root, limit).read_text()) - int(Path(root, used).read_text())
            free = min(free, left + _table(Path(root, "memory.stat"))[cache])
    with suppress(OSError, ValueError):  # `ulimit -v`; the limit may read "unlimited"
        row = next(line for line in Path("/proc/self/limits").read_text().splitlines() if "address space" in line)
        mapped = int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE
        free = min(free, int(row.split()[3]) - mapped)
    return free


def require(needed: float, free: float) -> None:
    if needed > 0.8 * free:
        raise NotCheckable(
            f"a replay needs about {needed / 2**30:.1f} GiB of memory and {free / 2**30:.1f} GiB is free. "
            "Free some memory, or use a smaller batch."
        )


def _table(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}
