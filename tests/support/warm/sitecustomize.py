"""Makes a new Snakemake, launcher or worker process the client of a fork server in warm_workers.py.

Python imports this file at start-up in every process that has this directory on its PYTHONPATH. It runs twice per job,
so it uses the C modules directly: importing `signal` and `socket` would double its time.
"""

import _signal
import _socket
import marshal
import os
import select
import sys
import time

SERVER_BY_MODULE = {
    "snakemake": "snakemake",
    "cpift.execution.launcher": "launcher",
    "cpift.execution.worker": "worker",
    "torch.distributed.run": "worker",
    "simulated.peaks": "worker",
    "divergence_on_ranks": "worker",
}


def run_in_server(arguments):
    """Have a server run `python -m *arguments`, forward stop signals to that process, and exit with its status."""
    parent_pid, connection = os.getppid(), _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    connection.connect(f"{os.environ['WARM_WORKERS']}/{SERVER_BY_MODULE[arguments[0]]}")
    descriptors = b"".join(descriptor.to_bytes(4, sys.byteorder) for descriptor in range(3))
    request = marshal.dumps((arguments, dict(os.environ), os.getcwd()))
    connection.sendmsg([request], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, descriptors)])
    pid = int(connection.recv(16))
    for signal_number in (_signal.SIGINT, _signal.SIGTERM):
        _signal.signal(signal_number, lambda number, _: signal_process(pid, number))
    while not select.select([connection], [], [], 0.5)[0]:
        if os.getppid() != parent_pid:
            os._exit(1)
    exit_status = connection.recv(1)
    while signal_process(pid, 0):  # The process holds its file locks until it has exited.
        time.sleep(0.005)
    if not exit_status:
        os.kill(os.getpid(), _signal.SIGKILL)
    os._exit(exit_status[0])


def signal_process(pid, signal_number):
    """Send a signal, and return whether the process exists."""
    try:
        os.kill(pid, signal_number)
    except ProcessLookupError:
        return False
    return True


def claim_cold_start(arguments):
    """Return whether this is the first Slurm job of the rule COLD_RULE, which Slurm must be able to signal."""
    if "--target-jobs" not in arguments or os.path.exists(".started-cold"):
        return False
    if arguments[arguments.index("--target-jobs") + 1].partition(":")[0] != os.environ.get("COLD_RULE"):
        return False
    os.mkdir(".started-cold")
    return True


_arguments = [argument for argument in sys.orig_argv[1:3] if argument not in ("-P", "-u")] + sys.orig_argv[3:]
if "WARM_WORKERS" in os.environ and _arguments[:1] == ["-m"] and _arguments[1] in SERVER_BY_MODULE:
    if claim_cold_start(_arguments):
        del os.environ["WARM_WORKERS"]
    else:
        try:
            run_in_server(_arguments[1:])
        except Exception:  # Python would ignore the error, and run the module without the server.
            sys.excepthook(*sys.exc_info())
            os._exit(1)
