"""The command that every rule runs: starts a job's workers, and commits their outputs if they succeed."""

import argparse
import os
import resource
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from cpift.cache.commit import commit_outputs, create_job_lock, finish_commit, refresh_metadata
from cpift.cache.input_check import InputMonitor
from cpift.cache.job_spec import JobSpec, flatten_paths, get_time_limit_marker, get_work_directory
from cpift.cache.metadata import CacheKey, is_cache_hit
from cpift.cache.output_links import link_result
from cpift.errors import UserError, describe_full_disk_error
from cpift.execution import NOTICES_VARIABLE
from cpift.execution.fork_server import ForkedWorker, fork_worker
from cpift.execution.oom_retry import MAX_OOM_RETRIES, count_oom_errors, get_oom_marker
from cpift.resources.gpu_devices import lock_gpus
from cpift.resources.slurm import get_job_deadline
from cpift.utils.files import remove_path, write_atomically
from cpift.utils.job_context import terminate_on_parent_exit

ERRORS_FILE = ".cpift/errors.txt"
ERROR_PREFIX = "error: "
_CACHE_HIT_MESSAGE = "kept the existing result, because its inputs and settings are unchanged"
_STEPS_WITH_NOTICES = "preflight", "import_model", "import_checkpoint"

WORKER_ENVIRONMENT = {
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "PYTORCH_ALLOC_CONF": "expandable_segments:True",
    "CUDA_DEVICE_ORDER": "PCI_BUS_ID",  # Number the GPUs as nvidia-smi does.
    "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "1800",  # Seconds for the ranks to save a checkpoint after a signal.
    "TORCHINDUCTOR_COMPILE_THREADS": "1",  # Each additional compile worker is a process that imports torch.
    "TOKENIZERS_PARALLELISM": "false",  # Tokenization is already split across processes.
    # Packed batches vary in shape. Without these three, each step page-faults and the kernel caches keep growing.
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1:glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=4000000000",
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64",
    "LRU_CACHE_CAPACITY": "64",
}


def _find_free_port() -> int:
    with socket.socket() as port_socket:
        port_socket.bind(("127.0.0.1", 0))
        return int(port_socket.getsockname()[1])


def _build_worker_command(arguments: argparse.Namespace, worker_arguments: list[str]) -> list[str]:
    """Return the command that starts the workers: directly for one rank, else through torchrun and srun."""
    rank_count, node_count = max(1, arguments.gpus), arguments.nodes
    if rank_count * node_count == 1:
        return [sys.executable, "-m", *worker_arguments]
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={rank_count}"]
    if node_count == 1:
        return [*torchrun, "--standalone", "--local-addr=127.0.0.1", "-m", *worker_arguments]
    rendezvous_options = [
        f"--nnodes={node_count}",
        "--rdzv-backend=c10d",
        f"--rdzv-endpoint={socket.gethostname()}:{_find_free_port()}",
    ]
    srun = ["srun", f"--nodes={node_count}", f"--ntasks={node_count}", "--ntasks-per-node=1", "--kill-on-bad-exit=1"]
    return [*srun, f"--cpus-per-task={arguments.threads}", *torchrun, *rendezvous_options, "-m", *worker_arguments]


class JobLauncher:
    """Runs one job, unless its cached outputs are current, and reports its output and errors."""

    def __init__(self, arguments: argparse.Namespace, log: TextIO) -> None:
        self._arguments, self._log = arguments, log
        self._job_spec = JobSpec.load(arguments.job_spec)
        self._output_directory = Path(self._job_spec.root)
        self._has_reported_error = self._is_stopping = False
        self._forked_worker: ForkedWorker | None = None

    def _report_line(self, line: str) -> None:
        """Write `line` to the terminal and the job's log. Append an error line to ERRORS_FILE too."""
        prefixed_line = line if self._job_spec.job == "check" else f"[{self._job_spec.job}] {line}"
        with suppress(OSError):  # A closed terminal or a full disk must not mask the job's exit status.
            if not (notices_path := os.environ.get(NOTICES_VARIABLE)):
                print(prefixed_line, file=sys.stderr, flush=True)
            elif self._arguments.step in _STEPS_WITH_NOTICES and not line.startswith(
                (ERROR_PREFIX, _CACHE_HIT_MESSAGE)
            ):
                with open(notices_path, "a", encoding="utf-8") as file:
                    print(prefixed_line, file=file)
        self._write_to_log(line)
        if line.startswith(ERROR_PREFIX):
            self._has_reported_error = True
            with suppress(OSError), (self._output_directory / ERRORS_FILE).open("a", encoding="utf-8") as errors_file:
                print(prefixed_line, file=errors_file)

    def _write_to_log(self, line: str) -> None:
        with suppress(OSError):
            print(line, file=self._log, flush=True)

    def run(self) -> int:
        """Run the job, and return the launcher's exit status: 0 on success, else 1."""
        try:
            exit_status = self._build_outputs()
        except (UserError, OSError) as error:
            self._report_line(ERROR_PREFIX + (describe_full_disk_error(error, self._output_directory) or str(error)))
            return 1
        if exit_status and not self._has_reported_error and self._is_stopping:
            self._report_line(f"{ERROR_PREFIX}stopped by a signal. Run the same command again to resume.")
        elif exit_status and not self._has_reported_error:
            cause = (
                f"signal {-exit_status}, possibly out of memory" if exit_status < 0 else f"exit status {exit_status}"
            )
            self._report_line(f"{ERROR_PREFIX}the worker failed with {cause}. See {self._arguments.log}")
        return 1 if exit_status else 0

    def _build_outputs(self) -> int:
        """Reuse or build the job's outputs, and link them for Snakemake. Return the workers' exit status."""
        job_spec, work_directory = self._job_spec, get_work_directory(self._output_directory, self._job_spec.job)
        work_directory.parent.mkdir(parents=True, exist_ok=True)
        with create_job_lock(work_directory):
            finish_commit(self._output_directory, work_directory)
            get_time_limit_marker(self._output_directory, job_spec.job).unlink(missing_ok=True)
            monitor, cache_key = InputMonitor(job_spec), CacheKey.from_job_spec(job_spec)
            monitor.check_input_results()
            if is_cache_hit(job_spec, cache_key):
                self._report_line(_CACHE_HIT_MESSAGE)
                refresh_metadata(job_spec, cache_key)
            elif exit_status := self._run_and_commit(cache_key, work_directory, monitor):
                return exit_status
            remove_path(work_directory)
        for path in flatten_paths(job_spec.outputs):
            link_result(self._output_directory, path)
        return 0

    def _run_and_commit(self, cache_key: CacheKey, work_directory: Path, monitor: InputMonitor) -> int:
        """Run the workers, and commit their outputs if they succeed. Return the workers' exit status."""
        start_time, scratch_directory = (
            time.monotonic(),
            work_directory / cache_key.hash[:16],
        )  # Checkpoints are valid for one cache key.
        scratch_directory.mkdir(parents=True, exist_ok=True)
        for entry in work_directory.iterdir():
            if entry.is_dir() and entry != scratch_directory:
                remove_path(entry)
        try:
            exit_status = self._run_with_oom_retries(scratch_directory)
            monitor.discard_if_changed(scratch_directory)
            if exit_status:
                return exit_status
            timing_table = self._format_timing_table(time.monotonic() - start_time)
            commit_outputs(self._job_spec, cache_key, scratch_directory / "out")
            with suppress(OSError):  # The outputs are already committed, so the job has succeeded.
                write_atomically(self._output_directory / "timings" / f"{self._job_spec.job}.tsv", timing_table)
            return 0
        finally:
            remove_path(scratch_directory / "out")

    def _format_timing_table(self, wall_seconds: float) -> str:
        """Format the workers' usage with Snakemake's benchmark columns. `max_rss` is the largest process's, in MB."""
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        max_rss_kb, cpu_seconds = usage.ru_maxrss, usage.ru_utime + usage.ru_stime
        if self._forked_worker:
            max_rss_kb, cpu_seconds = self._forked_worker.max_rss_kb, self._forked_worker.cpu_seconds
        return f"s\tmax_rss\tcpu_time\n{wall_seconds:.3f}\t{max_rss_kb / 1024:.1f}\t{cpu_seconds:.2f}\n"

    def _run_with_oom_retries(self, scratch_directory: Path) -> int:
        """Run the workers. After a CUDA out-of-memory error, resume on the same GPUs with a smaller memory budget."""
        arguments = self._arguments
        rank_count, cuda = max(1, arguments.gpus) * arguments.nodes, arguments.gpus > 0 and arguments.device != "cpu"
        with lock_gpus(arguments.gpus if cuda and not arguments.cluster else 0) as gpu_ids:
            for oom_count in range(
                min(count_oom_errors(scratch_directory, rank_count), MAX_OOM_RETRIES), MAX_OOM_RETRIES + 1
            ):
                remove_path(scratch_directory / "out")
                oom_marker = get_oom_marker(scratch_directory, rank_count, oom_count)
                oom_marker.unlink(missing_ok=True)
                exit_status = self._run_workers(scratch_directory, cuda, gpu_ids, oom_count, oom_marker)
                if not (exit_status and oom_marker.exists()) or self._is_stopping:
                    return exit_status
                if oom_count < MAX_OOM_RETRIES:
                    self._report_line(
                        f"CUDA out of memory; retry {oom_count + 1} of {MAX_OOM_RETRIES} with smaller batches"
                    )
        remedy = "Raise `resources.gpus` or `resources.nodes`" if arguments.trains else "Use a larger GPU"
        raise UserError(f"CUDA out of memory with one example per batch. {remedy}, or lower `train.max_length`.")

    def _run_workers(
        self, scratch_directory: Path, cuda: bool, gpu_ids: list[str], oom_count: int, oom_marker: Path
    ) -> int:
        """Start the workers once, relay their output and stop signals, and return their exit status."""
        arguments = self._arguments
        threads = str(max(1, arguments.threads // max(1, arguments.gpus)))
        environment = WORKER_ENVIRONMENT | os.environ | {"PYTHONIOENCODING": "utf-8"}
        environment |= dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), threads)
        environment |= {} if arguments.online else {"HF_HUB_OFFLINE": "1"}
        worker_arguments = [
            "cpift.execution.worker",
            arguments.step,
            str(arguments.job_spec.absolute()),
            f"--scratch-directory={scratch_directory}",
        ]
        worker_arguments += [f"--threads={threads}", *(["--cuda"] if cuda else [])]
        worker_arguments += [f"--oom-count={oom_count}", f"--deadline={get_job_deadline()}"]
        environment |= {"CUDA_VISIBLE_DEVICES": ",".join(gpu_ids)} if gpu_ids else {}
        process: subprocess.Popen[bytes] | ForkedWorker | None = None

        def stop_worker(*_: object) -> None:
            if not self._is_stopping:  # A second signal would interrupt torchrun while its ranks save.
                self._is_stopping = True
                if process:
                    process.send_signal(signal.SIGTERM)

        for signal_number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(signal_number, stop_worker)
        read_descriptor, write_descriptor = os.pipe()
        with open(read_descriptor, encoding="utf-8", errors="replace") as worker_output:
            try:
                process = self._start_worker(worker_arguments, environment, cuda, write_descriptor)
            finally:
                os.close(write_descriptor)
            if self._is_stopping:  # The signal arrived while the worker was starting.
                process.send_signal(signal.SIGTERM)
            for line in worker_output:
                # When one rank runs out of memory the other ranks fail too. Omit their errors.
                if not (line.startswith(ERROR_PREFIX) and oom_marker.exists()):
                    self._report_line(line.rstrip("\n"))
        return process.wait()

    def _start_worker(
        self, module_and_arguments: list[str], environment: dict[str, str], cuda: bool, stdout_descriptor: int
    ) -> subprocess.Popen[bytes] | ForkedWorker:
        """Start a local, offline, single-process CPU job from the fork server, and any other as a new interpreter."""
        arguments = self._arguments
        is_single_process = max(1, arguments.gpus) * arguments.nodes == 1
        if is_single_process and not (cuda or arguments.cluster or arguments.online):
            descriptors = [0, stdout_descriptor, self._log.fileno()]
            self._forked_worker = fork_worker(module_and_arguments[1:], environment, descriptors)
        return self._forked_worker or subprocess.Popen(
            _build_worker_command(arguments, module_and_arguments),
            env=environment,
            stdout=stdout_descriptor,
            stderr=self._log,
            preexec_fn=terminate_on_parent_exit,
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", help="a module of cpift.steps")
    parser.add_argument("job_spec", type=Path)
    parser.add_argument("--log", type=Path, required=True)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--gpus", type=int, default=0)
    parser.add_argument("--nodes", type=int, default=1)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--cluster", action="store_true", help="the cluster's scheduler assigns this job's GPUs")
    parser.add_argument("--trains", action="store_true", help="the job shards its model across its GPUs")
    parser.add_argument("--online", action="store_true", help="the job may use the network")
    arguments = parser.parse_args()
    terminate_on_parent_exit()
    log = arguments.log.open("a", encoding="utf-8")
    try:
        return JobLauncher(arguments, log).run()
    finally:
        with suppress(OSError):  # Closing flushes the log, and its disk may be full.
            log.close()


if __name__ == "__main__":
    sys.exit(main())
