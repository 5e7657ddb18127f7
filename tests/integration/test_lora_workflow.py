"""The full workflow with LoRA."""

import shutil

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from cpift.utils.files import read_json
from gpu_workflow_helpers import STAGES
from lora_tokens_helpers import make_untrained_model
from running import (
    assert_core_kept,
    assert_same_weights,
    build_targets,
    filter_training_jobs,
    list_dry_run_jobs,
    read_result_table,
    run_snakemake,
)
from tiny import make_project, write_task

pytestmark = [pytest.mark.workflow, pytest.mark.filterwarnings("ignore::UserWarning:peft")]


def test_lora_run_saves_adapters_freezes_cores_and_can_be_extended(tmp_path):
    config = make_project(tmp_path, lora={"rank": 4}, export={"rank": 16}, baselines=["mixed", "ties"], **STAGES)
    make_untrained_model(tmp_path / "model", stop_id=1)
    output_directory = build_targets(config)
    for adapter in ("probes/copy", "adapter"):
        assert read_json(output_directory / adapter / "adapter_config.json")["trainable_token_indices"] == {
            "model.embed_tokens": [1]
        }
    assert not list(output_directory.glob("probes/*/model*"))
    assert_core_kept(output_directory, "copy", output_directory / "stages/1", output_directory / "stages/2")
    losses = (
        read_result_table(output_directory, "scores")
        .query("metric == 'loss' and split == 'test'")
        .groupby("model")["value"]
        .mean()
    )
    assert losses["adapter"] == pytest.approx(losses["final"], rel=1e-3)
    assert max(losses[["probe", "final", "mixed"]]) < losses["base"] - 0.2
    assert "The adapter, against the final model" in (output_directory / "summary.txt").read_text()
    peft_model = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(tmp_path / "model"), output_directory / "adapter"
    )
    ids = torch.arange(5, 17)[None]
    torch.testing.assert_close(
        peft_model(ids).logits,
        AutoModelForCausalLM.from_pretrained(output_directory / "final")(ids).logits,
        rtol=0,
        atol=1e-3,
    )
    assert not filter_training_jobs(list_dry_run_jobs(tmp_path, config | {"export": {"rank": 2}}))

    new_task = {"name": "shout", "train": str(write_task(tmp_path / "shout.jsonl", "shout"))}
    extended_directory = build_targets(
        {"extends": str(output_directory), "output": str(tmp_path / "more"), "tasks": [new_task], "lora": True}, "final"
    )
    assert_core_kept(output_directory, "copy", output_directory / "final", extended_directory / "probes/shout")


def test_lora_on_two_ranks_matches_one_rank(tmp_path):
    config = make_project(
        tmp_path, lora=True, backbone={"kind": "staged"}, fusion={"omega": 1}, cluster=STAGES["cluster"]
    )
    output_directory = build_targets(config, "clusters.parquet")
    shutil.copytree(output_directory, tmp_path / "two", symlinks=True)
    two_rank_config = config | {"output": str(tmp_path / "two"), "resources": {"gpus": 2}}
    assert "2 ranks" in run_snakemake(tmp_path, two_rank_config, tmp_path / "two/fused")
    assert_same_weights(tmp_path / "two/fused", build_targets(config, "fused") / "fused", 2e-4)


def test_unknown_lora_module_is_rejected_before_training(tmp_path):
    output = run_snakemake(tmp_path, make_project(tmp_path, lora={"modules": ["q_proj", "qkv"]}), succeeds=False)
    assert "the layers have no 'qkv'. Use all-linear, or some of down_proj" in output
    assert not (tmp_path / "results/logs/backbone.log").exists()
