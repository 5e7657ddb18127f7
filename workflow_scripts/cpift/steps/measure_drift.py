"""Measure each model's drift from the base model, and collect its answers to the general prompts."""

import gc
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

lazy import numpy as np
lazy import pyarrow as pa

from cpift.config import Config
from cpift.config.baselines import TrainedBaseline
from cpift.config.evaluation_job import get_tasks_by_model
from cpift.config.job_config import ComputeConfig, JobConfig, config_field
from cpift.config.retention import Retention
from cpift.resources.workload import Workload
from cpift.utils.job_context import JobContext
lazy from cpift.checkpoint.lora_adapter import open_checkpoint
lazy from cpift.checkpoint.manifest import Manifest
lazy from cpift.checkpoint.safetensors_io import Checkpoint
lazy from cpift.data.chat.tokenizer import load_tokenizer
lazy from cpift.data.dataset import Example
lazy from cpift.evaluation.validation import score_examples
lazy from cpift.models.factory import allocate_inference_model
lazy from cpift.retention.drift import summarize_drift
lazy from cpift.retention.general_prompts import answer_general_prompts
lazy from cpift.retention.tables import read_samples
lazy from cpift.utils.parquet import write_table


@dataclass(frozen=True, kw_only=True)
class MeasureDriftConfig(JobConfig):
    resource_class = "inference"
    models: list[str]  # those with the base model's architecture
    external_models: list[str] = config_field("compare")
    answering_models: list[str]
    seed: int
    compute: ComputeConfig = config_field("")

    @classmethod
    def from_config(cls, config: Config) -> Self:
        external_models = [compared.name for compared in config.compare]
        return cls(
            models=[model for model in get_tasks_by_model(config) if model not in external_models],
            external_models=external_models,
            answering_models=["base", "final", *config.get_baselines(TrainedBaseline)],
            seed=config.data_seed,
            compute=ComputeConfig.from_config(config),
        )

    def describe_workload(self, workload: Workload, config: Config) -> Workload:
        model_count = len(self.models) + len(self.external_models)
        return replace(workload, models_read=model_count, retention=config.retention or Retention())


def run(
    job_config: MeasureDriftConfig,
    context: JobContext,
    *,
    base: Path,
    origin: Path,
    models: Sequence[Path],
    compared: Sequence[Path] = (),
    samples: Path,
    table: Path,
    answers: Path,
) -> None:
    """Write a row for each model to `table`. `probe` is the mean over the probes, whose adapters apply to `origin`."""
    examples = read_samples(samples, "test")
    kl_sums, answer_rows = defaultdict[str, list[np.ndarray]](list), []
    model = allocate_inference_model(base, job_config.compute, context)
    for name, directory in zip(job_config.models, models, strict=True):
        is_probe = name.startswith("probe-")
        checkpoint = open_checkpoint(directory, model.manifest, origin if is_probe else base)
        model.load_weights(checkpoint.read_block, context.threads)
        with model.fixed_weights():
            kl_sums["probe" if is_probe else name].append(score_examples(model, examples)[0])
            if name in job_config.answering_models:
                answer_rows += [{"model": name} | row for row in answer_general_prompts(samples, model)]
    for name, directory in zip(job_config.external_models, compared, strict=True):
        if _can_score_samples(directory, base, examples):
            del model
            gc.collect()  # free the previous model before allocating this one
            model = allocate_inference_model(directory, job_config.compute, context)
            model.load_weights(Checkpoint(directory, model.manifest).read_block, context.threads)
            kl_sums[name].append(score_examples(model, examples)[0])
    token_counts = np.array([len(example.target_ids) for example in examples])
    mean_sums = {name: np.mean(sums, axis=0) for name, sums in kl_sums.items()}
    write_table(table, summarize_drift(mean_sums, token_counts, job_config.seed))
    schema = pa.schema(dict.fromkeys(("model", "prompt", "answer"), pa.string()) | {"is_finished": pa.bool_()})
    write_table(answers, answer_rows, schema)


def _can_score_samples(directory: Path, base: Path, examples: Sequence[Example]) -> bool:
    """Return whether the model in `directory` has the tokens of `base`, and enough positions for `examples`."""
    manifest, base_manifest = Manifest.load(directory), Manifest.load(base)
    max_length = max(len(example.input_ids) for example in examples)
    return (
        manifest.vocabulary >= base_manifest.vocabulary
        and (manifest.max_positions or max_length) >= max_length
        and load_tokenizer(directory, manifest.trust_remote_code).get_vocab()
        == load_tokenizer(base, base_manifest.trust_remote_code).get_vocab()
    )
