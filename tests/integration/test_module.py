"""cpift inside another workflow, and in a project that `cpift init` created."""

import json
import re
import subprocess
import sys

import pytest
import yaml

from running import ENVIRONMENT, REPOSITORY, WARM_ENVIRONMENT, parse_job_names
from tiny import make_project

pytestmark = pytest.mark.workflow
TRAIN_TABLE = "data/copy/train.parquet"  # a target that needs no training


def run_module(directory, module, *arguments, succeeds=True):
    """Run `python -m module` in `directory`, and return its stdout and stderr."""
    process = subprocess.run(
        [sys.executable, "-m", module, *arguments],
        cwd=directory,
        env=ENVIRONMENT | WARM_ENVIRONMENT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=900,
    )
    assert (process.returncode == 0) == succeeds, process.stdout[-6000:]
    return process.stdout


def run_parent_workflow(directory, *arguments, succeeds=True):
    return run_module(directory, "snakemake", *arguments, "--cores=2", succeeds=succeeds)


def format_module(name, config, prefix=None, rename=True):
    """Return the Snakefile statements that import all of cpift's rules as the module `name`."""
    return (
        f"module {name}:\n    snakefile: {str(REPOSITORY / 'Snakefile')!r}\n    config: {config!r}\n"
        + (f"    prefix: {prefix!r}\n" if prefix else "")
        + f"use rule * from {name}{f' as {name}_*' if rename else ''}\n"
    )


@pytest.fixture
def config(tmp_path):
    return make_project(tmp_path, tasks=["copy"], output="results")


def test_two_modules_write_separate_outputs_and_a_second_run_is_a_no_op(tmp_path, config):
    def write_snakefile(second_config):
        (tmp_path / "Snakefile").write_text(
            format_module("first", config)
            + format_module("second", second_config, prefix="other")
            + format_module("unused", config, prefix="unused")
            + "use rule prepare from second as second_prepare with:\n    priority: 5\n"
            + "rule collect:\n"
            + f"    input: rules.first_prepare.output.train.format(task='copy'), 'other/results/{TRAIN_TABLE}'\n"
            + "    output: 'sizes.txt'\n    default_target: True\n    shell: 'wc -c {input} > {output}'\n"
            + "onstart: print('parent handler')\n"
        )

    write_snakefile(config)
    assert "parent handler" in run_parent_workflow(tmp_path)
    assert len((tmp_path / "sizes.txt").read_text().splitlines()) == 3
    first, second = (
        json.loads((tmp_path / directory / f".cpift/records/{TRAIN_TABLE}.json").read_text())["identity"]
        for directory in ("results", "other/results")
    )
    assert first == second
    assert first["rule"] == "prepare"
    assert not (tmp_path / "unused").exists()
    assert "Nothing to be done" in run_parent_workflow(tmp_path)

    forced = run_parent_workflow(tmp_path, "--dry-run", "--forcerun", "first_prepare")
    assert "Module first:" in forced
    assert "Module second:" not in forced
    write_snakefile(config | {"tasks": [config["tasks"][0] | {"holdout": 0.3}]})
    changed = run_parent_workflow(tmp_path, "--dry-run")
    assert re.findall(r"rule (\w+):", changed) == ["second_prepare", "second_result", "collect"]


@pytest.mark.parametrize(("prefix", "rename"), [(None, False), ("tuned", True)])
def test_a_module_plans_a_whole_run(tmp_path, config, prefix, rename):
    (tmp_path / "Snakefile").write_text(format_module("cpift", config, prefix, rename))
    output = run_parent_workflow(tmp_path, "--dry-run")
    assert parse_job_names(output) >= {"gate", "backbone", "probe-copy", "consolidate", "report"}
    assert set(re.findall(r"log: (.*)/logs/", output)) == {"tuned/results" if prefix else "results"}


def test_modules_with_one_output_directory_are_rejected(tmp_path, config):
    (tmp_path / "Snakefile").write_text(format_module("first", config) + format_module("second", config))
    output = run_parent_workflow(tmp_path, "--dry-run", succeeds=False)
    assert "module first also writes to results" in output
    assert "Traceback" not in output


def test_modules_with_different_judge_urls_are_rejected(tmp_path, config):
    first, second = (config | {"evaluation": {"judge": {"url": f"http://localhost/{n}", "model": "j"}}} for n in "ab")
    (tmp_path / "Snakefile").write_text(format_module("first", first) + format_module("second", second, "other"))
    assert "module first has a different URL" in run_parent_workflow(tmp_path, "--dry-run", succeeds=False)


def test_plain_snakemake_works_after_init_and_the_dag_names_each_task(tmp_path, config):
    run_module(tmp_path, "cpift.cli", "init", ".")
    (tmp_path / "config/config.yaml").write_text(yaml.safe_dump(config))
    labels = re.findall(r'label = "(.*?)"', run_module(tmp_path, "snakemake", "--dag"))
    assert set(labels) >= {r"prepare\ntask: copy", r"probe\ntask: copy", r"cores\ntask: copy", "fuse", "report"}


def test_init_leaves_an_existing_workflow_unchanged(tmp_path):
    (tmp_path / "workflow").mkdir()
    (tmp_path / "workflow/Snakefile").touch()
    assert "no Snakefile was written" in run_module(tmp_path, "cpift.cli", "init", ".")
    assert {path.name for path in tmp_path.iterdir()} == {"workflow", "config", "slurm"}


def test_version_option_prints_the_version(tmp_path):
    assert re.fullmatch(r"cpift \d+\.\d+\.\d+\n", run_module(tmp_path, "cpift.cli", "--version"))
