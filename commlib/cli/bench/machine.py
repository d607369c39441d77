"""The hardware, the versions, and this process's peak memory."""

from __future__ import annotations

import ctypes
import gc
import os
import platform
import re
import sys
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from commlib.arrays import memory


def _field(path: str, name: str) -> str | None:
    with suppress(OSError):
        if found := re.search(rf"^{name}\s*:\s*(.+)$", Path(path).read_text(), re.MULTILINE):
            return found[1]
    return None


def hardware(hosts: int) -> dict[str, str]:
    ram = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return {
        "cpu": _field("/proc/cpuinfo", "model name") or platform.machine(),
        "cores": str(os.cpu_count()),
        "memory": f"{ram / 2**30:.0f} GiB",
        "hosts": str(hosts),
        "system": f"{platform.system()} {platform.machine()}",
    }


def versions() -> dict[str, str]:
    found = {"Python": platform.python_version()}
    found |= {n: version(n) for n in ("commlib", "numpy", "torch", "mpi4py") if n in sys.modules}
    if (mpi := sys.modules.get("mpi4py.MPI")) is not None:
        vendor, numbers = mpi.get_vendor()
        found[vendor] = ".".join(map(str, numbers))
    return found


def peak_bytes() -> int:
    return int((_field("/proc/self/status", "VmHWM") or "0").split()[0]) << 10


def reset_peak() -> int | None:
    """The bytes in use now, or None where the system cannot restart its peak count."""
    gc.collect()
    memory.release()  # or spare memory from an earlier contestant would hide this one's use
    try:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    except (AttributeError, OSError):
        return None
    return peak_bytes()
