"""Fork servers that start the Snakemake, launcher and worker processes of a test session without their imports.

Each process runs its usual entry point with its usual arguments. warm/sitecustomize.py redirects it to a server.
The per-run fork servers are disabled. FAULT names a fault to inject into the job FAULTY_JOB.
"""

import atexit
import fcntl
import gc
import itertools
import marshal
import os
import pkgutil
import resource
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
import warnings
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from importlib import import_module
from pathlib import Path

lazy import snakemake.cli
lazy from matplotlib.figure import Figure
lazy from numba.core.dispatcher import Dispatcher

from cpift.execution.fork_server import FORK_SERVER_VARIABLE
from cpift.utils.job_context import terminate_on_parent_exit
lazy from cpift.execution import launcher, worker
lazy from cpift.execution.preload import preload_modules
lazy from cpift.snakemake_integration.slurm_plugin import ResumingExecutor
lazy from simulated import install_for_worker

SOURCE_DIRECTORY = Path(__file__).parents[2] / "workflow_scripts"
_SOCKET_DIRECTORY_VARIABLE = "WARM_WORKERS"
_JOBS_PER_KERNEL_LOAD = 50


@contextmanager
def start_warm_servers():
    """Start the servers for this process and its descendants. Each imports nothing until its first request."""
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        for kind in _SERVERS:
            with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
                listener.bind(f"{directory}/{kind}")
                listener.listen()
                server = subprocess.Popen(
                    [sys.executable, __file__, str(listener.fileno()), kind],
                    env=os.environ | {"PYTHONPATH": str(SOURCE_DIRECTORY)},
                    pass_fds=[listener.fileno()],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                )
            stack.enter_context(server)
            stack.callback(server.kill)
        os.environ[_SOCKET_DIRECTORY_VARIABLE] = directory
        yield


def get_warm_environment():
    """Return the environment variables that redirect new processes to the servers."""
    python_path = f"{Path(__file__).with_name('warm')}{os.pathsep}{SOURCE_DIRECTORY}"
    return {"PYTHONPATH": python_path, FORK_SERVER_VARIABLE: "0"}


def _import_modules(*names):
    for name in names:
        import_module(name)


def _preload_snakemake():
    snakemake.cli.get_argument_parser()  # imports the plugins
    _import_modules("snakemake.workflow", "snakemake.executors.local", "smart_open", "yte", "pydantic.type_adapter")
    _import_modules("cpift.snakemake_integration.context")
    _import_modules(*(f"cpift.steps.{step.name}" for step in pkgutil.iter_modules([SOURCE_DIRECTORY / "cpift/steps"])))
    ResumingExecutor._max_poll_seconds = 0.5  # The plugin adds 10 s to its interval after each poll.


def _preload_launcher():
    _import_modules("cpift.execution.launcher", "_colorize", "decimal")


def _preload_worker():
    preload_modules()
    # Numba would create a semaphore, which every worker would share, and which a killed one might never release.
    import_module("numba.np.ufunc.parallel")._backend_init_process_lock = nullcontext()
    with worker.speed_up_imports():
        _import_modules("torch.distributed.checkpoint", "torch.distributed.fsdp", "torch.distributed.launcher", "peft")
        _import_modules(*(f"transformers.models.{family}.modeling_{family}" for family in ("llama", "gpt2")))
        _import_modules("cpift.models.backends.cpu.backend", "cpift.models.backends.cpu.adamw", "jinja2.ext")
        _import_modules("pydantic.type_adapter", "pydantic.dataclasses", "jinja2.debug")
        Figure().text(0, 0, "loads the fonts").figure.savefig(os.devnull, format="svg")
    # Numba aborts a direct child of the process that initialized OpenMP, although no thread has been started yet.
    import_module("numba").get_num_threads()
    if os.fork():
        os.wait()
        os._exit(1)
    terminate_on_parent_exit()


def _load_compiled_kernels(dispatchers):
    """Load the kernels that jobs have compiled to numba's disk cache, which would take each job 0.2 s."""
    for dispatcher in dispatchers:
        for signature, *_ in dispatcher._cache._cache_file._load_index():
            if signature not in dispatcher.overloads:
                dispatcher.compile(signature)


def _find_kernel_dispatchers():
    """Return the numba dispatchers of cpift that have a disk cache."""
    gc.unfreeze()
    dispatchers = [value for value in gc.get_objects() if issubclass(type(value), Dispatcher)]
    return [value for value in dispatchers if value.py_func.__module__.startswith("cpift") and value.stats.cache_path]


def _run_snakemake():
    os.setsid()
    os.environ["SNAKEMAKE_PID"] = str(os.getpid())
    snakemake.cli.main()


def _run_launcher():
    os.environ["LAUNCHER_PID"] = str(os.getpid())
    return launcher.main()


def _run_worker():
    if sys.argv[0] != worker.__name__:
        runpy.run_module(sys.argv[0], run_name="__main__")
        return 0
    step, job_name = sys.argv[1], Path(sys.argv[2]).parent.name
    fault = os.environ.get("FAULT") if job_name == os.environ.get("FAULTY_JOB") else None
    if fault == "full disk":
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(os.environ.get("FREE_BYTES", 3000)),) * 2)
    if "SIMULATED_GPU" in os.environ and ("--cuda" in sys.argv or step == "preflight"):
        install_for_worker()
    exit_status = worker.main()
    if fault == "kill":  # Kill Snakemake and the launcher just before the outputs are committed.
        os.killpg(int(os.environ["SNAKEMAKE_PID"]), signal.SIGKILL)
        with suppress(ProcessLookupError):
            os.kill(int(os.environ["LAUNCHER_PID"]), signal.SIGKILL)
    return 1 if fault == "failure" else exit_status


def _replace_client(connection):
    """Take over the arguments, environment and streams of the client, and send it this process's id."""
    request, descriptors, _, _ = socket.recv_fds(connection, 1 << 18, 3)
    sys.argv[:], environment, working_directory = marshal.loads(request)
    os.environ.update(environment)  # Variables that libraries set on import remain.
    tempfile.tempdir = None  # TMPDIR may differ from the server's.
    os.chdir(working_directory)
    for target, descriptor in enumerate(descriptors):
        os.dup2(descriptor, target)
        os.close(descriptor)
    # The kernel kills this process when the client's end of the connection closes, so a test can kill either one.
    fcntl.fcntl(connection, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(connection, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(connection, fcntl.F_SETFL, os.O_ASYNC)
    connection.send(str(os.getpid()).encode())


def _call_entry_point(main):
    """Call `main` and the exit handlers as the interpreter would, and return the exit status."""
    try:
        exit_status = main()
    except SystemExit as error:
        exit_status = error.code
    except BaseException:
        exit_status = traceback.format_exc()
    if isinstance(exit_status, str):
        print(exit_status, file=sys.stderr)
    threading._shutdown()
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    return 1 if isinstance(exit_status, str) else exit_status or 0


def _serve_requests(listener, kind):
    preload, main = _SERVERS[kind]
    select.select([listener], [], [])
    preload()
    dispatchers = _find_kernel_dispatchers() if kind == "worker" else []
    atexit._clear()  # The server's exit handlers must not run in each of its children.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel reaps the children.
    for job_count in itertools.count():
        if job_count % _JOBS_PER_KERNEL_LOAD == 0:
            _load_compiled_kernels(dispatchers)
            gc.freeze()
        with listener.accept()[0] as connection:
            if os.fork() == 0:
                try:
                    listener.close()
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    _replace_client(connection)
                    connection.send(bytes([_call_entry_point(main)]))
                finally:
                    os._exit(0)


_SERVERS = {
    "snakemake": (_preload_snakemake, _run_snakemake),
    "launcher": (_preload_launcher, _run_launcher),
    "worker": (_preload_worker, _run_worker),
}

if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".* is multi-threaded", module="__main__")  # Libraries start idle threads.
    _serve_requests(socket.socket(fileno=int(sys.argv[1])), sys.argv[2])
