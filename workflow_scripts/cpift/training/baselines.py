"""Builds the training stages of each trained baseline. The baselines are registered in cpift/config/baselines.py."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pkgutil import resolve_name

from cpift.config.baselines import BASELINES, TrainedBaseline
from cpift.config.training_job import BaselineOptions, SamplingConfig, TokenBudget
from cpift.data.dataset import Example, count_tokens, read_training_data
from cpift.merging.layerwise.calibration_data import sample_calibration_rows
from cpift.resources.constants import CALIBRATION_COST, SAMPLING_COST
from cpift.training import recipes
from cpift.training.recipes import TaskTables
from cpift.training.replay import BACKBONE_REPLAY, CONSOLIDATION_REPLAY, ReplayPlan
from cpift.training.sampling import (
    Stage,
    TaskExamples,
    assign_random_groups,
    build_balanced_budgeted_stages,
    build_budgeted_stages,
    build_continuation_stage,
)

_ROWS_PER_REPLAYED_SAMPLE = 16


@dataclass(frozen=True)
class BaselineInputs:
    data: TaskExamples  # the training examples, excluding tasks inherited through `extends`
    replay_examples: Sequence[Example]  # a sample of the inherited tasks' examples
    token_budget: int
    seed: int
    options: BaselineOptions
    samples: Sequence[Example]  # the base model's samples, if CPI-FT or the baseline uses them
    batch_size: int


def build_baseline_stages(
    name: str,
    tables: TaskTables,
    method_tables: TaskTables,
    *,
    budget: TokenBudget,
    sampling: SamplingConfig,
    options: BaselineOptions,
    replayed_tasks: Sequence[str],
    replayed_fraction: float,
    samples: Sequence[Example],
    batch_size: int,
) -> list[Stage]:
    """Return the stages of baseline `name`, with as many tokens from `tables` as CPI-FT uses from `method_tables`."""
    new_tasks = [task for task in tables if task not in replayed_tasks]
    replay_tables = {task: method_tables[task] for task in replayed_tasks}
    replay_sample = recipes.read_consolidation_sample(replay_tables, sampling, replayed_fraction, unsampled_tasks=())
    inputs = BaselineInputs(
        data=read_training_data({task: tables[task] for task in new_tasks}, sampling.max_length),
        replay_examples=[example for examples in replay_sample.values() for example in examples],
        token_budget=_count_budget_tokens(budget, method_tables, samples if budget.retains else []),
        seed=sampling.seed,
        options=options,
        samples=samples,
        batch_size=batch_size,
    )
    baseline = BASELINES[name]
    assert isinstance(baseline, TrainedBaseline)
    baseline_stages: list[Stage] = resolve_name(baseline.recipe)(inputs)
    return baseline_stages


def _count_budget_tokens(budget: TokenBudget, tables: TaskTables, samples: Sequence[Example]) -> int:
    """Return the cost of all CPI-FT phases in training tokens, including calibration and the base model's `samples`."""
    sample = recipes.read_consolidation_sample(tables, budget.consolidation, budget.fraction, budget.whole)
    # A staged backbone samples as many rows as a mixed one. Clustering only changes their order.
    phase_stages = recipes.plan_mixed_backbone(tables, budget.backbone) if budget.backbone else []
    if budget.backbone_replays:
        phase_stages = BACKBONE_REPLAY.add_to_stages(phase_stages, samples, budget.consolidation.seed)
    phase_stages += [recipes.plan_probe(task, tables, probe_sampling) for task, probe_sampling in budget.probes.items()]
    calibration_samples = sample_calibration_rows(tables, budget.calibration).values() if budget.calibration else ()
    training_tokens = sum(map(count_tokens, [*sample.values(), *(stage.examples for stage in phase_stages)]))
    replayed = CONSOLIDATION_REPLAY.select_samples(samples, sum(map(len, sample.values())), budget.consolidation.seed)
    training_tokens += sum(map(count_tokens, [replayed, *(stage.replayed for stage in phase_stages)]))
    calibration_tokens = sum(map(count_tokens, [*calibration_samples, samples]))
    return training_tokens + CALIBRATION_COST * calibration_tokens + SAMPLING_COST * count_tokens(samples)


def build_mixed_stages(inputs: BaselineInputs) -> list[Stage]:
    return build_budgeted_stages(inputs.data, [list(inputs.data)], inputs.token_budget, inputs.seed)


def build_mixed_replay_stages(inputs: BaselineInputs) -> list[Stage]:
    """Return a stage of mixed training that replays the base model's samples. Sampling and replay count as cost."""
    plan = ReplayPlan(min(inputs.batch_size, _ROWS_PER_REPLAYED_SAMPLE), inputs.options.replay_weight or 1)
    tokens_per_row = sum(map(count_tokens, inputs.data.values())) / sum(map(len, inputs.data.values()))
    tokens_per_row += count_tokens(inputs.samples) / len(inputs.samples) / plan.rows_per_sample
    token_budget = inputs.token_budget - SAMPLING_COST * count_tokens(inputs.samples)
    replayed = plan.select_samples(inputs.samples, max(1, int(token_budget / tokens_per_row)), inputs.seed)
    (stage,) = build_mixed_stages(replace(inputs, token_budget=max(1, token_budget - count_tokens(replayed))))
    return [replace(stage, replayed=replayed, replay_weight=plan.weight)]


def build_balanced_stages(inputs: BaselineInputs) -> list[Stage]:
    return build_balanced_budgeted_stages(inputs.data, inputs.token_budget, inputs.seed)


def build_random_stages(inputs: BaselineInputs) -> list[Stage]:
    groups = assign_random_groups(list(inputs.data), inputs.options.groups, inputs.seed)
    return build_budgeted_stages(inputs.data, groups, inputs.token_budget, inputs.seed)


def build_manual_stages(inputs: BaselineInputs) -> list[Stage]:
    return build_budgeted_stages(inputs.data, inputs.options.stages, inputs.token_budget, inputs.seed)


def build_new_task_stages(inputs: BaselineInputs) -> list[Stage]:
    return build_continuation_stage(inputs.data, [], inputs.token_budget, inputs.seed)


def build_new_and_inherited_task_stages(inputs: BaselineInputs) -> list[Stage]:
    return build_continuation_stage(inputs.data, inputs.replay_examples, inputs.token_budget, inputs.seed)
