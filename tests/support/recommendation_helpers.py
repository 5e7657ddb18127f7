"""Builds synthetic RunResults for the report tests."""

from dataclasses import replace

import numpy as np
import pandas as pd

from cpift.config.metrics import ScoredTask
from cpift.report.results import RunResults
from cpift.training.consolidation_result import ConsolidationResult
from scored import build_score_tables, make_output_rows

PIPELINE_MODELS = ("base", "backbone", "probe", "fused", "final")


def make_run_results(directory, splits, tasks=("t",), leaked=0, **fields):
    """Build RunResults from `splits`, overriding the attributes in `fields`.

    `splits` maps (task, split) to a row count and, by model, the number of correct rows or a boolean mask of them.
    """
    outputs = {"base": [], "final": []}
    for (task, split), (rows, models) in splits.items():
        for model, correct in ({"base": 0} | models).items():
            is_correct = np.arange(rows) < correct if np.isscalar(correct) else correct
            outputs.setdefault(model, []).extend(
                make_output_rows(task, split, ["right" if flag else "<b>" for flag in is_correct])
            )
    scored_tasks = {task: ScoredTask("auto") for task in tasks}
    counts = dict.fromkeys(("rows", "kept", "unanswered", "too_long", "truncated", "leaked"), 0)
    summary = {"splits": {"train": counts, "validation": counts, "test": counts | {"leaked": leaked}}}
    deltas = {"layer": [0], "module": "q", "numel": 100, "l2": 1.0, "core_count": 1, "core_l2": 0.5}
    steps = pd.DataFrame({"stage": 1, "step": [1, 2], "loss": 1.0, "tokens": 600})
    tables = build_score_tables(directory, outputs, tasks=scored_tasks) | {
        "training/a": steps,
        "training/b": steps,
        "fusion": pd.DataFrame(),
    }
    results = RunResults(
        output_directory=directory,
        base_model="org/model",
        seeds=[7],
        backbone_kind="mixed",
        is_extension=False,
        tasks=scored_tasks,
        model_directories={model: model for model in outputs},
        baselines=[model for model in outputs if model not in PIPELINE_MODELS],
        joint_models=[],
        lineage=dict.fromkeys(outputs, ("training/a",)) | {"final": ["training/a", "training/b"]},
        tables=tables | {"overlap": pd.DataFrame({"jaccard": []}, dtype=float), "deltas/t": pd.DataFrame(deltas)},
        summaries=dict.fromkeys(
            tasks, summary | {"short_answers": True, "skipped_files": {}, "notes": [], "unused_columns": []}
        ),
        outcome=ConsolidationResult([list(tasks)], [], 0.5, 1.0),
        job_seconds={"probe-t": 3.0},
    )
    return replace(results, **fields)


def make_single_task_results(directory, validation, test, **fields):
    return make_run_results(directory, {("t", "validation"): validation, ("t", "test"): test}, **fields)
