"""Benchmarks through lm-evaluation-harness: values, intervals, validation and cache keys."""

import sys
from math import exp
from types import SimpleNamespace

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from lm_eval import evaluator
from lm_eval.tasks import TaskManager
from scipy import stats

from benchmark_tasks import write_benchmark_task, write_definition
from cpift.config import parse_config
from cpift.config.benchmark_job import list_benchmarked_models
from cpift.config.benchmarks import Benchmarks
from cpift.errors import UserError
from cpift.evaluation.benchmarks import harness
from cpift.evaluation.benchmarks.model_options import build_model_args
from cpift.evaluation.benchmarks.results import _find_mean_terms
from cpift.evaluation.benchmarks.table import MODEL_RESULT_SCHEMA, build_benchmark_rows
from cpift.models.runtime import Runtime
from cpift.steps import download_benchmarks
from cpift.steps.download_benchmarks import DownloadBenchmarksConfig
from cpift.utils.job_context import JobContext
from tiny import make_model

CPU_ARGS = {"device": "cpu", "batch_size": 1}


@pytest.fixture(autouse=True)
def _isolate_harness(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(evaluator, "add_env_info", lambda _: None)  # It runs `pip list`.
    yield
    datasets.enable_caching()


def build_config(**keys):
    return parse_config({"model": "m", "tasks": [{"name": "a", "train": "a.jsonl"}], **keys})


def build_model_row(task, scores, **columns):
    row = dict.fromkeys(MODEL_RESULT_SCHEMA.names) | {"task": task, "metric": "acc", "filter": "none"}
    row |= {"value": np.mean(scores), "n": len(scores), "score_sums": list(scores), "weights": [1.0] * len(scores)}
    return row | columns


def test_values_equal_the_harness_and_need_only_the_snapshot(tmp_path):
    write_benchmark_task(tmp_path, "small", 6)
    write_benchmark_task(tmp_path, "large", 14, metric_list=[{"metric": "acc"}, {"metric": "f1"}])
    answer_options = {"doc_to_choice": None, "doc_to_target": "{{choices[gold]}}"}
    write_benchmark_task(
        tmp_path, "cloze", output_type="loglikelihood", metric_list=[{"metric": "perplexity"}], **answer_options
    )
    write_benchmark_task(
        tmp_path,
        "generated",
        output_type="generate_until",
        generation_kwargs={"max_gen_toks": 2},
        metric_list=[{"metric": "exact_match"}],
        filter_list=[{"name": "first", "filter": [{"function": "take_first"}]}],
        **answer_options,
    )
    aggregation = {"metric": "acc", "weight_by_size": True}
    group = {"group": "suite", "task": ["small", "large"], "aggregate_metric_list": [aggregation]}
    include_path, names = write_definition(tmp_path, "suite", group), ["cloze", "generated", "suite"]
    benchmarks = Benchmarks(tasks=names, include_path=str(include_path), limit=10, num_fewshot=1)
    models = {name: make_model(tmp_path / name, seed=seed) for seed, name in enumerate(["base", "final"])}
    expected = evaluator.simple_evaluate(
        model="hf",
        model_args={"pretrained": str(models["final"])},
        tasks=names,
        task_manager=TaskManager(include_path=include_path, include_defaults=False),
        limit=10,
        num_fewshot=1,
        bootstrap_iters=0,
        **CPU_ARGS,
    )["results"]

    assert harness.download_tasks(benchmarks, tmp_path / "snapshot") > 0
    for data_file in tmp_path.glob("*.jsonl"):
        data_file.unlink()
    snapshot_files = set((tmp_path / "snapshot").rglob("*"))
    rows = {name: harness.evaluate_model(models[name], CPU_ARGS, benchmarks, tmp_path / "snapshot") for name in models}
    assert set((tmp_path / "snapshot").rglob("*")) == snapshot_files

    empty_row = dict.fromkeys(MODEL_RESULT_SCHEMA.names)
    table = pd.DataFrame(build_benchmark_rows({name: [empty_row | row for row in rows[name]] for name in rows}))
    base, final = (table[table["model"] == name].set_index(["task", "metric", "filter"]) for name in models)
    assert final["value"].to_dict() == {
        (task, *key.split(",")): value
        for task, values in expected.items()
        for key, value in values.items()
        if "," in key and "_stderr" not in key
    }
    assert final["n"].groupby("task").first().to_dict() == dict.fromkeys(expected, 10) | {"small": 6, "suite": 16}
    assert final["group"].dropna().groupby("task").first().to_dict() == {"small": "suite", "large": "suite"}
    assert final["difference"].equals(final["value"] - base["value"])
    assert base["difference"].isna().all()
    assert final.eval("ci_low <= value <= ci_high and difference_ci_low <= difference <= difference_ci_high").all()
    # Pairing removes the variation between documents, so identical results differ by exactly 0.
    same_rows = build_benchmark_rows(dict.fromkeys(models, [empty_row | row for row in rows["final"]]))  # noqa: RUF024
    perplexity = next(row for row in same_rows if row["model"] == "final" and row["metric"] == "perplexity")
    assert perplexity["difference_ci_low"] == perplexity["difference_ci_high"] == 0
    assert perplexity["ci_low"] < perplexity["value"] < perplexity["ci_high"]


def test_accuracy_has_the_exact_interval_and_a_paired_difference():
    base_scores, final_scores = [1.0] * 100 + [0.0] * 100, [1.0] * 110 + [0.0] * 90
    base, final = build_benchmark_rows(
        {"base": [build_model_row("t", base_scores)], "final": [build_model_row("t", final_scores)]}
    )
    assert (final["ci_low"], final["ci_high"]) == pytest.approx(stats.binomtest(110, 200).proportion_ci(), abs=0.006)
    assert final["ci_low"] < base["value"]
    assert 0 < final["difference_ci_low"] < final["difference"] < final["difference_ci_high"] < 0.1


@pytest.mark.parametrize(("weights", "expected"), [([400, 100], 0.8), ([1, 1], 0.5)])
def test_group_interval_uses_the_member_weights(weights, expected):
    group_row = build_model_row("group", [expected], members=["a", "b"], member_weights=weights, score_sums=None)
    rows = [build_model_row("a", [1.0] * 400), build_model_row("b", [0.0] * 100), group_row]
    group = build_benchmark_rows({"base": rows})[-1]
    assert (group["ci_low"], group["ci_high"]) == pytest.approx((expected, expected), abs=0.025)


def test_only_means_are_split_into_document_scores():
    sums, weights = _find_mean_terms([[True, False, True], [False]], 0.5)
    assert (sums.tolist(), weights.tolist()) == ([2, 0], [3, 1])
    assert _find_mean_terms([-1.0, -3.0], exp(2)) is None
    assert _find_mean_terms([(1, 1), (1, 1)], 1.0) is None
    (row,) = build_benchmark_rows({"base": [build_model_row("t", [0.5], score_sums=None)]})
    assert row["ci_low"] is row["ci_high"] is None


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        (
            ["quizz"],
            {},
            "'quizz' is neither in lm-evaluation-harness nor in `include_path`. The nearest name is 'quiz'",
        ),
        (["quiz"], {"doc_to_text": "{{missing}}"}, "'quiz' does not load: UndefinedError: 'missing' is undefined"),
        (["quiz"], {"unsafe_code": True}, "Set `benchmarks.confirm_run_unsafe_code: true`"),
        (["quiz", "quizzes"], {"tag": "quizzes"}, "'quiz' and 'quizzes' both contain 'quiz'"),
    ],
)
def test_invalid_benchmark_is_rejected_before_any_model_runs(tmp_path, monkeypatch, names, options, message):
    monkeypatch.setattr(harness, "_is_fully_defined", lambda *_: True)  # Skip the slow index of built-in tasks.
    include_path = write_benchmark_task(tmp_path, "quiz", **options)
    with pytest.raises(UserError, match=message):
        harness.download_tasks(Benchmarks(tasks=names, include_path=str(include_path)), tmp_path / "snapshot")


def test_builtin_tasks_are_needed_unless_every_member_is_local(tmp_path):
    write_benchmark_task(tmp_path, "quiz")
    write_definition(tmp_path, "local", {"group": "local", "task": ["quiz"]})
    include_path = write_definition(tmp_path, "mixed", {"group": "mixed", "task": ["local", "arc_easy"]})
    manager = TaskManager(include_path=include_path, include_defaults=False)
    names = "quiz", "local", "mixed", "arc_easy"
    assert [harness._is_fully_defined(name, manager) for name in names] == [True, True, False, False]


def test_missing_harness_error_says_how_to_install_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    job_config = DownloadBenchmarksConfig.from_section(build_config(benchmarks="arc_easy"))
    with pytest.raises(UserError, match="Run `pip install lm-eval`"):
        download_benchmarks.run(job_config, JobContext(tmp_path), data=tmp_path / "data")


def test_task_files_include_data_and_templates_outside_include_path(tmp_path):
    include_path = write_benchmark_task(tmp_path, "quiz", include="../template")
    (tmp_path / "template").write_text("include: tasks/quiz.yaml\nprocess_docs: !function utils.process\n")
    (include_path / "__pycache__").mkdir()
    (include_path / "__pycache__/utils.pyc").touch()
    benchmarks = Benchmarks(tasks="quiz", include_path=str(include_path))
    assert {file.name for file in benchmarks.find_task_files()} == {"quiz.yaml", "template", "quiz-data.jsonl"}
    (include_path / "quiz.yaml").write_text("task: [")
    with pytest.raises(UserError, match=r"quiz\.yaml is not valid YAML"):
        benchmarks.find_task_files()


def test_only_base_final_and_trained_baselines_are_benchmarked():
    config = build_config(baselines=["ties", "mixed"], benchmarks=["b", "a", "b"])
    assert (list_benchmarked_models(config), config.benchmarks.tasks) == (["base", "final", "mixed"], ["a", "b"])


def test_gpu_batches_shrink_and_layers_are_offloaded_when_memory_is_short(imported_model):
    def build_gpu_args(usable_bytes, oom_count=0):
        runtime = Runtime(
            SimpleNamespace(type="cuda"), torch.bfloat16, usable_gpu_bytes=usable_bytes, oom_count=oom_count
        )
        return build_model_args(imported_model(), runtime, "auto")

    assert [build_gpu_args(1 << 36, oom_count)["batch_size"] for oom_count in range(4)] == [32, 8, 2, 1]
    assert "parallelize" not in build_gpu_args(1 << 36)
    assert build_gpu_args(1)["max_memory_per_gpu"] < (imported_model() / "model.safetensors").stat().st_size
