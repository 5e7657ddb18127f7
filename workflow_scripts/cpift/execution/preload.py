"""The entry point of a fork server: imports what workers need, then serves jobs on the socket in `sys.argv[1]`."""

import os
import pkgutil
import socket
import sys
from importlib import import_module

from cpift.execution import worker
from cpift.execution.fork_server import serve_jobs

# The steps load these on first use.
_LIBRARY_MODULES = "numba", "transformers.modeling_layers", "transformers.models.auto.tokenization_auto"


def preload_modules() -> None:
    """Import the steps and their libraries. Do not compute with torch here: OpenMP threads do not survive a fork."""
    with worker.speed_up_imports():
        for module_name in _LIBRARY_MODULES:
            import_module(module_name)
        # Both libraries build their registries on first use, which would cost each job about half a second.
        import_module("numba.core.registry").cpu_target.target_context.refresh()
        import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")
    for step in pkgutil.iter_modules(import_module("cpift.steps").__path__):
        worker.import_step(step.name)


if __name__ == "__main__":
    preload_modules()
    serve_jobs(socket.socket(fileno=int(sys.argv[1])), worker.run_and_exit)
    os._exit(0)  # Interpreter shutdown would take a second to free torch's objects.
