"""Every probe takes at least MIN_PROBE_STEPS steps, so that its top-k |Δ| is meaningful."""

import numpy as np
import pytest

from cpift.config import parse_config
from cpift.config.training_job import TokenBudget
from cpift.data.dataset import TOKEN_SCHEMA
from cpift.steps import probe
from cpift.steps.probe import ProbeConfig
from cpift.training.baselines import _count_budget_tokens
from cpift.training.sampling import MIN_PROBE_STEPS
from cpift.utils.job_context import JobContext
from cpift.utils.parquet import read_rows, write_table
from running import load_weights
from tiny import make_random_examples


@pytest.mark.parametrize(
    ("row_count", "config_keys"),
    [
        (5, {}),
        (40, {}),
        (300, {}),
        (10, {"backbone": {"kind": "staged"}}),
        (40, {"backbone": {"kind": "base"}, "probe": {"epochs": 0.1, "batch_size": 64, "keep_best": False}}),
    ],
)
def test_probe_takes_min_steps_and_baseline_budget_counts_them(
    imported_model, tmp_path, monkeypatch, row_count, config_keys
):
    monkeypatch.setattr(JobContext, "install_stop_handlers", lambda _: None)
    monkeypatch.setattr("cpift.training.fine_tuning._build_monitoring_validation", lambda *_: None)
    rows = [{"input_ids": row.input_ids, "loss_mask": row.loss_mask} for row in make_random_examples([10] * row_count)]
    write_table(train := tmp_path / "train.parquet", rows, TOKEN_SCHEMA)
    config_keys = config_keys | {"consolidation": {"fraction": 0}, "fusion": {"omega": 1}, "precision": "fp32"}
    config = parse_config({"model": "m", "tasks": [{"name": "a", "train": "a.jsonl"}], **config_keys})
    job_config = ProbeConfig.from_config(config, "a")
    outputs = {name: tmp_path / name for name in ("model", "steps", "checks")}
    job_context = JobContext(tmp_path / "scratch", output_directory=tmp_path)
    probe.run(
        job_config, job_context, base=imported_model(), origin=imported_model(), train=train,
        balanced_among=[train] * len(job_config.balanced_among), **outputs,
    )  # fmt: skip
    steps, budget = read_rows(tmp_path / "steps"), TokenBudget.from_config(config)
    assert MIN_PROBE_STEPS <= len(steps) < 2 * MIN_PROBE_STEPS
    backbone_tokens = 10 * round(row_count * budget.backbone.epochs) if budget.backbone else 0
    assert sum(row["tokens"] for row in steps) == _count_budget_tokens(budget, {"a": train}, []) - backbone_tokens

    initial_weights = load_weights(imported_model())
    deltas = np.concatenate(
        [(w - initial_weights[name]).abs().flatten() for name, w in load_weights(tmp_path / "model").items()]
    )
    # After a single Adam step, nearly all elements would tie with the top 1%.
    assert np.mean(deltas > 0.99 * np.quantile(deltas, 0.99)) < 0.1
