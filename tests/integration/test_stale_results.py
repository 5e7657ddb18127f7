"""A result's metadata describes the bytes that were used, and the output directory holds only the current results."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import psutil
import pytest

from cpift.cache.commit import commit_outputs
from cpift.cache.extension import matches_summary
from cpift.cache.job_spec import JobSpec, get_work_directory
from cpift.cache.metadata import CacheKey, OutputMetadata
from cpift.cache.obsolete_outputs import remove_results
from cpift.config import TaskData
from cpift.data.io.sources import find_task_sources
from cpift.execution import launcher
from preparing import preprocess_tasks
from running import (
    ENVIRONMENT,
    build_snakemake_command,
    filter_training_jobs,
    parse_job_names,
    read_result_table,
    run_snakemake,
    wait_until,
)
from tiny import make_project, write_task

pytestmark = [pytest.mark.workflow, pytest.mark.xdist_group("stale")]


@pytest.fixture(scope="module")
def finished_project(tmp_path_factory):
    directory = tmp_path_factory.mktemp("stale")
    config = make_project(directory, output="results", model="model", fusion={"omega": 1})
    config["tasks"] = [task | {"train": Path(task["train"]).name} for task in config["tasks"]]
    run_snakemake(directory, config, "results/report.html", "results/adapter")
    return directory, config


@pytest.fixture
def project(finished_project, tmp_path):
    return shutil.copytree(finished_project[0], tmp_path / "copied", symlinks=True), finished_project[1]


def read_files(directory):
    files = (path for path in directory.rglob("*") if path.is_file())
    return {str(path.relative_to(directory)): path.read_bytes() for path in files}


def test_extends_compares_with_the_data_that_the_model_was_trained_on(project):
    directory, config = project
    source, trained_table = directory / "copy.jsonl", (directory / "results/data/copy/train.parquet").read_bytes()
    original_text = source.read_text()
    write_task(source, "shout")
    run_snakemake(directory, config, "check")
    assert (directory / "results/data/copy/train.parquet").read_bytes() != trained_table

    new_task = {"name": "new", "train": str(write_task(directory / "new.jsonl", "shout", rows=60))}
    extension = {"extends": "results", "output": "extended", "device": "cpu", "tasks": [new_task]}
    assert filter_training_jobs(parse_job_names(run_snakemake(directory, extension, "-n"))) == {
        "probe-copy",
        "probe-new",
        "consolidate",
    }
    run_snakemake(directory, extension, "extended/backbone")
    assert list(read_files(directory / "extended/.cpift/extended/.superseded").values()) == [trained_table]

    source.write_text(original_text)
    run_snakemake(directory, extension, "extended/backbone")
    assert (directory / "extended/data/copy/train.parquet").read_bytes() == trained_table
    assert not (directory / "extended/logs/prepare-copy.log").exists()

    run_snakemake(directory, config | {"core": {"percent": 2}}, "results/cores/parity.parquet")
    assert "parity.parquet was replaced by a run that did not" in run_snakemake(
        directory, extension, "-n", succeeds=False
    )


@pytest.mark.parametrize("layout", ["directories", "zip"])
def test_a_task_matches_its_summary_until_a_splits_bytes_change(tmp_path, monkeypatch, layout):
    monkeypatch.chdir(tmp_path)
    first, second = (write_task(tmp_path / f"{name}.jsonl", name).read_text() for name in ("copy", "shout"))

    def write_source(train_text, test_text, readme=""):
        members = {"train/a.jsonl": train_text, "test/a.jsonl": test_text, "README.md": readme}
        with zipfile.ZipFile("source.zip", "w") as archive:
            for name, text in members.items():
                archive.writestr(name, text)
            archive.extractall("source")
        paths = {"train": "source.zip"} if layout == "zip" else {"train": "source/train", "test": "source/test"}
        return TaskData(name="t", **paths)

    summary = preprocess_tasks(tmp_path / "prepared", [write_source(first, second)])["t"].summary
    assert matches_summary(find_task_sources(write_source(first, second, readme="edited")), summary)
    assert not matches_summary(find_task_sources(write_source(second, first)), summary)
    assert not matches_summary(find_task_sources(write_source(first + second, second)), summary)


def commit_files(output_directory, job, path, names, inputs=None):
    job_spec = JobSpec(job, job, 1, inputs or {}, {"result": path}, {}, {}, {}, str(output_directory), "invocation")
    staging_directory = get_work_directory(output_directory, job) / "out"
    (staging_directory / path).mkdir(parents=True)
    for name in names:
        (staging_directory / path / name).write_text("{}")
    commit_outputs(job_spec, CacheKey.from_job_spec(job_spec), staging_directory)


@pytest.mark.parametrize(
    ("change", "is_committed"),
    [("none", True), ("touch input", True), ("edit and revert", False), ("delete", False), ("edit input", False)],
)
def test_job_whose_inputs_change_while_it_runs_commits_nothing(tmp_path, monkeypatch, capsys, change, is_committed):
    monkeypatch.chdir(tmp_path)
    output_directory, source = tmp_path / "results", write_task(tmp_path / "a.jsonl", "copy")
    commit_files(output_directory, "earlier", "input", ["weights.bin"])
    user_files = {"data": [str(source)]}
    job_spec = JobSpec(
        "job",
        "rule",
        1,
        {"input": "input"},
        {"table": "table"},
        {},
        {},
        user_files,
        str(output_directory),
        "invocation",
    )
    (tmp_path / "order.json").write_text(json.dumps(vars(job_spec)))

    def run_worker(_launcher, scratch_directory):
        (scratch_directory / "out").mkdir()
        (scratch_directory / "out/table").touch()
        (scratch_directory / "resume").touch()
        if change == "edit and revert":
            shutil.copy2(source, "saved")
            source.write_text("half a file")
            shutil.copy2("saved", source)
        elif change == "delete":
            source.unlink()
        elif change == "touch input":
            os.utime(output_directory / "input/weights.bin", (1, 1))
        elif change == "edit input":
            (output_directory / "input/weights.bin").write_text("other bytes")
        return 0

    monkeypatch.setattr(launcher.JobLauncher, "_run_with_oom_retries", run_worker)
    monkeypatch.setattr(launcher, "terminate_on_parent_exit", lambda: None)
    monkeypatch.setattr(sys, "argv", ["launcher", "step", "order.json", "--log=log"])
    assert launcher.main() == (0 if is_committed else 1)
    assert (
        (output_directory / "table").exists()
        == bool(OutputMetadata.load_if_exists(output_directory, "table"))
        == is_committed
    )
    assert ("wrote no outputs" in capsys.readouterr().err) != is_committed
    assert not list(output_directory.rglob("resume"))


def test_results_of_an_earlier_config_are_removed_once_the_new_model_is_complete(project):
    directory, config = project
    output_directory = directory / "results"
    (output_directory / "backbone/notes.txt").write_text("mine")
    changed = config | {"tasks": config["tasks"][:1], "backbone": {"kind": "base"}}
    run_snakemake(directory, changed, "results/fused")
    assert all((output_directory / path / "config.json").exists() for path in ("probes/parity", "backbone", "final"))

    assert "probes/parity" in run_snakemake(directory, changed).partition("Removed from results")[2]
    assert [path for path in output_directory.rglob("*parity*") if path.suffix != ".lock"] == []
    assert [path.relative_to(output_directory) for path in output_directory.glob("[!.]*/**/*backbone*")] == []
    assert read_files(output_directory / "backbone") == {"notes.txt": b"mine"}
    assert not (output_directory / "adapter").exists()  # The adapter was exported from the previous model.
    assert not (output_directory / ".cpift/finished-data").exists()
    assert "Nothing to be done" in run_snakemake(directory, changed)
    assert {"backbone", "probe-parity"} <= parse_job_names(run_snakemake(directory, config, "-n"))


def test_a_current_adapter_and_a_result_that_the_config_reads_are_not_removed(project):
    directory, config = project
    commit_files(directory / "results", "earlier", "baselines/earlier", ["config.json"])
    commit_files(directory / "results", "unused", "baselines/unused", ["config.json"])
    evaluated_task = {"name": "x", "test": "results/baselines/earlier", "evaluation_only": True}
    changed = config | {"tasks": [*config["tasks"], evaluated_task]}
    write_task(directory / "results/baselines/earlier/config.json", "shout")
    run_snakemake(directory, changed)
    assert [path.name for path in (directory / "results/baselines").iterdir()] == ["earlier"]
    assert (directory / "results/adapter/adapter_config.json").exists()


def test_removing_a_result_keeps_edited_and_added_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        commit_files(tmp_path, f"probe-{name}", f"probes/{name}", ["README.md", "model.safetensors"])
    (tmp_path / "probes/a/README.md").write_text("mine")
    (tmp_path / "probes/a/.git").mkdir()
    assert remove_results(tmp_path, lambda path: True) == ["probes/a", "probes/b"]
    assert sorted(path.name for path in (tmp_path / "probes").rglob("*")) == [".git", "README.md", "a"]
    assert remove_results(tmp_path, lambda path: True) == []


def test_the_explanation_lists_only_the_jobs_that_will_run(project):
    directory, config = project
    write_task(directory / "copy.jsonl", "shout")
    output = run_snakemake(directory, config, "-n", "--until", "prepare")
    assert "Will train: nothing." in output
    assert output.partition("inputs are unchanged.\n")[2].split("\n\n")[0] == "  prepare copy: copy.jsonl changed"
    assert "Will train: backbone." in run_snakemake(directory, config, "-n", "--omit-from", "probe")


def test_without_its_metadata_a_run_continues_under_overwrite_and_loses_nothing(project):
    directory, config = project
    output_directory = directory / "results"
    shutil.rmtree(output_directory / ".cpift")
    (output_directory / "notes.txt").write_text("mine")
    before = read_files(output_directory)
    assert "`--config overwrite=true` to move such files" in run_snakemake(directory, config, succeeds=False)
    assert "results/backup-1" in run_snakemake(
        directory, config | {"overwrite": True}, "results/data/copy/train.parquet"
    )
    unmoved = {path: content for path, content in before.items() if path.startswith(("notes.txt", "tensorboard/"))}
    assert read_files(output_directory / "backup-1") | unmoved == before
    assert (output_directory / "notes.txt").exists()
    assert "consolidate" in parse_job_names(run_snakemake(directory, config, "-n"))


def test_corrupt_state_files_give_no_traceback_and_still_reject_unrelated_runs(project):
    directory, config = project
    for path in (".cpift/started.json", "data/copy/summary.json"):
        (directory / "results" / path).write_text("")
    assert "summary.json is modified or corrupt" in run_snakemake(directory, config, "-n")
    unrelated = config | {"tasks": [{"name": "other", "train": str(write_task(directory / "other.jsonl", "shout"))}]}
    assert "holds the results of a run on other tasks" in run_snakemake(directory, unrelated, "-n", succeeds=False)
    (directory / "results/.cpift/owned.json").write_text("")
    assert "is missing or damaged" in run_snakemake(directory, config, "-n", succeeds=False)


def test_sigterm_to_snakemake_makes_training_save_and_stop(project):
    directory, config = project
    config = config | {"backbone": {"epochs": 10**4, "save_every_steps": 10**6}}
    before = read_result_table(directory / "results", "training/backbone")
    with subprocess.Popen(
        build_snakemake_command(directory, config, "results/backbone"),
        env=ENVIRONMENT,
        stderr=subprocess.PIPE,
        text=True,
    ) as run:
        try:
            assert any("[backbone] step 1/" in line for line in run.stderr)
            jobs = psutil.Process(run.pid).children(recursive=True)
            run.terminate()
            output = run.communicate(timeout=120)[1]
        finally:
            run.kill()
    assert run.returncode == 1
    assert "stopped after step" in output
    wait_until(lambda: not any(job.is_running() and job.status() != psutil.STATUS_ZOMBIE for job in jobs), 5)
    assert list(get_work_directory(directory / "results", "backbone").glob("*/resume/step-*"))
    assert read_result_table(directory / "results", "training/backbone").equals(before)
    assert not list(directory.glob(".snakemake/locks/*"))
