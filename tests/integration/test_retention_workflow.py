"""Retention, drift and the learning rate search, through the `snakemake` command."""

import numpy as np
import pytest

from cpift.config.retention import RETENTION_TASK
from running import (
    assert_core_kept,
    build_targets,
    filter_training_jobs,
    list_dry_run_jobs,
    load_weights,
    read_result_table,
    run_snakemake,
)
from tiny import make_project, write_jsonl, write_task

pytestmark = pytest.mark.workflow


def test_retention_lowers_drift_keeps_cores_and_ignores_task_changes(tmp_path):
    config = make_project(tmp_path, tasks=["copy"], baselines=["mixed", "mixed_replay"], retention={"examples": 32})
    config["baseline"] = {"replay_weight": 5}
    config["compare"] = [{"name": "same tokens", "model": config["model"]}]
    root = build_targets(config)
    drift = read_result_table(root, "drift").set_index("model")
    assert list(drift) == ["value", "ci_low", "ci_high", "n"]
    assert set(drift.index) == set(read_result_table(root, "scores")["model"])
    drift = drift["value"]
    assert max(drift["base"], drift["same tokens"]) < 1e-5
    assert max(drift["fused"], drift["final"]) < 0.5 * drift["backbone"]
    assert drift["mixed_replay"] < 0.5 * drift["mixed"]
    assert_core_kept(root, "copy", root / "probes/copy", root / "fused")
    weights = read_result_table(root, "fusion").groupby("task")[["weight", "transplanted"]].max()
    assert weights.loc[RETENTION_TASK].tolist() == [0.5, 0]
    page = (root / "report.html").read_text()
    assert "Mean test score against drift" in page
    assert "The sky looks blue because" in page
    assert f"{drift['final']:.3f}" in (root / "final/README.md").read_text()

    write_task(config["tasks"][0]["train"], "parity")
    assert {"backbone", "drift"} <= (jobs := list_dry_run_jobs(tmp_path, config))
    assert "sample_base" not in jobs


@pytest.mark.parametrize("has_answers", [True, False])
def test_retention_data_replaces_or_prompts_the_samples(tmp_path, has_answers):
    data = write_jsonl(tmp_path / "general.jsonl", ({"q": f"question {n}", "a": f"reply {n}"} for n in range(9)))
    retention = {"data": str(data), "prompt": "{q}"} | ({"completion": "{a}"} if has_answers else {})
    config = make_project(tmp_path, retention=retention)
    root = build_targets(config, "retention")
    texts = [read_result_table(root, f"retention/{split}")["text"] for split in ("train", "validation", "test")]
    assert list(map(len, texts)) == [6, 1, 2]
    assert sorted(text.partition("\n")[0] for split in texts for text in split) == [f"question {n}" for n in range(9)]
    assert (texts[0].str.contains("reply") == has_answers).all()
    if has_answers:
        write_jsonl(data, [{"q": "x", "a": "y"}])
        assert "retention.data has 1 usable row" in run_snakemake(tmp_path, config, "check", succeeds=False)


def test_each_independent_probe_searches_its_own_rate(tmp_path):
    config = make_project(tmp_path, backbone={"kind": "base"}, probe={"epochs": 1}, train={"batch_size": 4})
    write_task(config["tasks"][0]["train"], "copy", rows=400)
    root = build_targets(config, "probes/copy", "probes/parity")
    trials, steps = read_result_table(root, "learning_rates/copy"), read_result_table(root, "training/probe-copy")
    assert np.isfinite(trials["error"]).all()
    assert trials["error"].idxmin() == len(trials) - 1  # a randomly initialized model learns most at the highest rate
    assert steps["learning_rate"].max() == pytest.approx(trials["chosen_rate"][0])
    assert 0 < trials["tokens"].sum() <= 0.2 * steps["tokens"].sum()
    assert read_result_table(root, "learning_rates/parity")["error"].isna().all()

    write_task(config["tasks"][1]["train"], "shout")
    jobs = list_dry_run_jobs(tmp_path, config, root / "probes/copy", root / "probes/parity")
    assert filter_training_jobs(jobs) == {"probe-parity"}
    assert not any("copy" in job for job in jobs if "rate" in job)


def test_list_of_rates_is_a_sweep_that_baselines_share(tmp_path):
    train = {"learning_rate": [1e-5, 0.02, 1e30], "batch_size": 8}
    root = build_targets(make_project(tmp_path, train=train, baselines=["mixed"]), "backbone", "baselines/mixed")
    trials = read_result_table(root, "learning_rates/_mixture")
    assert trials["error"].rank().tolist() == [2, 1, 3]
    for job in ("backbone", "baseline-mixed"):
        assert read_result_table(root, f"training/{job}")["learning_rate"].max() == 0.02
    assert all(weight.isfinite().all() for weight in load_weights(root / "backbone").values())
