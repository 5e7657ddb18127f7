"""The built wheel, installed in a separate virtual environment."""

import os
import subprocess
import sys
import sysconfig
import venv

import pytest
import yaml

from running import REPOSITORY
from tiny import make_project

pytestmark = pytest.mark.workflow


def test_wheel_runs_a_pipeline_outside_the_checkout(tmp_path):
    def run_command(*command, **options):
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        return subprocess.run(
            command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
        )

    run_command(
        sys.executable, "-m", "build", "--wheel", "--no-isolation", f"--outdir={tmp_path}", REPOSITORY, check=True
    )
    venv_directory = tmp_path / "other venv"
    venv.create(venv_directory, symlinks=True)
    python, cpift = venv_directory / "bin/python", venv_directory / "bin/cpift"
    run_command(
        sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", *tmp_path.glob("*.whl"), check=True
    )
    # Reuse this environment's dependencies. A path in a .pth file does not activate the checkout's editable install.
    (next(venv_directory.glob("lib/*/site-packages")) / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    assert str(venv_directory) in run_command(python, "-c", "import cpift; print(cpift.__file__)", cwd=tmp_path).stdout

    project = tmp_path / "new project"
    run_command(cpift, "init", project, check=True)
    assert yaml.safe_load((project / "slurm/config.yaml").read_text())["executor"] == "slurm"
    assert "prepare-dates" in run_command(cpift, "run", "--dry-run", cwd=project).stdout
    config = make_project(project, tasks=["copy"], output="results", fusion={"omega": [0.5, 1]}, cpu_kernels=False)
    (project / "config/config.yaml").write_text(yaml.safe_dump(config))
    assert "nothing was written" in run_command(cpift, "init", project).stdout
    process = run_command(cpift, "run", "--cores", "2", cwd=project)
    assert "Final model: results/final" in process.stdout, process.stdout[-6000:]
    assert "Nothing to be done" in run_command(cpift, "run", "--cores", "2", cwd=project).stdout
    assert "Nothing to be done" in run_command(python, "-m", "snakemake", "--cores", "2", cwd=project).stdout
    assert "<h1>" in (project / "results/report.html").read_text()
