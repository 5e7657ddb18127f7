"""Every rule that takes a GPU, through Snakemake, on the simulated one."""

from pathlib import Path

import pandas as pd
import pytest

from gpu_workflow_helpers import STAGES
from running import (
    WARM_ENVIRONMENT,
    assert_core_kept,
    assert_same_weights,
    build_targets,
    read_result_table,
    run_snakemake,
)
from tiny import make_project

pytestmark = pytest.mark.workflow


@pytest.fixture
def on_gpu(tmp_path, two_visible_gpus):
    def run(config, *arguments, out_of_memory_in="::0", **options):
        environment = two_visible_gpus | WARM_ENVIRONMENT | {"SIMULATED_GPU": "1", "OUT_OF_MEMORY_IN": out_of_memory_in}
        config = config | {"device": "auto", "output": str(tmp_path / "gpu")}
        return run_snakemake(tmp_path, config, *arguments, env=environment, **options)

    return run


def assert_same_run(gpu, cpu):
    for path in cpu.glob("training/*.parquet"):
        losses = (pd.read_parquet(root / "training" / path.name)["loss"] for root in (gpu, cpu))
        pd.testing.assert_series_equal(*losses, rtol=2e-3)
    assert_same_weights(gpu / "final", cpu / "final", 5e-3)
    assert_core_kept(gpu, "copy", gpu / "stages/1", gpu / "stages/2")


def test_gpu_run_matches_cpu_after_an_oom_retry(tmp_path, on_gpu):
    config = make_project(tmp_path, baselines=["mixed"], cpu_kernels=False, **STAGES)
    output = on_gpu(config, out_of_memory_in="backbone:0:5")
    gpu, cpu = tmp_path / "gpu", build_targets(config)
    assert "CUDA out of memory; retry 1 of" in output
    assert "on sim" in output
    assert read_result_table(gpu, "training/backbone")["attempt"].tolist()[3:5] == [1, 2]  # no step was lost
    assert_same_run(gpu, cpu)
    assert (
        read_result_table(gpu, "predictions")["prediction"].tolist()
        == read_result_table(cpu, "predictions")["prediction"].tolist()
    )


def test_retention_runs_on_the_gpu_with_a_sharded_backbone(tmp_path, on_gpu):
    config = make_project(tmp_path, tasks=["copy"], retention={"examples": 16}, cpu_kernels=False)
    assert "2 ranks on sim" in on_gpu(config, tmp_path / "gpu/drift.parquet", "--set-resources", "backbone:gpu=2")
    drift = read_result_table(tmp_path / "gpu", "drift").set_index("model")["value"]
    assert drift["base"] < 1e-5 < drift["fused"] < drift["backbone"]


def test_two_ranks_match_cpu_after_an_oom_retry(tmp_path, on_gpu):
    settings = {"backbone": {"kind": "staged"}, "fusion": {"method": "slerp"}, "cpu_kernels": False}
    config = make_project(tmp_path, **STAGES, **settings)
    output = on_gpu(
        config, tmp_path / "gpu/final", "--set-resources", "consolidate:gpu=2", out_of_memory_in="consolidate:1:6"
    )
    assert output.count("2 ranks on sim") == 2
    assert read_result_table(tmp_path / "gpu", "training/consolidation")["attempt"].tolist()[3:5] == [1, 2]
    assert_same_run(tmp_path / "gpu", build_targets(config, "final"))


def test_more_gpus_are_requested_only_after_all_oom_retries_fail(tmp_path, on_gpu):
    config, target = make_project(tmp_path, tasks=["copy"]), tmp_path / "gpu/backbone"
    output = on_gpu(config, target, out_of_memory_in="backbone:0:always", succeeds=False)
    assert (output.count("CUDA out of memory; retry"), "Raise `resources.gpus`" in output) == (3, True)
    assert "gpu=2" in on_gpu(config, target, "--dry-run")
    assert not Path(target).exists()
