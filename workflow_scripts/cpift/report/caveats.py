"""Describes the limitations of a run's scores."""

from collections.abc import Collection, Iterator

from cpift.evaluation.statistics import MIN_EVALUATION_ROWS
from cpift.report.excluded_rows import describe_excluded_rows
from cpift.report.results import HELD_OUT_SPLITS, RunResults
from cpift.utils.formatting import format_count, format_list


def describe_caveats(results: RunResults, regressed_tasks: Collection[str] = ()) -> Iterator[str]:
    """Yield one message per caveat. `regressed_tasks` are those where the final model is worse than the base model."""
    yield from results.outcome.describe_rollbacks()
    used_counts = {
        (task, split): results.get_row_count(task, split) for task in results.tasks for split in HELD_OUT_SPLITS
    }
    yield from describe_excluded_rows(results.summaries, used_counts)
    yield from _describe_divergence_retries(results)
    yield from _describe_small_splits(results)
    if contaminated_counts := {
        task: count for task in results.tasks if (count := results.count_contaminated_rows(task))
    }:
        by_task = ", ".join(f"{task} {count:,}" for task, count in contaminated_counts.items())
        removed = format_count(sum(contaminated_counts.values()), "held-out row")
        yield f"Removed {removed} that also occur in a task's training or validation data: {by_task}."
    scores = results.tables["scores"]
    if unrated_counts := scores.groupby("model", sort=False)["failures"].sum().loc[lambda counts: counts > 0].to_dict():
        by_model = ", ".join(f"{model} {count:,}" for model, count in unrated_counts.items())
        yield f"Answers that the judge did not rate score 0, and widen the confidence intervals: {by_model}."
    for task, metric in results.primary_metrics.items():
        task_scores = [score.value for model in results.model_names if (score := results.get_score(model, task))]
        if task_scores and not any(task_scores) and task not in regressed_tasks:
            yield f"Every model scores 0 on {task}, so {metric} cannot rank them. Choose another `metric`."
    token_accuracy_tasks = [task for task, metric in results.primary_metrics.items() if metric == "token_accuracy"]
    if results.external_models and token_accuracy_tasks:
        yield f"Token accuracy ({format_list(token_accuracy_tasks)}) is comparable only if models share a tokenizer."
    if results.seeds[1:] and results.model_names:
        yield (
            f"Scores are means over the seeds {format_list(list(map(str, results.seeds)))}, and confidence intervals "
            "cover the variation between seeds as well as between rows. The model paths are those of the first seed."
        )
    elif results.model_names:
        yield (
            f"Each model was trained once, with seed {results.seeds[0]}. The scores do not rank the methods: "
            "another seed can reverse even a statistically significant difference."
        )
    if not results.baselines:
        baseline = "continued_replay" if results.is_extension else "mixed"
        yield f"No baseline was run. `baselines: [{baseline}]` compares with plain fine-tuning at equal cost."


def _describe_divergence_retries(results: RunResults) -> Iterator[str]:
    for name, steps in results.tables.items():
        if "retry" in steps and steps["retry"].any():
            yield (
                f"{name.replace('training/', '')} diverged at the automatic learning rate, and was trained again at "
                f"{steps['learning_rate'].max():.3g}. The count of training tokens excludes the discarded steps."
            )


def _describe_small_splits(results: RunResults) -> Iterator[str]:
    small_tasks = []
    for task in results.tasks:
        splits = HELD_OUT_SPLITS if task in results.train_task_names else ["test"]
        if counts := [
            f"{results.get_row_count(task, split)} {split}"
            for split in splits
            if not results.has_enough_rows(task, split)
        ]:
            small_tasks.append(f"{task} ({', '.join(counts)})")
    if small_tasks:
        yield (
            f"Too few examples (under {MIN_EVALUATION_ROWS}), so excluded from the mean of that split: "
            f"{format_list(small_tasks)}. Add rows, raise `holdout`, or set `validation` and `test` files."
        )
