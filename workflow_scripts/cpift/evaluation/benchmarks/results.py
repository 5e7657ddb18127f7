"""Converts the harness's results for one model to rows, with the per-document data that intervals need."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from math import isclose
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from lm_eval.api import metrics
from lm_eval.api.group import Group
from lm_eval.api.task import Task

from cpift.utils.parquet import Row
from cpift.utils.seeding import derive_seed

_REPLICATE_COUNT, _SLOW_REPLICATE_COUNT = 1000, 200
_SLOW_AGGREGATIONS = "bleu", "chrf", "chrfpp", "ter"  # these tokenize the whole corpus on each call
_FILE_FORMATS = "json", "csv", "parquet", "arrow", "text"  # values of `dataset_path` that name no dataset

Aggregation = Callable[[Sequence[Any]], float]


def convert_results(
    results: Mapping[str, Any], tasks: Mapping[str, Task], groups: Mapping[str, Group]
) -> Iterator[Row]:
    """Yield a row of MODEL_RESULT_SCHEMA for each numeric value of each group and task in `results`."""
    # Smaller groups come later, so that each member gets its innermost group.
    scored_groups = sorted((g for g in groups.values() if g.has_aggregation), key=lambda g: -len(g.get_all_tasks()))
    parents = {
        member: group.name
        for group in scored_groups
        for member in (*(task.task_name for task in group.get_all_tasks()), *(g.name for g in group.get_all_groups()))
    }
    for name in sorted([*groups, *tasks]):
        for key, value in results["results"][name].items():
            metric, _, filter_name = key.rpartition(",")
            if not metric or metric.endswith("_stderr") or not isinstance(value, Real):
                continue
            row = {"task": name, "metric": metric, "filter": filter_name, "value": float(value)}
            row |= {"group": parents.get(name), "num_fewshot": results["n-shot"].get(name)}
            row |= {"higher_is_better": results["higher_is_better"].get(name, {}).get(metric)}
            if name in groups:
                yield row | _describe_members(groups[name], row, results["results"])
            else:
                yield row | _describe_dataset(tasks[name]) | _describe_documents(tasks[name], row, results["samples"])


def _describe_members(group: Group, row: Row, values: Mapping[str, Mapping[str, Any]]) -> Row:
    """Return the tasks whose weighted mean is the value in `row`, with their weights."""
    members = [
        task.task_name for task in group.get_all_tasks() if f"{row['metric']},{row['filter']}" in values[task.task_name]
    ]
    sizes = [values[member]["sample_len"] for member in members]
    *_, aggregation = (
        entry
        for entry in group.aggregate_metric_list
        if entry.metric == row["metric"] and row["filter"] in (entry.filter_list or [row["filter"]])
    )
    weights = sizes if aggregation.weight_by_size else [1] * len(members)
    return {"n": sum(sizes), "members": members, "member_weights": weights}


def _describe_dataset(task: Task) -> Row:
    """Return the Hub id, config and split of the dataset of `task`, or no columns if the dataset is local."""
    path = task.DATASET_PATH
    if not path or path in _FILE_FORMATS or Path(path).exists():
        return {}
    split = task.get_config("test_split") or task.get_config("validation_split")
    return {"dataset": path, "dataset_config": task.DATASET_NAME, "split": split}


def _describe_documents(task: Task, row: Row, samples: Mapping[str, Sequence[Mapping[str, Any]]]) -> Row:
    """Return the document count, the documents' scores if the value in `row` is their mean, and its replicates.

    Like the harness, compute no replicates of a task's own aggregation function, which may be arbitrarily slow.
    """
    metric = row["metric"]
    scores = [s[metric] for s in samples[row["task"]] if s["filter"] == row["filter"] and metric in s["metrics"]]
    columns: Row = {"n": len(scores)}
    aggregate: Aggregation = task.aggregation().get(metric, metrics.mean)
    if terms := _find_mean_terms(scores, row["value"]):
        sums, weights = terms
        resamples = _draw_resamples(row, len(scores), _REPLICATE_COUNT)
        replicates = [sums[indices].sum() / weights[indices].sum() for indices in resamples]
        return columns | {"score_sums": sums.tolist(), "weights": weights.tolist(), "replicates": replicates}
    if getattr(aggregate, "__module__", None) == metrics.__name__:
        count = _SLOW_REPLICATE_COUNT if aggregate.__name__ in _SLOW_AGGREGATIONS else _REPLICATE_COUNT
        resamples = _draw_resamples(row, len(scores), count)
        return columns | {"replicates": [float(aggregate([scores[i] for i in indices])) for indices in resamples]}
    return columns


def _find_mean_terms(scores: Sequence[Any], value: float) -> tuple[np.ndarray, np.ndarray] | None:
    """Return each document's sum and count of scores, if `value` is the mean of all scores.

    A document's entry in `scores` is a number, or a list of numbers such as IFEval's score for each instruction.
    """
    lists = [score if isinstance(score, list) else [score] for score in scores]
    if not all(numbers and all(isinstance(number, Real | np.bool) for number in numbers) for numbers in lists):
        return None
    sums, weights = np.array([(sum(numbers), len(numbers)) for numbers in lists], float).T
    return (sums, weights) if isclose(sums.sum() / weights.sum(), value, rel_tol=1e-6) else None


def _draw_resamples(row: Row, document_count: int, count: int) -> Iterator[np.ndarray]:
    """Yield `count` arrays of document indices. All models get the same arrays, so their replicates are paired."""
    generator = np.random.default_rng(derive_seed("benchmark", row["task"]))
    return (generator.integers(document_count, size=document_count) for _ in range(count))
