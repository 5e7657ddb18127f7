"""Outputs of earlier releases can still be read, resumed and extended.

format-1.tar.xz holds a tiny project with a finished run of commit 85109b8, without its report page, and a checkpoint of
the same backbone after one step.
"""

import json
import tarfile
from pathlib import Path

import pytest

from cpift.config import parse_config
from cpift.steps import mixed_backbone
from cpift.steps.mixed_backbone import MixedBackboneConfig
from cpift.training.consolidation_result import ConsolidationResult
from cpift.utils.job_context import JobContext
from cpift.utils.parquet import open_table
from running import assert_core_kept, assert_same_weights, build_targets, get_mtimes, read_result_table, run_snakemake
from tiny import write_task

pytestmark = pytest.mark.workflow


@pytest.fixture
def stored_run(tmp_path):
    with tarfile.open(Path(__file__).with_name("format-1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="tar")
    return json.loads((tmp_path / "config.json").read_text()), tmp_path / "results"


def test_stored_tables_and_consolidation_result_are_readable(stored_run):
    _, output_directory = stored_run
    assert sum(open_table(path).read().num_rows > 0 for path in output_directory.rglob("*.parquet")) > 25
    assert sorted(sum(ConsolidationResult.load(output_directory / "final").stages, [])) == ["copy", "parity"]  # noqa: RUF017


def test_stored_checkpoint_resumes_to_the_stored_weights(stored_run, tmp_path, monkeypatch):
    config, output_directory = stored_run
    config["backbone"] = {"epochs": 1.7, "loss_over": "examples"} | config.get("backbone", {})  # the earlier defaults
    monkeypatch.setattr(JobContext, "install_stop_handlers", lambda _: None)  # Keep pytest's signal handlers.
    mixed_backbone.run(
        MixedBackboneConfig.from_config(parse_config(config)),
        JobContext(tmp_path / "interrupted", output_directory=output_directory),
        base=output_directory / ".cpift/base",
        train=[output_directory / f"data/{task}/train.parquet" for task in ("copy", "parity")],
        **{name: tmp_path / f"resumed-{name}.parquet" for name in ("model", "steps", "checks")},
    )
    assert read_result_table(tmp_path, "resumed-steps")["attempt"].tolist()[:2] == [1, 2]
    assert_same_weights(tmp_path / "resumed-model.parquet", output_directory / "backbone", 1e-3)


def test_stored_run_can_be_extended(stored_run, tmp_path):
    config, output_directory = stored_run
    mtimes_before, task = (
        get_mtimes(output_directory),
        {"name": "shout", "train": str(write_task(tmp_path / "shout.jsonl", "shout"))},
    )
    extended_directory = build_targets(
        config | {"extends": "results", "output": str(tmp_path / "more"), "tasks": [task]}
    )
    assert get_mtimes(output_directory) == mtimes_before
    assert set(read_result_table(extended_directory, "scores")["task"]) == {"copy", "parity", "shout"}
    assert_same_weights(extended_directory / "backbone", output_directory / "final")
    assert_core_kept(output_directory, "copy", output_directory / "final", extended_directory / "fused")


def test_rerun_prints_reasons_before_training_and_keeps_user_files(stored_run, tmp_path):
    config, output_directory = stored_run
    (output_directory / "final/notes.txt").write_text("mine")
    mtimes_before = get_mtimes(output_directory)
    for arguments in (["--dry-run"], []):
        assert get_mtimes(output_directory) == mtimes_before
        output_before_first_job = run_snakemake(tmp_path, config, *arguments).partition(
            "[import_model]" if arguments else "rule import_model"
        )[0]
        assert "Will train: backbone, probe copy, probe parity, consolidate." in output_before_first_job
        assert "  backbone: an earlier cpift release wrote the results" in output_before_first_job
    assert (output_directory / "final/notes.txt").read_text() == "mine"
    assert not list(output_directory.rglob("*.edited-*.json"))
    assert "Nothing to be done" in run_snakemake(tmp_path, config)
