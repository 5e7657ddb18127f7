"""Independent probes retrain only for the task that changed, and existing checkpoints merge without data."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from running import (
    assert_same_weights,
    build_targets,
    filter_training_jobs,
    get_mtimes,
    list_dry_run_jobs,
    load_weights,
    read_result_table,
    run_snakemake,
)
from tiny import make_model, make_project, write_jsonl, write_task

pytestmark = pytest.mark.workflow
INDEPENDENT_PROBES = {"backbone": {"kind": "base"}}


def test_task_change_retrains_only_its_probe_and_matches_fresh_run(tmp_path):
    config = make_project(tmp_path, tasks=("copy", "parity", "shout"), **INDEPENDENT_PROBES)
    root, (copy, parity, shout) = tmp_path / "results", config["tasks"]
    build_targets(config | {"tasks": [copy, parity]}, "final")
    probe_mtimes = get_mtimes(root / "probes/parity")
    assert filter_training_jobs(list_dry_run_jobs(tmp_path, config, root / "final")) == {"probe-shout", "consolidate"}
    build_targets(config, "final")
    write_task(shout["train"], "parity", rows=70)  # `shout` now trains on the validation rows of `parity`.
    config["tasks"] = [parity, shout]
    assert filter_training_jobs(list_dry_run_jobs(tmp_path, config, root / "final")) == {"probe-shout", "consolidate"}
    build_targets(config, "final")
    assert get_mtimes(root / "probes/parity") == probe_mtimes
    assert_same_weights(root / "final", build_targets(config | {"output": str(tmp_path / "fresh")}, "final") / "final")


def test_a_probe_does_not_repeat_long_answers(tmp_path):
    config = make_project(tmp_path, tasks=["copy"], **INDEPENDENT_PROBES)
    write_jsonl(tmp_path / "copy.jsonl", [{"prompt": str(n), "completion": f"long {n} " * 8} for n in range(30)])
    root = build_targets(config, "probes/copy")
    tokens = read_result_table(root, "data/copy/train")["input_ids"].map(len)
    assert read_result_table(root, "training/probe-copy")["tokens"].sum() == pytest.approx(1.5 * tokens.sum(), rel=0.05)


def test_probe_uses_default_budget_unless_configured(tmp_path):
    config = make_project(tmp_path, tasks=("copy", "parity"), **INDEPENDENT_PROBES)
    write_task(tmp_path / "parity.jsonl", "parity", rows=240)
    config["tasks"][1]["probe"] = {"epochs": 1, "batch_size": 7, "skip_learnt": False, "keep_best": False}
    root = build_targets(config, "probes/copy", "probes/parity")
    tokens = {task: read_result_table(root, f"data/{task}/train")["input_ids"].map(len) for task in ("copy", "parity")}
    default_log, configured_log = (
        read_result_table(root, "training/probe-copy"),
        read_result_table(root, "training/probe-parity"),
    )
    assert default_log["tokens"].sum() == pytest.approx(6 * tokens["copy"].sum(), abs=25)
    assert default_log["tokens"].max() <= 4 * tokens["copy"].max()
    assert (configured_log["tokens"].sum(), len(configured_log)) == (
        tokens["parity"].sum(),
        -(-len(tokens["parity"]) // 7),
    )
    assert (
        len(read_result_table(root, "validation/probe-copy")),
        len(read_result_table(root, "validation/probe-parity")),
    ) == (4, 2)


@pytest.mark.parametrize("family", ["gpt_neox", "gpt2", "mixtral"])
def test_calibrated_fusion_keeps_cores_beats_slerp_and_reports_distances(tmp_path, family):
    config = make_project(tmp_path, family, **INDEPENDENT_PROBES)
    root = build_targets(config)
    assert (
        read_result_table(root, "fusion")
        .dropna(subset="layer")
        .groupby(["task", "layer"])["distance"]
        .max()
        .between(0, 1)
        .all()
    )
    assert "How far the fused model is from each probe" in (root / "report.html").read_text()
    probe, fused = load_weights(root / "probes/copy"), load_weights(root / "fused")
    cores = read_result_table(root, "cores/copy").merge(
        read_result_table(root, "cores/parity"), "left", ["tensor", "index"]
    )
    exclusive_core = cores[cores["delta_y"].isna()]
    assert len(exclusive_core)
    assert all(
        probe[name].flatten()[i] == fused[name].flatten()[i] for name, i in exclusive_core[["tensor", "index"]].values
    )

    def read_fused_loss():
        return read_result_table(root, "scores").query("model == 'fused' and metric == 'loss'")["value"].mean()

    calibrated_loss = read_fused_loss()
    build_targets(config | {"fusion": {"method": "slerp"}}, "scores.parquet")
    assert calibrated_loss < read_fused_loss()


def save_perturbed_checkpoint(directory, seed, dtype):
    model, generator = AutoModelForCausalLM.from_pretrained(directory / "model"), torch.Generator().manual_seed(seed)
    for parameter in model.to(dtype).parameters():
        parameter.data += 0.02 * torch.randn(parameter.shape, generator=generator)
    model.save_pretrained(directory / f"tuned{seed}")
    return str(directory / f"tuned{seed}")


def test_checkpoints_merge_without_data_into_base_model_dtype(tmp_path):
    config = make_project(tmp_path, baselines=["ties", "dare", "task_arithmetic"], baseline={"scale": 0.4})
    base = load_weights(make_model(tmp_path / "model", dtype=torch.bfloat16))
    config["tasks"] = [
        {"name": f"t{n}", "checkpoint": save_perturbed_checkpoint(tmp_path, n, torch.float32)} for n in (1, 2)
    ]
    models = ["fused", *(f"baselines/{name}" for name in config["baselines"])]
    root = build_targets(config, *models)
    assert {tensor.dtype for model in models for tensor in load_weights(root / model).values()} == {torch.bfloat16}
    assert "distance" in read_result_table(root, "fusion")
    first, second = (load_weights(task["checkpoint"]) for task in config["tasks"])
    for name, merged in load_weights(root / "baselines/task_arithmetic").items():
        torch.testing.assert_close(merged, (0.2 * base[name].float() + 0.4 * (first[name] + second[name])).bfloat16())
    output = run_snakemake(tmp_path, config | {"fusion": {"method": "calibrated"}}, "--dry-run", succeeds=False)
    assert "calibrated needs `train` on every task" in output


@pytest.mark.parametrize("fusion", [{}, {"omega": 1}], ids=["calibrated", "slerp"])
def test_fused_model_keeps_full_precision_for_consolidation(tmp_path, fusion):
    config = make_project(tmp_path, fusion=fusion, consolidation={"keep_best": False}, cluster={"order": ["copy"]})
    make_model(tmp_path / "model", dtype=torch.bfloat16)
    for seed, task in enumerate(config["tasks"], 1):
        task["checkpoint"] = save_perturbed_checkpoint(tmp_path, seed, torch.bfloat16)
    root = build_targets(config, "final")
    assert any((tensor != tensor.bfloat16().float()).any() for tensor in load_weights(root / "fused").values())
    assert {tensor.dtype for tensor in load_weights(root / "final").values()} == {torch.bfloat16}
