"""Stops the running jobs when Snakemake receives SIGTERM or SIGINT.

By default, Snakemake forwards neither signal to local jobs, and on SIGTERM it waits for every job to finish.
"""

import signal
import threading
import time
from contextlib import suppress

import psutil

from cpift.execution import launcher

_POLL_SECONDS = 0.2


def install_stop_handlers() -> None:
    """Make both signals terminate the local jobs, which save a checkpoint, and cancel the cluster jobs."""
    terminator = threading.Thread(target=_terminate_launchers, daemon=True)

    def stop_run(signal_number: int, _frame: object) -> None:
        if not terminator.ident:
            terminator.start()
        elif signal_number == signal.SIGTERM:  # Schedulers repeat SIGTERM; only a second Ctrl-C aborts the wait.
            return
        raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, stop_run)
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:  # A shell's background jobs ignore SIGINT.
        signal.signal(signal.SIGINT, stop_run)


def _terminate_launchers() -> None:
    """Send SIGTERM once to each launcher, including those that Snakemake had scheduled but not yet started."""
    terminated: set[psutil.Process] = set()
    while True:
        for child in set(psutil.Process().children()) - terminated:
            with suppress(psutil.Error):
                if launcher.__name__ in child.cmdline():
                    child.terminate()
                    terminated.add(child)
        time.sleep(_POLL_SECONDS)
