"""Starts local CPU workers by forking a process that has already imported torch, transformers and the steps.

Those imports take longer than a short job's work. Snakemake still schedules every job, and each job still gets a new
process. Libraries read variables such as OMP_NUM_THREADS on import, so each distinct environment has a separate server.

    Snakemake -> launcher --(Unix socket)--> server -> supervisor -> worker

The first launcher that needs a server starts it. Each job has a supervisor process, so a job can outlive its server.
"""

import atexit
import fcntl
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from cpift.cache.hashing import hash_value
from cpift.utils.job_context import terminate_on_parent_exit

# Holds the path of the run's socket directory. Users set it to 0 to start every worker as a new interpreter.
FORK_SERVER_VARIABLE = "CPIFT_FORK_SERVER"
_DISABLED = "0"
_RUN_LOCK_FILE = "run.lock"  # Snakemake holds this lock until it exits.
_MAX_SERVER_COUNT = 4  # Each server holds several hundred MB.
_IDLE_TIMEOUT_SECONDS = 120
_POLL_SECONDS = 0.25
_MAX_MESSAGE_BYTES = 1 << 18
_ACCEPTED = b"accepted"


def enable_fork_servers() -> None:
    """Let this process's jobs use fork servers, whose sockets only this user can reach, until this process exits."""
    if sys.platform != "linux" or FORK_SERVER_VARIABLE in os.environ:  # On macOS, torch is not safe to fork.
        return
    socket_directory = Path(tempfile.mkdtemp(prefix="cpift-"))  # mode 0700
    fcntl.flock(os.open(socket_directory / _RUN_LOCK_FILE, os.O_CREAT | os.O_RDWR), fcntl.LOCK_EX)
    atexit.register(shutil.rmtree, socket_directory, ignore_errors=True)
    os.environ[FORK_SERVER_VARIABLE] = str(socket_directory)


class ForkedWorker:
    """The client's handle on a worker that a fork server runs."""

    def __init__(
        self, socket_path: Path, arguments: Sequence[str], environment: Mapping[str, str], descriptors: Sequence[int]
    ) -> None:
        """Start a worker with `descriptors` as its stdin, stdout and stderr. Raise OSError if none was started."""
        self.max_rss_kb, self.cpu_seconds = 0, 0.0  # set by `wait`
        request = {"arguments": arguments, "environment": dict(environment), "working_directory": os.getcwd()}
        self._connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        try:
            self._connection.connect(str(socket_path))
            socket.send_fds(self._connection, [json.dumps(request).encode()], descriptors)
            if self._connection.recv(_MAX_MESSAGE_BYTES) != _ACCEPTED:
                raise ConnectionResetError(f"the fork server at {socket_path} exited before it accepted the job")
        except OSError:
            self._connection.close()
            raise

    def send_signal(self, signal_number: int) -> None:
        with suppress(OSError):  # The worker may have exited.
            self._connection.send(bytes([signal_number]))

    def wait(self) -> int:
        """Wait for the worker to exit. Return its exit status, or the negated number of the signal that ended it."""
        with self._connection:
            try:
                reply = self._connection.recv(_MAX_MESSAGE_BYTES)
            except ConnectionResetError:  # The supervisor exited with a signal unread. Its reply is still queued.
                reply = self._connection.recv(_MAX_MESSAGE_BYTES)
        if not reply:  # The supervisor was killed.
            return -signal.SIGKILL
        exit_status, self.max_rss_kb, self.cpu_seconds = json.loads(reply)
        return int(exit_status)


def fork_worker(
    arguments: Sequence[str], environment: Mapping[str, str], descriptors: Sequence[int]
) -> ForkedWorker | None:
    """Start a worker through the run's server for `environment`. Return None if no server is available."""
    if (socket_directory := environment.get(FORK_SERVER_VARIABLE, _DISABLED)) == _DISABLED:
        return None
    socket_path = Path(socket_directory, f"{hash_value([sys.executable, dict(environment)])[:12]}.socket")
    with suppress(OSError):  # Binding fails if the server already exists.
        if len(list(socket_path.parent.glob("*.socket"))) < _MAX_SERVER_COUNT:
            _start_server(socket_path, environment)
    try:
        return ForkedWorker(socket_path, arguments, environment, descriptors)
    except OSError:
        return None


def _start_server(socket_path: Path, environment: Mapping[str, str]) -> None:
    """Start a server on a socket that already listens, so that clients queue while the server imports."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(str(socket_path))
        listener.listen(socket.SOMAXCONN)
        # If an import fails, the launcher starts a new interpreter, which reports the error in the job's log.
        subprocess.Popen(
            [sys.executable, "-m", "cpift.execution.preload", str(listener.fileno())],
            env=environment,
            pass_fds=[listener.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )


def accept_job(
    listener: socket.socket, run_worker: Callable[[], NoReturn], disconnect_signal: int = signal.SIGTERM
) -> None:
    """Accept one job and call `run_worker` in a new process, which gets `disconnect_signal` if its client exits."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel reaps the supervisors.
    with listener.accept()[0] as connection:
        if os.fork() == 0:
            try:
                listener.close()
                _supervise_worker(connection, run_worker, disconnect_signal)
            finally:
                os._exit(1)


def _supervise_worker(connection: socket.socket, run_worker: Callable[[], NoReturn], disconnect_signal: int) -> None:
    """Fork the worker that the client requests, forward signals to it, and reply with its exit status and usage."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    message, descriptors, _, _ = socket.recv_fds(connection, _MAX_MESSAGE_BYTES, 3)
    request = json.loads(message)
    os.chdir(request["working_directory"])
    os.environ.update(request["environment"])  # Variables that libraries set on import remain.
    sys.argv[1:] = request["arguments"]
    connection.send(_ACCEPTED)
    if (worker_pid := os.fork()) == 0:
        connection.close()
        terminate_on_parent_exit()
        for target, descriptor in enumerate(descriptors):
            os.dup2(descriptor, target)
            os.close(descriptor)
        run_worker()
    for descriptor in descriptors:
        os.close(descriptor)
    for signal_number in (signal.SIGINT, signal.SIGTERM):  # After a signal to the process group, the worker saves.
        signal.signal(signal_number, signal.SIG_IGN)

    def forward_signals() -> None:
        with suppress(OSError):
            while signal_message := connection.recv(1):
                os.kill(worker_pid, signal_message[0])
        with suppress(ProcessLookupError):
            os.kill(worker_pid, disconnect_signal)

    threading.Thread(target=forward_signals, daemon=True).start()
    _, wait_status, usage = os.wait4(worker_pid, 0)
    reply = os.waitstatus_to_exitcode(wait_status), usage.ru_maxrss, usage.ru_utime + usage.ru_stime
    connection.send(json.dumps(reply).encode())


def _is_run_active(socket_directory: Path) -> bool:
    try:
        with (socket_directory / _RUN_LOCK_FILE).open() as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def serve_jobs(listener: socket.socket, run_worker: Callable[[], NoReturn]) -> None:
    """Accept jobs until the run ends or none has arrived for _IDLE_TIMEOUT_SECONDS."""
    socket_path, last_job_time = Path(listener.getsockname()), time.monotonic()
    listener.settimeout(_POLL_SECONDS)
    while _is_run_active(socket_path.parent):
        if time.monotonic() - last_job_time > _IDLE_TIMEOUT_SECONDS:
            socket_path.unlink()  # The next launcher starts a new server.
            return
        with suppress(TimeoutError):
            accept_job(listener, run_worker)
            last_job_time = time.monotonic()
    # Snakemake cannot remove the directory if it was killed.
    for path in (socket_path, socket_path.with_name(_RUN_LOCK_FILE)):
        path.unlink(missing_ok=True)
    with suppress(OSError):  # Another server's socket may remain.
        socket_path.parent.rmdir()
