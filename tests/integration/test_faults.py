"""Training jobs that are killed, run on several ranks, or lack the Hub or a working GPU."""

import random
import shutil
import signal
import subprocess
from pathlib import Path

import pandas as pd
import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM

from cpift.cache.job_spec import get_work_directory
from faults_helpers import kill_after_a_save
from running import (
    ENVIRONMENT,
    WARM_ENVIRONMENT,
    assert_core_kept,
    assert_same_weights,
    build_snakemake_command,
    build_targets,
    read_result_table,
    run_snakemake,
    wait_until,
)
from tiny import make_project, write_task

pytestmark = pytest.mark.workflow
CLUSTERS = {"threshold": 1, "order": ["copy"]}


def replace_output_name(config, name):
    return config | {"output": str(Path(config["output"]).with_name(name))}


@pytest.mark.parametrize(
    ("job", "model", "log", "kind"),
    [
        ("backbone", "backbone", "backbone", "mixed"),
        ("backbone", "backbone", "backbone", "staged"),
        ("probe-copy", "probes/copy", "probe-copy", "mixed"),
        ("probe-copy", "probes/copy", "probe-copy", "base"),
        ("consolidate", "final", "consolidation", "mixed"),
        ("baseline-mixed", "baselines/mixed", "baseline-mixed", "base"),
    ],
)
def test_a_killed_job_resumes_to_the_same_weights(tmp_path, job, model, log, kind):
    overrides = {"backbone": {"kind": kind}, "cluster": CLUSTERS, "baselines": ["mixed"], "fusion": {"omega": 1}}
    config = make_project(
        tmp_path, "gpt2", consolidation={"fraction": 1, "epochs": 2, "keep_stages": True}, **overrides
    )
    config["train"] |= {"batch_size": 2, "weight_decay": 0.1}
    config["probe"] = {"epochs": 3 if "probe" in job else 1}
    phase, step = log.partition("-")[0], random.Random(job + kind).randint(1, 15)
    kill_after_a_save(config | {phase: config.get(phase, {}) | {"save_every_steps": 3}}, job, model, step)
    output_directory = tmp_path / "results"
    assert not (output_directory / model).exists()
    shutil.copytree(output_directory, tmp_path / "uninterrupted", symlinks=True, ignore=shutil.ignore_patterns("work"))
    attempts = read_result_table(build_targets(config, model), f"training/{log}")["attempt"]
    assert (attempts == 1).sum() >= step
    assert attempts.iloc[-1] == 2
    assert not get_work_directory(output_directory, job).exists()
    uninterrupted = build_targets(replace_output_name(config, "uninterrupted"), model)
    assert set(read_result_table(uninterrupted, f"training/{log}")["attempt"]) == {1}
    assert_same_weights(output_directory / model, uninterrupted / model)


@pytest.mark.parametrize("change", ["data", "settings"])
def test_checkpoints_are_discarded_when_the_cache_key_changes(tmp_path, change):
    config = make_project(tmp_path, tasks=["copy"], backbone={"epochs": 10, "save_every_steps": 5})
    kill_after_a_save(config, "backbone", "backbone", 5)
    if change == "data":
        write_task(tmp_path / "copy.jsonl", "shout")
    config["backbone"] |= {"save_every_steps": 500} | ({"warmup": 0.5} if change == "settings" else {})
    assert set(read_result_table(build_targets(config, "backbone"), "training/backbone")["attempt"]) == {1}


def test_killing_snakemake_stops_its_jobs_and_the_next_run_resumes(tmp_path):
    config = make_project(tmp_path, tasks=["copy"], backbone={"epochs": 60})
    output_directory = build_targets(config, "data/copy/test.parquet")
    command = build_snakemake_command(tmp_path, config, output_directory / "backbone")
    with subprocess.Popen(command, env=ENVIRONMENT, stderr=subprocess.PIPE, text=True) as run:
        assert any("[backbone] step 1/" in line for line in run.stderr)
        jobs = psutil.Process(run.pid).children(recursive=True)
        run.send_signal(signal.SIGKILL)
    wait_until(lambda: not any(job.is_running() and job.status() != psutil.STATUS_ZOMBIE for job in jobs))
    assert not (output_directory / "backbone").exists()
    run_snakemake(tmp_path, config, "--unlock")
    assert set(read_result_table(build_targets(config, "backbone"), "training/backbone")["attempt"]) == {1, 2}
    assert_same_weights(
        output_directory / "backbone",
        build_targets(replace_output_name(config, "uninterrupted"), "backbone") / "backbone",
    )


def test_after_the_download_no_job_needs_the_hub_or_its_cache(tmp_path):
    config, cache = make_project(tmp_path, tasks=["copy"], model="some/model"), tmp_path / "hub/models--some--model"
    (cache / "snapshots").mkdir(parents=True)
    (tmp_path / "model").rename(cache / "snapshots" / ("a" * 40))
    (cache / "refs").mkdir()
    (cache / "refs/main").write_text("a" * 40)
    run_snakemake(
        tmp_path, config, tmp_path / "results/.cpift/base", env=ENVIRONMENT | {"HF_HUB_CACHE": str(cache.parent)}
    )
    shutil.rmtree(cache)
    assert "base_model: some/model" in (build_targets(config) / "final/README.md").read_text()


@pytest.mark.parametrize(("family", "killed"), [("llama", True), ("mixtral", False)])
def test_two_ranks_and_one_rank_train_the_same_weights(tmp_path, family, killed):
    """Covers uneven shards, and a last batch of one example that leaves one rank idle."""
    consolidation = {"fraction": 1, "keep_stages": True, "batch_size": 3, "weight_decay": 0.1, "save_every_steps": 4}
    config = make_project(tmp_path, family, cluster=CLUSTERS, fusion={"omega": 1}, consolidation=consolidation)
    if family == "mixtral":  # The router loss is computed per rank, so it depends on the world size.
        text = (tmp_path / "model/config.json").read_text()
        (tmp_path / "model/config.json").write_text(
            text.replace('"router_aux_loss_coef": 0.3', '"router_aux_loss_coef": 0.0')
        )
    output_directory, two_rank_config = (
        build_targets(config, "fused", "clusters.parquet"),
        config | {"resources": {"gpus": 2}},
    )
    shutil.copytree(output_directory, tmp_path / "one", symlinks=True)
    if killed:
        kill_after_a_save(two_rank_config, "consolidate", "final", 16)
    assert "2 ranks" in run_snakemake(tmp_path, two_rank_config, output_directory / "final")
    one_rank = build_targets(replace_output_name(config, "one"), "final")
    assert_same_weights(output_directory / "final", one_rank / "final", 5e-5)
    assert_core_kept(output_directory, "copy", output_directory / "stages/1", output_directory / "stages/2")
    for name, columns in (("training", ["loss", "grad_norm", "tokens"]), ("validation", ["loss", "kept"])):
        pd.testing.assert_frame_equal(
            *(pd.read_parquet(r / f"{name}/consolidation.parquet")[columns] for r in (output_directory, one_rank)),
            rtol=1e-4,
        )
    reloaded = AutoModelForCausalLM.from_pretrained(output_directory / "final")
    assert (reloaded.lm_head.weight is reloaded.get_input_embeddings().weight) == (family == "llama")


def test_two_concurrent_two_rank_jobs_train_in_bf16(tmp_path):
    config = make_project(tmp_path, precision="bf16")
    two_rank_config = config | {"resources": {"gpus": 2}}
    (tmp_path / "concurrent").mkdir()
    concurrent_command = build_snakemake_command(
        tmp_path / "concurrent", two_rank_config | {"output": "results"}, "results/backbone"
    )
    with subprocess.Popen(
        concurrent_command, env=ENVIRONMENT | WARM_ENVIRONMENT, stderr=subprocess.DEVNULL
    ) as concurrent_run:
        output = run_snakemake(tmp_path, two_rank_config, tmp_path / "results/backbone")
    assert concurrent_run.returncode == 0
    assert_same_weights(tmp_path / "results/backbone", tmp_path / "concurrent/results/backbone")
    assert "2 ranks" in output
    assert "padded" not in output
    output_directories = tmp_path / "results", build_targets(replace_output_name(config, "one"), "backbone")
    two_rank, one_rank = (
        read_result_table(output_directory, "training/backbone")["loss"].tolist()
        for output_directory in output_directories
    )
    assert two_rank == pytest.approx(one_rank, rel=0.01)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine whose GPU does not work")
def test_unusable_gpu_is_reported_before_training(tmp_path, two_visible_gpus):
    config = make_project(tmp_path, device="auto")
    output = run_snakemake(
        tmp_path, config, tmp_path / "results/backbone", succeeds=False, env=two_visible_gpus | WARM_ENVIRONMENT
    )
    assert "cannot use its allocated GPU" in output
    assert not (tmp_path / "results/logs/backbone.log").exists()
