"""A result is replaced only by a complete result, and only files that cpift wrote are deleted."""

import itertools
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from cpift.cache.commit import commit_outputs, finish_interrupted_commits
from cpift.cache.job_spec import JobSpec
from cpift.cache.metadata import CacheKey, OutputMetadata
from running import (
    ENVIRONMENT,
    WARM_ENVIRONMENT,
    build_snakemake_command,
    build_targets,
    get_mtimes,
    run_snakemake,
    wait_until,
)
from tiny import make_model, make_project, write_task

pytestmark = pytest.mark.workflow


def read_files(directory):
    return {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def add_user_files(directory):
    (directory / ".git/objects").mkdir(parents=True, exist_ok=True)
    (directory / ".git/HEAD").write_text("mine")
    (directory / "notes.txt").write_text("mine")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Build three runs that together cover every rule that writes a model."""
    directory = tmp_path_factory.mktemp("publishing")
    plain = make_project(directory, baselines=["mixed", "average", "no_freezing"], fusion={"omega": 1})
    lora = LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    get_peft_model(AutoModelForCausalLM.from_pretrained(directory / "model"), lora).save_pretrained(directory / "lora")
    swept = plain | {"output": str(directory / "swept"), "backbone": {"kind": "staged"}, "fusion": {"omega": [0.5, 1]}}
    swept["tasks"] = [plain["tasks"][0] | {"checkpoint": str(directory / "lora")}, plain["tasks"][1]]
    new_task = {"name": "shout", "train": str(write_task(directory / "shout.jsonl", "shout"))}
    extension = {"extends": plain["output"], "output": str(directory / "more"), "device": "cpu", "tasks": [new_task]}
    build_targets(plain, "report.html", "adapter")
    build_targets(swept, "final")
    build_targets(extension, "fused")
    return {"plain": plain, "swept": swept, "extension": extension}


@pytest.mark.xdist_group("publishing")
@pytest.mark.parametrize(
    ("run", "job", "model"),
    [
        ("extension", "fuse", "fused"),  # First, because later cases add files to the extended run.
        ("extension", "import_run", "backbone"),
        ("plain", "import_model", ".cpift/base"),
        ("plain", "backbone", "backbone"),
        ("plain", "probe-copy", "probes/copy"),
        ("plain", "fuse", "fused"),
        ("plain", "consolidate", "final"),
        ("plain", "baseline-mixed", "baselines/mixed"),
        ("plain", "merge-average", "baselines/average"),
        ("plain", "ablation-no_freezing", "baselines/no_freezing"),
        ("plain", "export", "adapter"),
        ("swept", "backbone", "sweeps/percent-1_threshold-0.1/backbone"),
        ("swept", "choose", "final"),
    ],
)
def test_a_model_survives_a_rerun_that_is_killed_fails_or_fills_the_disk(runs, run, job, model):
    config, output_directory = runs[run], Path(runs[run]["output"])
    if not model.startswith("."):
        add_user_files(output_directory / model)
    before, rerun_arguments = (
        read_files(output_directory / model),
        [output_directory / model, "--forcerun", job.partition("-")[0]],
    )
    for fault in ("kill", "failure", "full disk"):
        fault_environment = ENVIRONMENT | WARM_ENVIRONMENT | {"FAULT": fault, "FAULTY_JOB": job}
        output = run_snakemake(
            output_directory.parent,
            config,
            *rerun_arguments,
            "--nolock",
            succeeds=False,
            env=fault_environment,
            start_new_session=True,
        )
        assert ("is full. Free some space and run again" in output) == (fault == "full disk"), output[-3000:]
        assert read_files(output_directory / model) == before, fault
    output = run_snakemake(output_directory.parent, config, output_directory / model)
    assert "tokens/s" not in output  # The previous result is still current, so nothing trains.
    assert read_files(output_directory / model) == before


@pytest.mark.xdist_group("publishing")
def test_full_disk_during_a_checkpoint_is_reported(runs):
    config = runs["plain"] | {"probe": {"save_every_steps": 1}}
    output_directory, fault_environment = (
        Path(config["output"]),
        {"FAULT": "full disk", "FAULTY_JOB": "probe-copy", "FREE_BYTES": "20000"},
    )
    arguments = output_directory / "probes/copy", "--forcerun", "probe"
    output = run_snakemake(
        output_directory.parent,
        config,
        *arguments,
        succeeds=False,
        env=ENVIRONMENT | WARM_ENVIRONMENT | fault_environment,
    )
    assert "is full. Free some space and run again" in output[-600:]


def test_new_result_keeps_user_files_and_edits(tmp_path):
    config = make_project(tmp_path, tasks=["copy"], fusion={"omega": 1}, consolidation={"keep_best": False})
    final = build_targets(config, "final") / "final"
    add_user_files(final)
    (final / "README.md").write_text("mine")
    before = read_files(final)
    build_targets(config | {"fusion": {"omega": 0.5}}, "final")
    after = read_files(final)
    assert after["model.safetensors"] != before["model.safetensors"]
    assert {name for name, content in after.items() if content == b"mine"} == {
        ".git/HEAD",
        "notes.txt",
        "README.edited-1.md",
    }
    assert (final / ".git/objects").is_dir()
    assert not list(final.parent.rglob("*.cpift-*"))


def test_interrupted_commit_leaves_all_old_or_all_new_outputs(tmp_path, monkeypatch):
    def commit_version(output_directory, version, names):
        job_spec = JobSpec(
            "job", "rule", version, {}, {"model": "final", "table": "t.parquet"}, {}, {}, {}, str(output_directory), "i"
        )
        staging_directory = output_directory / ".cpift/work/job/out"
        (staging_directory / "final").mkdir(parents=True, exist_ok=True)
        for name in ("t.parquet", *(f"final/{name}" for name in names)):
            (staging_directory / name).write_text(str(version))
        commit_outputs(job_spec, CacheKey.from_job_spec(job_spec), staging_directory)

    def interrupt_commit_at(count):
        """Commit in a child that exits without cleanup at file system call `count`. Return whether it exited early."""
        if (child := os.fork()) == 0:
            calls = itertools.count()

            def wrap_with_exit(call):
                return lambda *args, **kwargs: os._exit(1) if next(calls) == count else call(*args, **kwargs)

            for name in ("rename", "replace", "unlink", "rmdir", "fsync"):
                setattr(os, name, wrap_with_exit(getattr(os, name)))
            try:
                commit_version(output_directory, 2, ["a.safetensors", "c.safetensors"])
            finally:
                os._exit(0)
        return os.waitpid(child, 0)[1] != 0

    monkeypatch.chdir(tmp_path)
    versions = []
    for count in itertools.count():
        output_directory = tmp_path / str(count)
        commit_version(output_directory, 1, ["a.safetensors", "b.safetensors"])
        add_user_files(output_directory / "final")
        was_interrupted = interrupt_commit_at(count)
        finish_interrupted_commits(output_directory)
        version = (output_directory / "t.parquet").read_bytes()
        shards = dict.fromkeys(("a.safetensors", "b.safetensors" if version == b"1" else "c.safetensors"), version)
        assert read_files(output_directory / "final") == shards | {"notes.txt": b"mine", ".git/HEAD": b"mine"}
        for path in ("final", "t.parquet"):
            metadata = OutputMetadata.load_if_exists(output_directory, path)
            assert (metadata.identity.version, metadata.find_integrity_error(output_directory / path)) == (
                int(version),
                None,
            )
        versions.append(int(version))
        if not was_interrupted:
            break
    assert versions == sorted(versions)
    assert versions.count(1) > 5 < versions.count(2)


@pytest.mark.parametrize("user_path", ["final/notes.txt", "report.html", "data/copy/train.parquet", "logs/score.log"])
def test_user_file_at_an_output_path_is_rejected(tmp_path, user_path):
    (tmp_path / user_path).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / user_path).write_text("mine")
    assert "was not made by cpift" in run_snakemake(tmp_path, make_project(tmp_path, output="."), "-n", succeeds=False)


def test_user_directory_created_during_the_run_is_not_replaced(tmp_path):
    config = make_project(tmp_path, tasks=["copy"], output=".", fusion={"omega": 1})
    with subprocess.Popen(
        build_snakemake_command(tmp_path, config), env=ENVIRONMENT | WARM_ENVIRONMENT, stderr=subprocess.PIPE, text=True
    ) as run:
        wait_until((tmp_path / "logs").exists)
        add_user_files(tmp_path / "fused")
        assert "fused was not made by cpift" in run.stderr.read()
    assert "fused was not made by cpift" in run_snakemake(tmp_path, config, succeeds=False)
    assert set(read_files(tmp_path / "fused")) == {"notes.txt", ".git/HEAD"}


def test_sources_may_be_next_to_outputs_but_not_overlap_them(tmp_path):
    config = make_project(tmp_path, tasks=["copy"], output=".", backbone={"kind": "base"})
    (tmp_path / "data").mkdir()
    write_task(tmp_path / "data/a.jsonl", "copy")
    (tmp_path / "link").symlink_to(tmp_path / "final")

    def run_dry_run(succeeds, **overrides):
        return run_snakemake(tmp_path, config | {"tasks": [config["tasks"][0] | overrides]}, "-n", succeeds=succeeds)

    for sibling_source in ("data/a.jsonl", "data/*.jsonl"):
        run_dry_run(True, train=sibling_source)
    assert "includes this run's output" in run_dry_run(False, train="data")
    assert "includes this run's output" in run_dry_run(False, train="data/**/*")
    build_targets(config | {"output": str(tmp_path / "results")}, "probes/copy")
    config["output"] = "results"
    (tmp_path / "link").unlink()
    (tmp_path / "link").symlink_to(tmp_path / "results/final")
    make_model(tmp_path / "results/final")
    for nested_source in ("results/final", "link"):
        assert "which this run replaces" in run_dry_run(False, checkpoint=nested_source)


def test_unrelated_run_needs_overwrite_to_replace_results(tmp_path):
    config = make_project(tmp_path, tasks=["copy"])
    output_directory = build_targets(config, "backbone")
    before = get_mtimes(output_directory)
    other_tasks = config | {"tasks": [{"name": "other", "train": str(write_task(tmp_path / "other.jsonl", "shout"))}]}
    other_model = config | {"model": str(shutil.copytree(tmp_path / "model", tmp_path / "larger"))}
    for unrelated, difference in ((other_tasks, "on other tasks (copy)"), (other_model, "of the model")):
        assert f"holds the results of a run {difference}" in run_snakemake(tmp_path, unrelated, succeeds=False)
    demo = [
        argument
        for argument in build_snakemake_command(tmp_path, {}, "--dry-run")
        if "config" not in Path(argument).name
    ]
    assert "log: demo-results/logs/" in subprocess.check_output(demo, text=True, stderr=subprocess.STDOUT)
    assert get_mtimes(output_directory) == before
    run_snakemake(tmp_path, config | {"tasks": [config["tasks"][0] | {"name": "renamed"}]}, "--dry-run")
    run_snakemake(tmp_path, other_tasks, output_directory / "backbone", "--config", "overwrite=true")
    assert "Nothing to be done" in run_snakemake(tmp_path, other_tasks, output_directory / "backbone")


def test_a_second_working_directory_cannot_write_to_an_output_that_is_in_use(tmp_path):
    config = make_project(tmp_path, tasks=["copy"], backbone={"epochs": 10**4})
    (tmp_path / "second").mkdir()
    with subprocess.Popen(
        build_snakemake_command(tmp_path, config), env=ENVIRONMENT | WARM_ENVIRONMENT, stderr=subprocess.DEVNULL
    ) as first:
        try:
            wait_until((tmp_path / "results/logs").exists)
            output = run_snakemake(tmp_path / "second", config | {"backbone": {}}, succeeds=False)
        finally:
            first.kill()
    assert "another run is writing to" in output
    assert "Traceback" not in output
