"""The resources and paths that a running job may use."""

import ctypes
import signal
import sys
from dataclasses import dataclass, field
from math import inf
from pathlib import Path


def terminate_on_parent_exit() -> None:
    """Have Linux send SIGTERM to this process when its parent exits, so that no job outlives a killed Snakemake."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(1, signal.SIGTERM)  # PR_SET_PDEATHSIG


@dataclass
class JobContext:
    scratch_directory: Path  # Kept after a failed attempt, so that the job can resume.
    threads: int = 1
    cuda: bool = False
    oom_count: int = 0  # The number of earlier attempts that ran out of GPU memory.
    deadline: float = inf  # The Unix time at which the scheduler will end the job.
    output_directory: Path = Path()
    job_name: str = ""
    stop_requested: bool = field(default=False, init=False)

    def install_stop_handlers(self) -> None:
        """Make SIGTERM and SIGINT set `stop_requested` instead of ending the process."""
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(signal_number, lambda *_: setattr(self, "stop_requested", True))
