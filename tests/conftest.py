import os
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings

from warm_workers import start_warm_servers

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["OMP_WAIT_POLICY"] = "passive"  # Slurm jobs run more threads than there are cores.

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure(config):
    if not hasattr(config, "workerinput"):  # xdist's workers use the servers of the process that started them.
        stack = ExitStack()
        config.add_cleanup(stack.close)
        stack.enter_context(start_warm_servers())


@pytest.fixture(scope="session")
def imported_model(tmp_path_factory):
    """Return a function that imports a tiny model of a family, cached for the session."""
    from functools import cache

    import tiny

    return cache(lambda family="llama": tiny.import_tiny_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture
def server():
    """Yield a scripted judge server; see `start_judge_server`."""
    from judge_helpers import start_judge_server

    with start_judge_server() as judge_server:
        yield judge_server


@pytest.fixture
def two_visible_gpus(tmp_path, monkeypatch):
    """Install a fake nvidia-smi that lists eight GPUs, make GPUs 2 and 5 visible, and yield the environment."""
    from cpift.resources import gpu_devices
    from running import ENVIRONMENT

    executable = tmp_path / "nvidia-smi"
    executable.write_text('#!/bin/sh\nfor i in 0 1 2 3 4 5 6 7; do echo "$i, GPU-$i, 81559"; done\n')
    executable.chmod(0o755)
    overrides = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": "2,5", "TMPDIR": str(tmp_path)}
    for name, value in overrides.items():
        monkeypatch.setenv(name, value)
    lookups = gpu_devices._list_installed_gpus, gpu_devices._list_mig_instances
    for lookup in lookups:
        lookup.cache_clear()
    yield ENVIRONMENT | overrides
    for lookup in lookups:
        lookup.cache_clear()
