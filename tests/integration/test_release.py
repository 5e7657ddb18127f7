"""What a finished run offers for a release: benchmarks, model cards and tables that can be queried together."""

import re

import pytest
from huggingface_hub import ModelCard

from benchmark_tasks import write_benchmark_task
from running import (
    ENVIRONMENT,
    REPOSITORY,
    WARM_ENVIRONMENT,
    filter_training_jobs,
    list_dry_run_jobs,
    read_result_table,
    run_snakemake,
)
from tiny import make_project

pytestmark = [pytest.mark.workflow, pytest.mark.xdist_group("release")]


def run_with_empty_dataset_cache(directory, config, *arguments, **options):
    environment = ENVIRONMENT | WARM_ENVIRONMENT | {"HF_DATASETS_CACHE": str(directory / "dataset-cache")}
    return run_snakemake(directory, config, *arguments, env=environment, **options)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    directory = tmp_path_factory.mktemp("release")
    benchmarks = {"tasks": ["quiz"], "include_path": str(write_benchmark_task(directory, "quiz")), "limit": 11}
    config = make_project(directory, benchmarks=benchmarks, core={"percent": 10})
    for task in config["tasks"]:
        task["holdout"] = 0.3
    run_with_empty_dataset_cache(directory, config)
    return directory, config


def test_benchmarks_and_scores_reach_the_report_and_the_card(project):
    output_directory = project[0] / "results"
    benchmarks = read_result_table(output_directory, "benchmarks").set_index("model")
    assert benchmarks["n"].to_dict() == {"base": 11, "final": 11}
    final = benchmarks.loc["final"]
    difference = f"{100 * final.difference_ci_low:+.1f} to {100 * final.difference_ci_high:+.1f}"
    card = ModelCard.load(output_directory / "final/README.md")
    assert difference in card.text
    assert difference in (output_directory / "report.html").read_text()
    scores = read_result_table(output_directory, "scores").query("model == 'final' and split == 'test'")
    expected = {(row.task, row.metric): row.value for row in scores.itertuples() if row.metric == "exact_match"}
    actual = {(result.dataset_name, result.metric_type): result.metric_value for result in card.data.eval_results}
    assert actual == expected | {("quiz", "acc"): final.value}
    assert len(actual) == 3
    steps = read_result_table(output_directory, "training/backbone")
    assert f"| backbone | {len(steps)} | {steps['tokens'].sum():,} | 0.01 | 8 |" in card.text
    assert "| copy | copy.jsonl |" in card.text
    assert str(project[0]) not in str(card)


def test_only_a_changed_model_or_benchmark_is_run_again(project):
    directory, config = project
    assert list_dry_run_jobs(directory, config) == set()
    jobs = list_dry_run_jobs(directory, config | {"consolidation": {"fraction": 0.5}, "baselines": ["mixed", "ties"]})
    assert {job for job in jobs if "benchmark" in job} == {"benchmark-final", "benchmark-mixed", "score_benchmarks"}
    jobs = list_dry_run_jobs(directory, config | {"benchmarks": config["benchmarks"] | {"limit": 5}})
    assert {"benchmark-base", "benchmark-final"} < jobs
    assert not filter_training_jobs(jobs)


def test_benchmarks_are_validated_before_training(project):
    directory, config = project
    output = run_snakemake(directory, config | {"output": str(directory / "unused")}, "check", "all", "--dry-run")
    assert set(re.findall(r"rule (check|gate):\n +input: .*benchmark-data", output)) == {"check", "gate"}


def test_documented_queries_run(project, monkeypatch):
    monkeypatch.chdir(project[0])
    blocks, answers = re.findall(r"```python\n(.*?)```", (REPOSITORY / "docs/queries.md").read_text(), re.DOTALL), {}
    assert len(blocks) == 5
    for block in blocks:
        exec(block, answers)
    output_directory = project[0] / "results"
    assert sorted(answers["gains"]["task"]) == answers["lengths"]["task"].tolist() == ["copy", "parity"]
    assert answers["costs"]["tokens"].to_dict() == {
        job: read_result_table(output_directory, f"training/{job}")["tokens"].sum()
        for job in ("backbone", "probe-copy", "probe-parity", "consolidation")
    }
    cores = (read_result_table(output_directory, f"cores/{task}") for task in ("copy", "parity"))
    assert answers["shared"]["elements"].sum() == len(next(cores).merge(next(cores), on=["tensor", "index"])) > 0
    scores = read_result_table(output_directory, "predictions").pivot(
        index=["task", "split", "example", "turn"], columns="model", values="score"
    )
    assert len(answers["regressions"]) == (scores["final"] < scores["base"]).sum()
