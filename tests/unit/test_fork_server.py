"""A worker from the fork server behaves like a new interpreter, without paying for the imports."""

import os
import shutil
import signal
import stat
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from cpift.execution import fork_server
from cpift.execution.fork_server import FORK_SERVER_VARIABLE, fork_worker
from running import ENVIRONMENT, build_targets, read_result_table, run_snakemake, wait_until
from tiny import make_project

TASKS = "copy", "parity", "shout"
ONE_JOB_AT_A_TIME = "--resources", "mem_mb=2000"
COLD_ENVIRONMENT = ENVIRONMENT | {FORK_SERVER_VARIABLE: "0"}

# Stands in for Snakemake.
RUN_SCRIPT = """
import os, sys
from cpift.execution.fork_server import FORK_SERVER_VARIABLE, enable_fork_servers
enable_fork_servers()
print(os.environ[FORK_SERVER_VARIABLE], flush=True)
sys.stdin.read()
"""
# A server that preloads nothing, and whose workers execute their first argument.
SERVER_SCRIPT = """
import os, signal, socket, sys, time
from cpift.execution import fork_server
def run_worker():
    exec(sys.argv[1])
    os._exit(0)
fork_server._IDLE_TIMEOUT_SECONDS = float(os.environ.get("IDLE_TIMEOUT", 120))
if "FAIL_ON_IMPORT" not in os.environ:
    fork_server.serve_jobs(socket.socket(fileno=int(sys.argv[1])), run_worker)
"""


class FakeRun:
    """A run with fork servers enabled, for which the test acts as the launcher."""

    def __init__(self, process):
        self.process, self.servers = process, []
        self.socket_directory = Path(process.stdout.readline().strip())
        self.environment = ENVIRONMENT | {FORK_SERVER_VARIABLE: str(self.socket_directory), "PYTHONUNBUFFERED": "1"}

    @contextmanager
    def start_worker(self, code, **variables):
        """Yield a worker that executes `code`, and a pipe from its stdout and stderr."""
        read_descriptor, write_descriptor = os.pipe()
        with open(os.devnull) as stdin:
            descriptors = [stdin.fileno(), write_descriptor, write_descriptor]
            worker = fork_worker([code], self.environment | variables, descriptors)
        os.close(write_descriptor)
        with open(read_descriptor) as output:
            yield worker, output

    def run_worker(self, code, **variables):
        with self.start_worker(code, **variables) as (worker, output):
            return worker and (output.read(), worker.wait())


@pytest.fixture
def fake_run(monkeypatch):
    popen, command = subprocess.Popen, [sys.executable, "-c", RUN_SCRIPT]
    with popen(command, env=ENVIRONMENT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        run = FakeRun(process)

        def start_server(server_command, **options):
            run.servers.append(popen([sys.executable, "-c", SERVER_SCRIPT, server_command[-1]], **options))

        monkeypatch.setattr(fork_server.subprocess, "Popen", start_server)
        yield run
    for server in run.servers:
        server.wait(timeout=30)


def test_worker_gets_environment_and_directory_and_returns_output_and_status(fake_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "print(os.environ['LABEL']); print(os.getcwd(), file=sys.stderr); os._exit(3)"
    assert fake_run.run_worker(code, LABEL="a") == (f"a\n{tmp_path}\n", 3)
    assert fake_run.run_worker("os.kill(os.getpid(), signal.SIGKILL)", LABEL="a") == ("", -signal.SIGKILL)
    assert len(fake_run.servers) == 1
    assert stat.S_IMODE(fake_run.socket_directory.stat().st_mode) == 0o700


def test_each_thread_count_has_a_separate_server_up_to_the_limit(fake_run):
    results = [fake_run.run_worker("pass", OMP_NUM_THREADS=str(count)) for count in (1, 2, 3, 4, 5, 1)]
    assert results == [("", 0)] * 4 + [None, ("", 0)]
    assert len(fake_run.servers) == 4


@pytest.mark.parametrize("cause", ["signal", "client exit"])
def test_worker_receives_sigterm_even_after_its_server_is_killed(fake_run, cause):
    code = "signal.signal(signal.SIGTERM, lambda *_: (print('saved'), os._exit(7))); print('ready'); time.sleep(60)"
    with fake_run.start_worker(code) as (worker, output):
        assert output.readline() == "ready\n"
        fake_run.servers[0].kill()
        if cause == "signal":
            worker.send_signal(signal.SIGTERM)
            assert worker.wait() == 7
        else:
            worker._connection.close()
        assert output.read() == "saved\n"


@pytest.mark.parametrize("is_killed", [False, True])
def test_server_exits_and_removes_its_socket_when_the_run_ends(fake_run, is_killed):
    fake_run.run_worker("pass")
    if is_killed:
        fake_run.process.kill()
    fake_run.process.stdin.close()
    assert fake_run.servers[0].wait(timeout=30) == 0
    wait_until(lambda: not fake_run.socket_directory.exists(), 30)


def test_idle_server_exits_and_the_next_job_starts_another(fake_run):
    for index in range(2):
        assert fake_run.run_worker("pass", IDLE_TIMEOUT="0.2") == ("", 0)
        assert fake_run.servers[index].wait(timeout=30) == 0


def test_no_worker_is_forked_if_the_server_fails_or_is_disabled(fake_run):
    assert fake_run.run_worker("pass", **{FORK_SERVER_VARIABLE: "0"}) is None
    assert not fake_run.servers
    for _ in range(2):
        assert fake_run.run_worker("pass", FAIL_ON_IMPORT="1") is None
    assert len(fake_run.servers) == 1


def list_fork_servers(working_directory):
    processes = (process.info for process in psutil.process_iter(["cwd", "cmdline"]))
    return [info for info in processes if info["cwd"] == str(working_directory) and "preload" in str(info["cmdline"])]


@pytest.mark.workflow
@pytest.mark.parametrize(("task_count", "overrides"), [(2, {}), (1, {"lora": {"rank": 2}})])
def test_forked_and_cold_workers_train_identical_weights(tmp_path, task_count, overrides):
    tasks = TASKS[:task_count]
    config = make_project(tmp_path, "gpt2", tasks, backbone={"kind": "base"}, **overrides)
    forked, cold = tmp_path / "forked", tmp_path / "cold"
    imported = build_targets(config, ".cpift/base")  # This job is never forked.
    cold_environment = COLD_ENVIRONMENT | {"PYTHONPROFILEIMPORTTIME": "1"}
    for output_directory, environment in ((forked, ENVIRONMENT), (cold, cold_environment)):
        shutil.copytree(imported, output_directory, symlinks=True)
        targets = [output_directory / "probes" / task for task in tasks]
        run_snakemake(tmp_path, config | {"output": str(output_directory)}, *targets, env=environment)
    wait_until(lambda: not list_fork_servers(tmp_path), 30)
    for task in tasks:
        (weights_file,) = (forked / "probes" / task).glob("*.safetensors")
        assert weights_file.read_bytes() == (cold / "probes" / task / weights_file.name).read_bytes()
        forked_steps, cold_steps = (
            read_result_table(directory, f"training/probe-{task}") for directory in (forked, cold)
        )
        assert list(forked_steps["loss"]) == list(cold_steps["loss"])
        log = (forked / f"logs/probe-{task}.log").read_text()
        assert "1 rank" in log
        assert "leaked" not in log  # Triton logs this during a normal interpreter shutdown.
    timings = [(directory / "timings/prepare-copy.tsv").read_text().split() for directory in (forked, cold)]
    assert timings[0][:3] == ["s", "max_rss", "cpu_time"]
    assert float(timings[0][4]) > 50
    assert float(timings[0][5]) < float(timings[1][5]) / 2
    if "lora" not in overrides:
        assert_unused_imports_were_skipped(cold / "logs")


def assert_unused_imports_were_skipped(log_directory):
    imported = {
        rule: {word for log in log_directory.glob(f"{rule}-*") for word in log.read_text().split()}
        for rule in ("prepare", "probe")
    }
    assert "tokenizers" in imported["prepare"]
    assert "torch._C" in imported["probe"] - imported["prepare"]
    assert not [module for module in imported["probe"] if module.startswith(("scipy.optimize.", "scipy.linalg._"))]


@pytest.mark.workflow
def test_failure_of_a_forked_worker_is_reported_for_its_job_only(tmp_path):
    config = make_project(tmp_path, tasks=TASKS)
    with (tmp_path / "parity.jsonl").open("a") as file:
        print("{ broken", file=file)
    build_targets(config, ".cpift/base")  # This job is never forked.
    targets = [tmp_path / f"results/data/{task}/train.parquet" for task in TASKS]
    output = run_snakemake(tmp_path, config, *targets, "--keep-going", succeeds=False, env=ENVIRONMENT)
    assert [target.exists() for target in targets] == [True, False, True]
    errors = (tmp_path / "results/.cpift/errors.txt").read_text().splitlines()
    assert [line.split()[0] for line in errors] == ["[prepare-parity]"], output


@pytest.mark.workflow
def test_the_scheduler_does_not_poll(tmp_path):
    probe = {"epochs": 20, "skip_learnt": False, "keep_best": False}  # One job waits for the other for several seconds.
    config = make_project(tmp_path, tasks=TASKS[:2], backbone={"kind": "base"}, probe=probe)
    targets = [tmp_path / f"results/probes/{task}" for task in TASKS[:2]]
    output = run_snakemake(tmp_path, config, *targets, *ONE_JOB_AT_A_TIME, "--verbose")
    # The scheduler wakes when a job ends, not once per second while a job waits.
    assert 0 < output.count("Resources before job selection") <= output.count("Finished jobid") + 1
