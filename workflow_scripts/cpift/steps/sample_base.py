"""Have the base model write the samples that retention fits and that drift is measured on."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Self

from cpift.config import Config
from cpift.config.job_config import ComputeConfig, JobConfig, config_field
from cpift.config.retention import Retention, count_samples
from cpift.resources.constants import SAMPLING_COST
from cpift.resources.workload import Workload
from cpift.utils.job_context import JobContext
lazy from cpift.checkpoint.safetensors_io import Checkpoint
lazy from cpift.data.dataset import count_tokens
lazy from cpift.models.factory import allocate_inference_model
lazy from cpift.retention.general_prompts import write_general_prompts
lazy from cpift.retention.sampler import BaseModelSampler
lazy from cpift.retention.soft_targets import add_soft_targets
lazy from cpift.retention.tables import SampleSplit, write_samples
lazy from cpift.retention.user_data import read_user_samples
lazy from cpift.utils.parquet import write_table

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class SampleBaseConfig(JobConfig):
    resource_class = "inference"
    example_count: int = config_field("retention.examples")
    max_new_tokens: int | Literal["auto"] = config_field("retention.max_new_tokens")
    has_prompts_only: bool = config_field("retention.data has only prompts")
    seed: int
    compute: ComputeConfig = config_field("")

    @classmethod
    def from_config(cls, config: Config) -> Self:
        retention = config.retention or Retention()
        return cls(
            example_count=retention.examples,
            max_new_tokens=retention.max_new_tokens,
            has_prompts_only=retention.has_prompts_only,
            seed=config.data_seed,
            compute=ComputeConfig.from_config(config),
        )

    def describe_workload(self, workload: Workload, config: Config) -> Workload:
        return replace(workload, retention=config.retention or Retention())


def run(
    job_config: SampleBaseConfig,
    context: JobContext,
    *,
    base: Path,
    user_data: Path | None = None,
    samples: Path,
    cost: Path,
) -> None:
    """Write the sample tables to the directory `samples`, and their cost in training tokens to `cost`."""
    model = allocate_inference_model(base, job_config.compute, context)
    model.load_weights(Checkpoint(base, model.manifest).read_block, context.threads)
    max_new_tokens = Retention(max_new_tokens=job_config.max_new_tokens).resolve_max_new_tokens(
        model.manifest.hidden_size
    )
    sampler = BaseModelSampler(model, max_new_tokens, job_config.seed)
    count = count_samples(job_config.example_count)
    with model.fixed_weights():
        if user_data:
            examples = read_user_samples(user_data, count, sampler, job_config.has_prompts_only, job_config.seed)
            is_chat_model = sampler.has_chat_template
        else:
            prompts, is_chat_model = sampler.sample_prompts(count)
            examples = sampler.complete_prompts(prompts)
        examples = add_soft_targets(model, examples)
    # Two thirds are for training. A third of the remainder is for validation.
    train_end = min(2 * len(examples) // 3, len(examples) - 2)
    validation_end = train_end + max(1, (len(examples) - train_end) // 3)
    splits: dict[SampleSplit, slice] = {
        "train": slice(train_end),
        "validation": slice(train_end, validation_end),
        "test": slice(validation_end, None),
    }
    samples.mkdir()
    for split, rows in splits.items():
        texts = [sampler.tokenizer.decode(example.input_ids) for example in examples[rows]]
        write_samples(samples, split, examples[rows], texts)
    write_general_prompts(samples, sampler, is_chat_model)
    write_table(cost, [{"tokens": SAMPLING_COST * count_tokens(examples[:train_end])}])
    log.info(f"{len(examples)} samples with {count_tokens(examples):,} tokens")
