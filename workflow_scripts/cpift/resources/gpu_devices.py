"""List the local GPUs and assign them to jobs. Snakemake counts GPUs, but does not assign devices."""

import os
import platform
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

from filelock import FileLock, Timeout

from cpift.errors import UserError
from cpift.resources.gpu_support import query_nvidia_smi


@cache
def _list_installed_gpus() -> list[list[str]]:
    """Return [index, UUID, memory in MiB] for each GPU."""
    lines = query_nvidia_smi("--query-gpu=index,uuid,memory.total", "--format=csv,noheader,nounits")
    return [line.split(", ") for line in lines]


@cache
def _list_mig_instances() -> dict[str, int]:
    """Return the memory in bytes of each MIG instance, by UUID."""
    matches = (re.search(r"MIG \S*?(\d+)gb.*UUID: (MIG-[^)]+)", line) for line in query_nvidia_smi("-L"))
    return {match[2]: int(match[1]) * 10**9 for match in matches if match}


def list_visible_gpus() -> list[str]:
    """Return the usable GPUs or MIG instances, as identifiers for CUDA_VISIBLE_DEVICES."""
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible_devices is None or not _list_installed_gpus():
        return list(_list_mig_instances() if _list_installed_gpus() else ()) or [
            index for index, _, _ in _list_installed_gpus()
        ]
    return [name for name in map(str.strip, visible_devices.split(",")) if name and not name.startswith("-")]


def get_min_gpu_bytes() -> int | None:
    visible = list_visible_gpus()
    sizes = [
        int(mib) << 20 for index, uuid, mib in _list_installed_gpus() if {index, uuid} & set(visible) and mib.isdigit()
    ]
    return min(sizes + [_list_mig_instances()[name] for name in visible if name in _list_mig_instances()], default=None)


def detect_unsupported_gpu_vendor() -> str | None:
    """Return "Apple" or "AMD" if the local machine has such a GPU, which jobs cannot use."""
    if sys.platform == "darwin" and platform.machine() == "arm64":
        return "Apple"
    return "AMD" if Path("/dev/kfd").exists() else None


@contextmanager
def lock_gpus(count: int) -> Iterator[list[str]]:
    """Wait for `count` free GPUs, lock them and yield their identifiers. The file locks are released on a crash."""
    if not count:
        yield []
        return
    visible = list_visible_gpus()
    if count > len(visible):
        raise UserError(
            f"this job needs {count} GPU(s), and {len(visible)} are visible. Lower `resources.gpus` or change `device`."
        )
    lock_directory = Path(tempfile.gettempdir()) / f"cpift-gpus-{os.getuid()}"
    lock_directory.mkdir(mode=0o700, exist_ok=True)
    while True:
        with ExitStack() as locks:
            locked_gpus: list[str] = []
            # Only one job acquires GPU locks at a time, so that two jobs cannot each hold part of what both need.
            with FileLock(lock_directory / "choosing.lock"):
                for name in visible:
                    with suppress(Timeout):
                        if len(locked_gpus) < count:
                            locks.enter_context(
                                FileLock(lock_directory / (re.sub(r"\W", "_", name) + ".lock"), timeout=0)
                            )
                            locked_gpus.append(name)
            if len(locked_gpus) == count:
                yield locked_gpus
                return
        time.sleep(1)
