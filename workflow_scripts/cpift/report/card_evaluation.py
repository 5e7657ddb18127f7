"""Adds a finished run's scores, benchmarks, hyperparameters and data sources to a model's card."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from math import isfinite
from pathlib import PurePath
from typing import Any

from huggingface_hub import EvalResult

from cpift.config.retention import RETENTION_TASK, Retention
from cpift.evaluation.intervals import ConfidenceInterval
from cpift.report.benchmark_table import BenchmarkScores, iterate_benchmark_scores
from cpift.report.card_editing import GENERATOR_ARGS, parse_card, replace_evaluation
from cpift.report.model_card import escape_markdown
from cpift.report.results import RunResults
from cpift.utils.formatting import format_points

_MAX_LISTED_FILES = 3
_HYPERPARAMETER_KEYS = "batch_size", "max_length", "warmup", "weight_decay"
_FUSED_MODELS = "fused", "final", "adapter"


@dataclass(frozen=True)
class CardEvaluation:
    model: str
    results: RunResults  # with the first seed's scores, which are those of the published weights
    config: Mapping[str, Any]  # the resolved config, as in run.json
    hyperparameters: Mapping[str, Mapping[str, Any]]  # by training job

    def update_card(self, text: str) -> str:
        """Return the card `text` with this evaluation. A card without the tag `cpift` is the user's, and is kept."""
        card = parse_card(text)
        if "cpift" not in (card.data["tags"] or ()):
            return text
        sections = [self._render_scores(), self._render_drift(), self._render_benchmarks()]
        sections += [self._render_training(), self._render_training_data()]
        section = "\n\n".join(paragraph for paragraphs in sections for paragraph in paragraphs)
        model_name = f"{PurePath(self.results.base_model).name}-cpift-{self.model}"
        replace_evaluation(card, section, list(self._build_eval_results()), model_name)
        hub_ids = [source["hub"] for task in self.results.train_task_names if (source := self._get_hub_source(task))]
        card.data["datasets"] = card.data["datasets"] or sorted(set(hub_ids)) or None
        return str(card)

    def _get_hub_source(self, task: str, split: str = "train") -> Mapping[str, Any]:
        """Return the task's source for `split` if it is a Hub dataset, else an empty mapping."""
        source = next(entry for entry in self.config["tasks"] if entry["name"] == task)[split]
        return source if isinstance(source, Mapping) and "hub" in source else {}

    def _iterate_test_scores(self) -> Iterator[tuple[str, str, ConfidenceInterval]]:
        """Yield (task, metric, score) for each metric of each task that has enough test rows."""
        for task, primary_metric in self.results.primary_metrics.items():
            for metric in dict.fromkeys([primary_metric, *self.results.get_secondary_metrics(task)]):
                if score := self.results.get_score(self.model, task, metric=metric):
                    yield task, metric, score

    def _list_benchmarks(self) -> list[BenchmarkScores]:
        benchmarks = iterate_benchmark_scores(self.results.tables.get("benchmarks"))
        return [scores for scores in benchmarks if self.model in scores.rows]

    def _build_eval_results(self) -> Iterator[EvalResult]:
        for task, metric, score in self._iterate_test_scores():
            # Rows that were split off a Hub dataset's training split are not that dataset's test set.
            source = self._get_hub_source(task, "test")
            dataset = source.get("hub"), source.get("config"), source.get("split") or "test"
            arguments = {"n": self.results.get_row_count(task, "test"), "ci_low": score.low, "ci_high": score.high}
            yield _build_eval_result(task, dataset, _get_metric_label(metric), score.value, arguments)
        for scores in self._list_benchmarks():
            row = scores.rows[self.model]
            arguments = {key: row[key] for key in ("n", "ci_low", "ci_high", "filter", "num_fewshot")}
            arguments |= {key: self.config["benchmarks"][key] for key in ("limit", "apply_chat_template")}
            dataset = row["dataset"], row["dataset_config"], row["split"]
            yield _build_eval_result(row["task"], dataset, scores.metric_label, row["value"], arguments)

    def _render_scores(self) -> Iterator[str]:
        rows = [
            (
                task,
                _get_metric_label(metric),
                self.results.format_row_count("test", task),
                _format_score(score, metric),
                _format_score(self.results.get_score("base", task, metric=metric), metric),
            )
            for task, metric, score in self._iterate_test_scores()
        ]
        if rows:
            yield "## Test scores"
            yield "Scores on held-out rows run from 0 to 100, with 95% confidence intervals."
            yield _render_table(("task", "metric", "n", "this model", "base model"), rows)

    def _render_drift(self) -> Iterator[str]:
        if drift := self.results.drift.get(self.model):
            yield "## Drift"
            yield (
                f"The mean KL divergence from the base model is {drift.value:.3f} nats per token (95% interval "
                f"{drift.low:.3f} to {drift.high:.3f}), on held-out samples unrelated to the tasks."
            )

    def _render_benchmarks(self) -> Iterator[str]:
        rows = [
            (
                scores.description["task"],
                scores.metric_label,
                f"{scores.rows[self.model]['n']:,}",
                _append_interval(*scores.format_value(self.model)),
                scores.format_value("base")[0],
                _append_interval(*scores.format_difference(self.model)),
            )
            for scores in self._list_benchmarks()
        ]
        if rows:
            options = self.config["benchmarks"]
            template = "with" if options["apply_chat_template"] else "without"
            limit = f", and with `limit: {options['limit']}`" if options["limit"] else ""
            yield "## Benchmarks"
            yield f"Run by lm-evaluation-harness {template} the chat template{limit}. Differences are paired."
            yield _render_table(("benchmark", "metric", "n", "this model", "base model", "difference"), rows)

    def _render_training(self) -> Iterator[str]:
        logs = (PurePath(path).with_suffix("") for path in dict.fromkeys(self.results.lineage[self.model]))
        rows = [
            (
                log.name,
                f"{len(steps):,}",
                f"{steps['tokens'].sum():,}",
                f"{steps['learning_rate'].max():.3g}",
                *(self.hyperparameters[log.name][key] for key in _HYPERPARAMETER_KEYS),
            )
            for log in logs
            if log.parent.name == "training"
            and log.name in self.hyperparameters
            and len(steps := self.results.tables[str(log)])
        ]
        yield "## Hyperparameters"
        yield ", ".join(f"`{key}: {value}`" for key, value in self._get_method_settings().items())
        if rows:
            yield "All jobs use AdamW with a linear warm-up and cosine decay. Small tasks' probes use smaller batches."
            yield _render_table(("job", "steps", "tokens", "peak learning rate", *_HYPERPARAMETER_KEYS), rows)

    def _get_method_settings(self) -> dict[str, Any]:
        config, settings = self.config, {"seed": self.results.seeds[0], "precision": self.config["precision"]}
        if self.model in _FUSED_MODELS:
            percent, threshold = config["core"]["percent"][0], config["cluster"]["threshold"][0]
            if (sweep := self.results.tables.get("sweep")) is not None:
                percent, threshold = sweep.loc[sweep["chosen"], ["percent", "threshold"]].iloc[0]
            settings |= {"backbone.kind": self.results.backbone_kind, "core.percent": percent}
            settings |= {"cluster.threshold": threshold, "fusion.method": config["fusion"]["method"]}
            if RETENTION_TASK in set(self.results.tables["fusion"].get("task", ())):
                settings["retention.weight"] = Retention(**config["retention"]).resolved_weight
            if "omega" in (fusion := self.results.tables["fusion"]) and fusion["omega"].notna().any():
                settings["fusion.omega"] = f"{fusion['omega'].max():.4g}"
        return settings | {f"lora.{key}": value for key, value in (config["lora"] or {}).items() if value}

    def _render_training_data(self) -> Iterator[str]:
        yield "## Training data"
        rows = ((task, self._describe_source(task)) for task in self.results.train_task_names)
        yield _render_table(("task", "source"), rows)

    def _describe_source(self, task: str) -> str:
        if source := self._get_hub_source(task):
            return ", ".join(
                [source["hub"], *(f"{key} {source[key]}" for key in source if key != "hub" and source[key])]
            )
        names = list(self.results.summaries[task]["sha256"].get("train", ()))
        return f"{len(names)} files" if len(names) > _MAX_LISTED_FILES else ", ".join(names) or "generated by cpift"


def _get_metric_label(metric: str) -> str:
    """Return `metric` without the directory of a user's metric file, because the card is published."""
    return PurePath(metric).name


def _build_eval_result(
    name: str, dataset: tuple[str | None, ...], metric_label: str, value: float, arguments: Mapping[str, Any]
) -> EvalResult:
    """Return an entry of `model-index`. `dataset` is a Hub id, or None for local data, with its config and split."""
    hub_id, config, split = dataset
    dataset_id = hub_id or re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)  # the characters that the Hub accepts
    return EvalResult(
        task_type="text-generation",
        dataset_type=dataset_id,
        dataset_name=name,
        # Results with the same id and config are listed together, under the first one's name.
        dataset_config=config if hub_id or dataset_id == name else name,
        dataset_split=split,
        metric_type=metric_label.partition(",")[0],
        metric_name=f"{name} ({metric_label})",
        metric_value=float(value),
        metric_args=GENERATOR_ARGS
        | {
            key: argument
            for key, argument in arguments.items()
            if not isinstance(argument, float) or isfinite(argument)
        },
    )


def _format_score(score: ConfidenceInterval | None, metric: str) -> str:
    if score is None:
        return "–"
    value, low, high = (f"{number:.3f}" if metric == "loss" else format_points(number) for number in score)
    return _append_interval(value, f"{low} to {high}")


def _append_interval(value: str, interval: str) -> str:
    return f"{value} ({interval})" if interval else value


def _render_table(header: tuple[str, ...], rows: Iterable[Iterable[object]]) -> str:
    """Return a Markdown table, with the cells escaped."""
    lines = [header, ["---"] * len(header), *([escape_markdown(str(cell)) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
