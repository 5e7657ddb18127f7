"""Builds the training stages of each CPI-FT phase from the tasks' training tables."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from cpift.config.baselines import Ablation
from cpift.config.phase_defaults import compute_small_task_repeats
from cpift.config.training_job import SamplingConfig
from cpift.cores.clustering import group_tasks_by_stage
from cpift.data.dataset import Example, read_training_data
from cpift.training import sampling
from cpift.training.hard_example_sampling import HardExampleStage
from cpift.training.sampling import Stage
from cpift.utils.parquet import open_table, read_rows

TaskTables = Mapping[str, Path]  # each task's training table


def _count_rows_and_tokens(table: Path) -> tuple[int, int]:
    metadata = open_table(table).metadata
    return metadata.num_rows, sum(
        metadata.row_group(group).column(0).num_values for group in range(metadata.num_row_groups)
    )


def _compute_balanced_epochs(tables: TaskTables, epochs: float, balance: float) -> dict[str, float]:
    return sampling.compute_balanced_epochs(
        {task: _count_rows_and_tokens(table) for task, table in tables.items()}, epochs, balance
    )


def plan_mixed_backbone(
    tables: TaskTables, sampling_config: SamplingConfig, samples_hard_examples: bool = False
) -> list[Stage]:
    """Return one stage that mixes all tasks. Hard-example sampling changes its rows, but not its token count."""
    data = read_training_data(tables, sampling_config.max_length)
    if sampling_config.balance is None:
        return [Stage(sampling.sample_mixture(data, list(data), sampling_config.epochs, sampling_config.seed))]
    epochs = _compute_balanced_epochs(tables, sampling_config.epochs, sampling_config.balance)
    return [
        HardExampleStage.from_epochs(data, epochs, sampling_config.seed)
        if samples_hard_examples
        else Stage(sampling.sample_interleaved(data, epochs, sampling_config.seed))
    ]


def plan_probe(
    task: str,
    tables: TaskTables,
    sampling_config: SamplingConfig,
    frozen_tasks: Sequence[str] = (),
    samples_hard_examples: bool = False,
) -> Stage:
    """Return the stage that trains the probe of `task`. With balancing, its epochs depend on all `tables`' sizes."""
    epochs = (
        sampling_config.epochs
        if sampling_config.balance is None
        else _compute_balanced_epochs(tables, sampling_config.epochs, sampling_config.balance)[task]
    )
    data = read_training_data({task: tables[task]}, sampling_config.max_length)
    if sampling_config.repeats_small_task and sampling.has_short_answers(data[task]):
        epochs *= compute_small_task_repeats(len(data[task]))
    epochs = max(epochs, sampling.MIN_PROBE_STEPS / len(data[task]))  # at least one row per step
    if samples_hard_examples:
        return replace(
            HardExampleStage.from_epochs(data, {task: epochs}, sampling_config.seed), frozen_tasks=frozen_tasks
        )
    return Stage(sampling.sample_mixture(data, [task], epochs, sampling_config.seed), frozen_tasks)


def read_cluster_groups(clusters_path: Path, ablation: Ablation) -> list[list[str]]:
    """Return the task names of each stage. The `single_stage` ablation puts all tasks in one."""
    groups = group_tasks_by_stage(read_rows(clusters_path))
    return [sorted(task for group in groups for task in group)] if ablation.single_stage else groups


def plan_staged_backbone(
    tables: TaskTables, sampling_config: SamplingConfig, clusters_path: Path, ablation: Ablation
) -> list[Stage]:
    data, groups = read_training_data(tables, sampling_config.max_length), read_cluster_groups(clusters_path, ablation)
    return sampling.build_sequential_stages(
        data, groups, sampling_config.epochs, sampling_config.seed, ablation.freezes
    )


def read_consolidation_sample(
    tables: TaskTables, sampling_config: SamplingConfig, fraction: float, unsampled_tasks: Sequence[str]
) -> dict[str, list[Example]]:
    data = read_training_data(tables, sampling_config.max_length)
    return sampling.sample_for_consolidation(
        data, fraction, sampling_config.epochs, sampling_config.seed, unsampled_tasks
    )
