"""Run Slurm query commands, with safe defaults for when Slurm is unavailable."""

import os
import re
import subprocess
import time
from math import inf

_FILTER_PREFIXES = "SQUEUE_", "SINFO_", "SCANCEL_"


def query_slurm(*command: str) -> str | None:
    """Return the output of a Slurm command, or None if it fails."""
    # These environment variables set default filters, which would hide rows from the output.
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_FILTER_PREFIXES)}
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=60, env=environment).stdout
    except OSError, subprocess.SubprocessError:
        return None


def read_slurm_output(*command: str) -> str:
    """Return the output of a Slurm command, or "" if it fails."""
    return query_slurm(*command) or ""


def parse_duration_seconds(duration: str) -> float:
    """Parse a Slurm duration `[[days-]hours:]minutes:seconds`. Return infinity for any other text, as UNLIMITED."""
    if not re.fullmatch(r"[\d:-]+", duration):
        return inf
    parts = map(int, reversed(re.split("[:-]", duration)))
    return sum(part * unit for part, unit in zip(parts, (1, 60, 3600, 86400), strict=False))


def get_job_deadline() -> float:
    """Return the Unix time at which Slurm will end the current job, or infinity outside Slurm."""
    job_id = os.environ.get("SLURM_JOB_ID")
    time_left = read_slurm_output("squeue", "--noheader", f"--jobs={job_id}", "--format=%L") if job_id else ""
    return time.time() + parse_duration_seconds(time_left.strip())
