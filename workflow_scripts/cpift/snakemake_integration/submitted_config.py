"""The snapshot of the config that cluster jobs read, so that edits made after submission do not affect them.

In the main workflow, the snapshot replaces the config files on the job's command line. A module's config comes from
the parent workflow, whose config files must stay, so an environment variable holds the path of the module's snapshot.
"""

import os
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import TypeAdapter

from cpift.resources.workload import Hardware
from cpift.snakemake_integration.internals import SnakemakeInternals
from cpift.utils.files import read_json, write_json

_INVOCATION_KEY, _HARDWARE_KEY = "submitted_by", "submitted_to"


@dataclass(frozen=True)
class SubmittedConfig:
    raw_config: dict[str, Any]
    invocation_id: str
    hardware: Hardware

    @classmethod
    def load(cls, snakemake_config: Mapping[str, Any], internals: SnakemakeInternals) -> Self | None:
        """Return the snapshot that this process was submitted with, or None if this process is not a cluster job."""
        raw_config = dict(snakemake_config)
        if not internals.is_main_process and (path := os.environ.get(_get_path_variable(internals))):
            raw_config = read_json(Path(path))
        if not raw_config.keys() >= {_INVOCATION_KEY, _HARDWARE_KEY}:
            return None
        invocation_id, hardware = raw_config.pop(_INVOCATION_KEY), raw_config.pop(_HARDWARE_KEY)
        return cls(raw_config, invocation_id, TypeAdapter(Hardware).validate_python(hardware))

    def pass_to_jobs(self, directory: Path, internals: SnakemakeInternals) -> None:
        """Write the snapshot to `directory`, and make the jobs that are submitted from now on read it."""
        path = directory / "submitted-config.json"
        directory.mkdir(parents=True, exist_ok=True)
        write_json(path, self.raw_config | {_INVOCATION_KEY: self.invocation_id, _HARDWARE_KEY: asdict(self.hardware)})
        if internals.module_name:
            internals.export_to_jobs(_get_path_variable(internals), str(path.absolute()))
        else:
            internals.set_submitted_config(path)


def _get_path_variable(internals: SnakemakeInternals) -> str:
    """Return the name of the environment variable that holds the path of a module's snapshot."""
    return "CPIFT_SUBMITTED_CONFIG_" + re.sub(r"\W", "_", internals.module_name, flags=re.ASCII)
