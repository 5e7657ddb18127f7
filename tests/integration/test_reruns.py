"""A job reruns if and only if its cache key has changed, and the terminal shows the reason."""

import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from cpift.cache import hashing
from running import (
    REPOSITORY,
    build_snakemake_command,
    filter_training_jobs,
    get_mtimes,
    list_dry_run_jobs,
    parse_job_names,
    run_snakemake,
)
from tiny import make_project, write_jsonl, write_task

pytestmark = [pytest.mark.workflow, pytest.mark.xdist_group("reruns")]
PROBES = {"probe-copy", "probe-parity"}


@pytest.fixture(scope="module")
def finished_project(tmp_path_factory):
    directory = tmp_path_factory.mktemp("reruns")
    overrides = {"backbone": {"kind": "base"}, "fusion": {"omega": 1}, "baselines": ["mixed", "dare"]}
    config = make_project(directory, output="results", model="model", **overrides)
    config["tasks"][0] |= {"train": "copy"}
    config["tasks"][1] |= {"train": "parity.jsonl", "test": "held.jsonl"}
    (directory / "copy").mkdir()
    (directory / "copy.jsonl").rename(directory / "copy/train.jsonl")
    for file in ("copy/test.jsonl", "held.jsonl"):
        write_task(directory / file, "shout", rows=12)
    run_snakemake(directory, config)
    return directory, config


@pytest.fixture
def project(finished_project, tmp_path):
    """Copy the finished project with `cp -r`, which gives the files new modification times in arbitrary order."""
    subprocess.run(["cp", "-r", finished_project[0], tmp_path / "copied"], check=True)
    return tmp_path / "copied", finished_project[1]


def override_task(config, index, **overrides):
    return config | {"tasks": [task | overrides if i == index else task for i, task in enumerate(config["tasks"])]}


def get_weight_mtimes(directory):
    return {path: mtime for path, mtime in get_mtimes(directory / "results").items() if path.suffix == ".safetensors"}


def test_nothing_reruns_for_copying_touching_reordering_or_resources(project):
    directory, config = project
    assert "Nothing to be done" in run_snakemake(directory, config)
    for file in (*directory.glob("model/*"), *directory.rglob("*.jsonl"), *directory.glob("results/*/*.parquet")):
        file.touch()
    changed = dict(reversed(config.items())) | {"resources": {"gpu_model": "a100"}, "device": "auto"}
    changed["train"] = dict(reversed(config["train"].items())) | {"save_every_steps": 7}
    overrides = ["--set-resources", "probe:mem_mb=5", "probe:slurm_partition=x", "--set-threads", "probe=2"]
    assert "Nothing to be done" in run_snakemake(directory, changed, "--dry-run", *overrides)


def test_nothing_reruns_after_a_move_or_without_snakemake_metadata(project, tmp_path):
    directory, config = project
    moved = directory.rename(tmp_path / "moved")
    assert (moved / "results/.cpift/base/model.safetensors").resolve() == moved / "model/model.safetensors"
    assert list_dry_run_jobs(moved, config) == set()
    shutil.rmtree(moved / ".snakemake")
    assert list_dry_run_jobs(moved, config, "results/final") <= {"final"}
    assert "fuse" in list_dry_run_jobs(moved, config | {"fusion": {"omega": 2}})
    absolute = override_task(config, 1, train=str(moved / "parity.jsonl")) | {"model": str(moved / "model")}
    assert list_dry_run_jobs(moved, absolute) == {"report"}  # The report stores the config.


def test_nothing_reruns_for_a_change_to_the_code_unless_a_version_is_raised(project, tmp_path):
    directory, config = project
    checkout = tmp_path / "checkout"
    for name in ("rules", "workflow_scripts", "envs", "profiles"):
        shutil.copytree(REPOSITORY / name, checkout / name, copy_function=shutil.copyfile)
    for file in [shutil.copyfile(REPOSITORY / "Snakefile", checkout / "Snakefile"), *checkout.rglob("*.py")]:
        file.write_text(file.read_text() + "\n# refactored\n")
    command = [
        argument.replace(str(REPOSITORY), str(checkout)) if "Snakefile" in argument else argument
        for argument in build_snakemake_command(directory, config, "-n")
    ]
    assert "Nothing to be done" in subprocess.check_output(command, text=True, stderr=subprocess.STDOUT)
    with (checkout / "workflow_scripts/cpift/steps/overlap.py").open("a") as file:
        file.write("OverlapConfig.version += 1\n")
    assert "overlap: this release of cpift changes" in subprocess.check_output(
        command, text=True, stderr=subprocess.STDOUT
    )


@pytest.mark.parametrize("file", ["held.jsonl", "copy/test.jsonl"])
def test_editing_a_test_file_trains_nothing(project, file):
    directory, config = project
    before = get_weight_mtimes(directory)
    write_task(directory / file, "shout", rows=15)
    output = run_snakemake(directory, config)
    assert "Will train: nothing." in output
    assert f"predict final: {file} changed" in output
    assert not filter_training_jobs(parse_job_names(output))
    assert get_weight_mtimes(directory) == before


def test_change_reruns_only_its_dependent_jobs(project):
    directory, config = project
    scoring = {"score", "report"}
    from_fusion = {"gate", "fuse", "consolidate", "predict-fused", "predict-final", "dispute", "drift", *scoring}
    assert list_dry_run_jobs(directory, config | {"fusion": {"omega": 2}}) == from_fusion
    output = run_snakemake(directory, config | {"core": {"percent": 2}}, "--dry-run")
    assert parse_job_names(output) == from_fusion | {"cores-copy", "cores-parity", "overlap", "cluster"}
    assert "  fuse: core.percent 1 → 2\n" in output
    assert not filter_training_jobs(list_dry_run_jobs(directory, override_task(config, 0, metric="f1")))
    added = {"name": "added", "train": str(write_task(directory / "added.jsonl", "shout"))}
    assert filter_training_jobs(list_dry_run_jobs(directory, config | {"tasks": [added, *config["tasks"]]})) == {
        "probe-added",
        "consolidate",
        "baseline-mixed",
    }
    for overrides in ({"learning_rate": 0.5}, {"max_length": 4096}):
        assert filter_training_jobs(list_dry_run_jobs(directory, config | {"baseline": overrides})) == {
            "baseline-mixed"
        }
    dare = {"gate", "search_merge-dare", "merge-dare", "predict-dare", "drift", *scoring}
    assert list_dry_run_jobs(directory, config | {"baseline": {"density": 0.5}}) == dare
    assert list_dry_run_jobs(directory, config | {"baseline": {"groups": 2}}) == {"report"}


def test_swapped_settings_and_edits_with_unchanged_size_and_mtime_are_detected(project):
    directory, config = project
    swapped = config | {"train": config["train"] | {"epochs": 0.01, "learning_rate": 1.0}}
    assert "probe copy: probe.learning_rate 0.01 → 1; probe.epochs 1.5 → 0.015" in run_snakemake(
        directory, swapped, "-n"
    )
    time.sleep(hashing._MIN_CACHEABLE_AGE_SECONDS)
    assert list_dry_run_jobs(directory, config) == set()  # This run caches the file hashes.
    for name, old, new, probes in (
        ("parity.jsonl", "odd", "ODD", {"probe-parity"}),
        ("model/tokenizer_config.json", "  ", " \t", PROBES),
    ):
        file, before = directory / name, (directory / name).stat()
        file.write_text(file.read_text().replace(old, new, 1))
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert file.stat().st_size == before.st_size
        output = run_snakemake(directory, config, "--dry-run")
        assert parse_job_names(output) & PROBES == probes
        assert f"{name} changed" in output.partition("  probe parity: ")[2].splitlines()[0]


def test_job_with_identically_rebuilt_inputs_keeps_its_result(project):
    directory, config = project
    before = get_weight_mtimes(directory)
    (directory / "parity.jsonl").write_bytes((directory / "parity.jsonl").read_bytes().replace(b"\n", b"\r\n"))
    output = run_snakemake(directory, config)
    assert "[probe-parity] kept the existing result, because its inputs and settings are unchanged" in output
    # Only `final` is rewritten, because its model card lists the hashes of the source files.
    assert {path.parent.name for path, mtime in get_weight_mtimes(directory).items() if before[path] != mtime} == {
        "final"
    }
    assert "Nothing to be done" in run_snakemake(directory, config)


def test_partial_run_leaves_downstream_jobs_stale(project):
    directory, config = project
    changed = config | {"fusion": {"omega": 2}}
    run_snakemake(directory, changed, "results/fused")
    assert "consolidate: results/fused changed" in run_snakemake(directory, changed, "--dry-run")
    output = run_snakemake(directory, config)
    assert "[consolidate] kept" in output


@pytest.mark.parametrize("force_options", [["--forcerun", "fuse"], ["--forcerun", "results/fused"], ["--forceall"]])
def test_a_forced_job_runs(project, force_options):
    directory, config = project
    before = (directory / "results/fused/model.safetensors").stat().st_ino
    assert "fuse: fuse is forced" in run_snakemake(directory, config, "results/fused", *force_options)
    assert (directory / "results/fused/model.safetensors").stat().st_ino != before


@pytest.mark.parametrize(
    ("path", "corruption", "job"),
    [
        ("final/model.safetensors", "truncate", "consolidate"),
        ("probes/copy/model.safetensors", "delete", "probe-copy"),
        ("fused/model.safetensors", "overwrite", "fuse"),
        ("cores/copy.parquet", "truncate", "cores-copy"),
        ("overlap.parquet", "delete", "overlap"),
    ],
)
def test_corrupt_result_is_reported_and_rebuilt(project, path, corruption, job):
    directory, config = project
    file = directory / "results" / path
    original_bytes = file.read_bytes()
    file.unlink()
    if corruption != "delete":
        file.write_bytes(original_bytes[:100] if corruption == "truncate" else original_bytes[:-8] + bytes(8))
    output = run_snakemake(directory, config)
    assert f"{job.replace('-', ' ')}: results/{path} is " in output
    assert file.read_bytes() == original_bytes
    assert "Nothing to be done" in run_snakemake(directory, config)


def test_editing_the_model_card_or_generation_config_reruns_nothing(project):
    directory, config = project
    (directory / "results/final/README.md").write_text("mine")
    write_jsonl(directory / "results/final/generation_config.json", [{"do_sample": True}])
    assert list_dry_run_jobs(directory, config) == set()


def test_a_file_is_hashed_again_only_once_its_metadata_has_changed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(hashing, "_MIN_CACHEABLE_AGE_SECONDS", -1)
    reads, compute_hash = [], hashing.compute_file_hash
    monkeypatch.setattr(hashing, "compute_file_hash", lambda path: reads.append(path) or compute_hash(path))
    file = write_task(Path("a.jsonl"), "copy")
    first = hashing.hash_file(file)
    assert (hashing.hash_file(file), len(reads)) == (first, 1)
    os.utime(file, (1, 1))
    assert (hashing.hash_file(file), len(reads)) == (first, 2)
