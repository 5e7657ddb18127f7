"""Runs and times cpift and the peer tools as commands, and caches the peers' measurements."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

from cpift.models.runtime import Runtime
from cpift.utils.files import read_json, remove_path, write_json

MODEL, TINY_MODEL = "HuggingFaceTB/SmolLM2-135M", "EleutherAI/pythia-14m"
SHORT_TASKS = ("banking77_intent", "clinc_finance_intent", "cmudict_g2p", "scan_actions", "mawps_equation")
# The dtype of `precision: auto` on this machine. The peers use it too, because emulated bf16 is much slower.
DTYPE = Runtime.initialize(torch.cuda.is_available(), "auto", torch.get_num_threads()).dtype
# For runs that only need a backbone, whose validation loss affects nothing.
MINIMAL_VALIDATION = {"evaluation": {"max_validation_examples": 1}}
_PEERS = Path(__file__).parent.absolute() / "peers"
_SNAKEFILE = _PEERS.parents[1] / "Snakefile"

Measurements = dict[str, Any]


class ResultRow(NamedTuple):
    """One row of the printed comparison. `ratio` is above 1 if cpift is better."""

    workload: str
    cpift_result: str
    peer_result: str = ""
    ratio: float | None = None


def make_short_task(data: Path, name: str, rows: int) -> dict[str, Any]:
    files = {split: f"{data}/short/{name}/{split}.jsonl" for split in ("train", "test")}
    return {"name": name, **files, "max_examples": rows}


@dataclass
class BenchmarkRunner:
    directory: Path
    data_directory: Path
    quick: bool = False
    llama_cpp: Path | None = None
    long_answers: int = 500
    plain_snakemake: bool = False

    def scale_row_count(self, rows: int) -> int:
        return max(1, rows // 5) if self.quick else rows

    def make_short_tasks(self, rows: int) -> list[dict[str, Any]]:
        return [make_short_task(self.data_directory, name, rows) for name in SHORT_TASKS]

    def make_gsm8k_task(self, rows: int) -> dict[str, Any]:
        files = {split: str(self.data_directory / f"paper/gsm8k/{split}.jsonl") for split in ("train", "test")}
        return {"name": "gsm8k", **files, "prompt": "{question}", "completion": "{answer}", "max_examples": rows}

    def time_command(self, command: Sequence[object], environment: Mapping[str, str] | None = None) -> Measurements:
        """Run `command`, and return its wall time and the peak total RSS of its processes, sampled every 0.2 s."""
        peak, started, log = 0, time.monotonic(), self.directory / "log"
        with log.open("a") as output:
            arguments, merged_environment = list(map(str, command)), os.environ | dict(environment or {})
            process = psutil.Popen(arguments, cwd=self.directory, env=merged_environment, stdout=output, stderr=output)
            while True:
                with suppress(psutil.TimeoutExpired):
                    status = process.wait(0.2)
                    break
                with suppress(psutil.Error):
                    peak = max(peak, sum(p.memory_info().rss for p in [process, *process.children(recursive=True)]))
        if status:
            sys.exit(f"{arguments[:4]} failed; see {log}")
        return {"seconds": time.monotonic() - started, "peak_bytes": peak}

    def run_cpift(self, name: str, config: Mapping[str, Any], *targets: str, fresh: bool = True) -> Measurements:
        """Build `targets`, which are paths in the output directory `name`, Snakemake flags or `check`."""
        if fresh:
            remove_path(self.directory / name)
        write_json(self.directory / f"{name}.json", {"model": MODEL, **config, "output": name})
        arguments = [
            target if target.startswith("-") or target == "check" else f"{name}/{target}" for target in targets
        ]
        command = ["snakemake", f"--snakefile={_SNAKEFILE}"] if self.plain_snakemake else ["cpift.cli", "run"]
        return self.time_command([sys.executable, "-m", *command, *arguments, f"--configfile={name}.json"])

    def install_peer_program(self, environment: str, program: str) -> Path:
        """Return the path of `program` in the peer's virtual environment, which is installed on first use."""
        directory = self.directory / "environments" / environment
        if not (directory / "installed").exists():
            subprocess.run([sys.executable, "-m", "venv", directory], check=True)
            subprocess.run([directory / "bin/pip", "install", "-qr", _PEERS / f"{environment}.txt"], check=True)
            (directory / "installed").touch()
        return directory / "bin" / program

    def run_peer_script(self, script: str, request: Mapping[str, Any], environment: Mapping[str, str]) -> Measurements:
        python, files = (
            self.install_peer_program("trl", "python"),
            [self.directory / f"{f}.json" for f in ("request", "answer")],
        )
        files[0].write_text(json.dumps(request))
        measurements: Measurements = self.time_command([python, _PEERS / script, *files], environment) | read_json(
            files[1]
        )
        return measurements

    def measure_cached(self, name: str, measure: Callable[[], Measurements]) -> Measurements:
        """Return the result of `measure`, cached on disk under `name`."""
        path = self.directory / ("quick-peers" if self.quick else "peers") / f"{name}.json"
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            write_json(path, measure())
        measurements: Measurements = read_json(path)
        return measurements
