"""Write the HTML report, the terminal summary and `run.json`, and add the results to the model cards."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

lazy import pandas as pd

from cpift.config import Config
from cpift.config.baselines import BASELINES, Ablation, TrainedBaseline
from cpift.config.evaluation_job import get_model_directories, get_scored_tasks
from cpift.config.job_config import JobConfig, config_field, unhashed_field, zip_by_task
from cpift.config.metrics import ScoredTask
from cpift.config.phase_defaults import BackboneKind, Phase
from cpift.config.rate_search import list_searches
from cpift.config.retention import SAMPLING_COST_TABLE
from cpift.config.sweep import Variants
from cpift.errors import UserError
from cpift.utils.files import read_json, write_json
from cpift.utils.job_context import JobContext
lazy from cpift.cache.amendment import amend_result_file
lazy from cpift.cache.metadata import find_upstream_jobs
lazy from cpift.checkpoint.manifest import Manifest
lazy from cpift.report.card_evaluation import CardEvaluation
lazy from cpift.report.html_report import render_html_report
lazy from cpift.report.model_card import build_provenance
lazy from cpift.report.results import RunResults, read_tables
lazy from cpift.report.run_diff import compute_run_diff, update_prediction_history
lazy from cpift.report.seeds import aggregate_over_seeds
lazy from cpift.report.summary import render_summary
lazy from cpift.training.consolidation_result import ConsolidationResult

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ReportConfig(JobConfig):
    version = 7
    resource_class = "local"
    config: dict[str, Any] = config_field("")  # the resolved config, as written to run.json
    root: Path = config_field("output")
    base_model: str = unhashed_field()  # this field and those below are derived from `config`
    seeds: list[int] = unhashed_field()
    external_models: dict[str, str] = unhashed_field()
    backbone_kind: BackboneKind = unhashed_field()
    tasks: dict[str, ScoredTask] = unhashed_field()
    order: list[str] = unhashed_field()  # task names in the order of the config file
    model_directories: list[tuple[str, str]] = unhashed_field()
    joint_models: list[str] = unhashed_field()
    lineage: dict[str, list[str]] = unhashed_field()
    hyperparameters: dict[str, dict[str, Any]] = unhashed_field()  # by training job

    @classmethod
    def from_config(cls, config: Config) -> Self:
        joint_baselines = [
            name for name, baseline in config.get_baselines(TrainedBaseline).items() if baseline.is_joint
        ]
        return cls(
            config=_resolve_config(config),
            root=config.output_directory,
            base_model=config.model,
            seeds=config.seeds,
            external_models={compared.name: compared.model for compared in config.compare},
            backbone_kind=config.backbone_kind,
            tasks=get_scored_tasks(config),
            order=[task.name for task in config.tasks],
            model_directories=list(get_model_directories(config).items()),
            joint_models=joint_baselines + ["backbone"] * (config.backbone_kind == "mixed"),
            lineage=get_training_logs(config),
            hyperparameters=_get_job_hyperparameters(config),
        )

    def get_cache_key_fields(self) -> dict[str, Any]:
        """Return the cache key fields, with tasks keyed by name so a change prints as `math.metric auto → f1`."""
        tasks = {f"{task['name']}.{name}": value for task in self.config["tasks"] for name, value in task.items()}
        return super().get_cache_key_fields() | tasks | {"tasks": self.order}


def get_training_logs(config: Config) -> dict[str, list[str]]:
    """Return, for each model, the paths of the logs of all training and layer-wise merging that produced it."""
    kind, variants = config.backbone_kind, Variants(config)

    def list_search_logs(phase: Phase, task: str | None = None) -> list[str]:
        return [f"learning_rates/{search}.parquet" for search in list_searches(config, phase, task)]

    backbone = ["training/backbone.parquet", *list_search_logs("backbone")] * (kind in ("mixed", "staged"))
    backbone += [SAMPLING_COST_TABLE] * bool(kind == "mixed" and config.retention_weight)
    trained_tasks = [task for task in config.probe_task_names if not config.get_task(task).checkpoint]
    probes = [
        log for task in trained_tasks for log in (f"training/probe-{task}.parquet", *list_search_logs("probe", task))
    ]
    probe_lineage = probes + (backbone if kind == "mixed" else [])
    logs = {"base": [], "backbone": backbone + (probes if kind == "staged" else []), "probe": probe_lineage}
    merge_logs = ["fusion.parquet"] * config.recipe.is_layerwise + [SAMPLING_COST_TABLE] * bool(config.retention_weight)
    logs["fused"] = probe_lineage + merge_logs if merge_logs else backbone + probes
    logs["final"] = [
        *backbone,
        *probes,
        *merge_logs,
        "training/consolidation.parquet",
        *list_search_logs("consolidation"),
    ]
    logs |= {"adapter": logs["final"]} | {compared.name: [] for compared in config.compare}
    for name in config.baselines:
        baseline_logs = [f"training/baseline-{name}.parquet"]
        if isinstance(BASELINES[name], Ablation):
            prefix = variants.get_source_prefix("backbone", variants.get_ablation_prefix(name))
            ablated_backbone = [prefix * table.startswith("training/") + table for table in backbone]
            logs[name] = ablated_backbone + probes + merge_logs + baseline_logs
        elif isinstance(baseline := BASELINES[name], TrainedBaseline):
            logs[name] = baseline_logs + list_search_logs("baseline") + [SAMPLING_COST_TABLE] * baseline.replays_samples
        else:
            logs[name] = probe_lineage
    return logs


def _get_job_hyperparameters(config: Config) -> dict[str, dict[str, Any]]:
    """Return the hyperparameters of each job that the run may train, by the name of its table in `training/`."""
    ablations = config.get_baselines(Ablation)
    phases: dict[str, tuple[Phase, str | None]] = {"backbone": ("backbone", None)}
    phases |= {"consolidation": ("consolidation", None)}
    phases |= {f"probe-{task}": ("probe", task) for task in config.probe_task_names}
    for name in config.baselines:
        phases[f"baseline-{name}"] = "consolidation" if name in ablations else "baseline", None
    return {job: asdict(config.get_hyperparameters(phase, task)) for job, (phase, task) in phases.items()}


def _resolve_config(config: Config) -> dict[str, Any]:
    """Return `config` with its defaults filled in, and without secrets, paths, hardware and tracking keys."""
    resolved = config.model_dump(exclude={"output", "overwrite", "device", "resources", "gpu_kernels", "tracking"})
    for phase in ("backbone", "probe", "consolidation", "baseline"):
        resolved[phase] |= asdict(config.get_hyperparameters(phase))
    for section in ("train", "backbone", "probe", "consolidation", "baseline"):
        del resolved[section]["save_every_steps"]
    for section in ("lora", "export", "retention"):  # null would be parsed as enabled with defaults
        resolved[section] = resolved[section] or False
    resolved["backbone"]["kind"] = config.backbone_kind
    resolved["consolidation"]["fraction"] = config.get_sample_fraction()
    resolved["fusion"]["method"] = config.fusion_method
    if judge := config.evaluation.judge:
        resolved["evaluation"]["judge"] = judge.remove_secrets().model_dump()
    return resolved


def run(
    job_config: ReportConfig,
    context: JobContext,
    *,
    base: Path,
    final: Path,
    summary: Sequence[Path],
    scores: Sequence[Path],
    evidence: Sequence[Path],
    disputes: Path,
    drift: Sequence[Path],
    repeats: Sequence[Path] = (),
    benchmarks: Path | None = None,
    page: Path,
    verdict: Path,
    record: Path,
    history: Path,
) -> None:
    output_directory, summaries = job_config.root, zip_by_task(sorted(job_config.tasks), map(read_json, summary))
    table_paths = filter(None, (*scores, *evidence, disputes, *drift, *repeats, benchmarks))
    paths = {str(path.relative_to(output_directory)): path for path in table_paths}
    tables = read_tables(paths)
    timings = {
        job: output_directory / "timings" / f"{job}.tsv" for job in sorted(find_upstream_jobs(output_directory, paths))
    }
    results = RunResults(
        output_directory=output_directory,
        base_model=job_config.base_model,
        seeds=job_config.seeds,
        external_models=job_config.external_models,
        backbone_kind=job_config.backbone_kind,
        is_extension=job_config.backbone_kind == "extended",
        tasks={task: job_config.tasks[task] for task in job_config.order},
        model_directories=dict(job_config.model_directories),
        baselines=[model for model, _ in job_config.model_directories if model in BASELINES],
        joint_models=job_config.joint_models,
        lineage=job_config.lineage,
        tables=aggregate_over_seeds(tables),
        summaries=summaries,
        weighs_drift=bool(job_config.config["retention"]),
        outcome=ConsolidationResult.load(final),
        job_seconds={job: pd.read_csv(path, sep="\t")["s"].sum() for job, path in timings.items() if path.exists()},
    )
    run_diff = compute_run_diff(update_prediction_history(results, output_directory / ".cpift" / history.name, history))
    page.write_text(render_html_report(results, run_diff), encoding="utf-8")
    verdict.write_text(render_summary(results, run_diff), encoding="utf-8")
    write_json(
        record, build_provenance(job_config.base_model, Manifest.load(base), summaries) | {"config": job_config.config}
    )
    _update_model_cards(job_config, replace(results, tables=tables))


def _update_model_cards(job_config: ReportConfig, results: RunResults) -> None:
    """Add the evaluation to the card of each model that this run made. `results` has the first seed's scores."""
    for model, directory in job_config.model_directories:
        card_path = job_config.root / directory / "README.md"
        if model == "base" or (model == "backbone" and results.is_extension) or not card_path.is_file():
            continue
        evaluation = CardEvaluation(model, results, job_config.config, job_config.hyperparameters)
        try:
            text = card_path.read_text(encoding="utf-8-sig")
            updated_text = evaluation.update_card(text)
        except (UserError, UnicodeDecodeError) as error:
            log.warning(f"{card_path} was not updated: {error}. Correct it, and run again with `--forcerun report`")
            continue
        if updated_text != text:
            amend_result_file(job_config.root, directory, card_path.name, updated_text)
