"""The training loop of every phase and baseline."""

import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from itertools import compress, islice
from math import ceil, inf, isfinite
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from cpift.checkpoint.manifest import Block
from cpift.checkpoint.safetensors_io import Array
from cpift.config.phase_defaults import Hyperparameters
from cpift.cores.selection import CoreMask
from cpift.data.dataset import Example, count_tokens
from cpift.errors import JobInterrupted, UserError
from cpift.evaluation.validation import (
    compute_macro_average_loss,
    compute_validation_error,
    compute_validation_metrics,
    score_examples,
)
from cpift.models.model import LoadedModel
from cpift.models.runtime import copy_to_device
from cpift.resources.memory import TrainingMemoryInputs, plan_training, plan_training_on_cpu
from cpift.training.checkpoint_timer import CheckpointTimer
from cpift.training.checkpointing import CheckpointManager, Progress, get_checkpoint_name
from cpift.training.divergence import DivergenceCheck, DivergenceError
from cpift.training.loss_weights import compute_token_weights
from cpift.training.optimizer import Optimizer
from cpift.training.progress import ProgressLog
from cpift.training.sampling import Stage, TaskExamples
from cpift.utils.parquet import Row
from cpift.utils.seeding import derive_seed

log = logging.getLogger(__name__)

STEP_SCHEMA = pa.schema(
    {"stage": pa.int64(), "step": pa.int64(), "loss": pa.float64(), "learning_rate": pa.float64()}
    | {"tokens": pa.int64(), "seconds": pa.float64(), "attempt": pa.int64(), "grad_norm": pa.float64()}
    | {"task_losses": pa.map_(pa.string(), pa.float64()), "retry": pa.int64()}
)


@dataclass(frozen=True)
class ValidationPlan:
    """What to validate on during training, how often, and whether to restore the best weights after each stage."""

    data: TaskExamples
    checks_per_stage: int = 1
    keep_best: bool = False
    may_roll_back: bool = False  # whether a stage's initial weights are also a candidate for the best


@dataclass
class TrainerState:
    """The training progress that a checkpoint stores besides its tensors. The field names are stored on disk."""

    stages_done: int = 0
    steps: list[Row] = field(default_factory=list)  # one row of STEP_SCHEMA per optimizer step
    checks: list[Row] = field(default_factory=list)  # validation metrics, one row per validation and task
    best_snapshot: str | None = None  # the name of the checkpoint with the best weights
    best_error: float = inf
    best_loss: float = inf
    best_step: int = 0
    example_losses: list[float] = field(default_factory=list)  # of the current stage, if it has `needs_losses`
    start_losses: list[float] = field(default_factory=list)  # the DivergenceCheck's losses at the stage's start
    stage_snapshots: list[str] = field(default_factory=list)  # the finished stages' checkpoints and outputs

    @property
    def rolled_back(self) -> list[int]:
        """The numbers of the stages that were partly or fully rolled back."""
        return sorted({row["stage"] for row in self.checks if not row["kept"]})

    @property
    def kept_checks(self) -> list[Row]:
        """The validation rows of the weights that training ended with."""
        kept = [row for row in self.checks if row["kept"]]
        return [row for row in kept if row["step"] == kept[-1]["step"]]


@dataclass
class Trainer:
    """Trains a model with AdamW through a sequence of stages, with frozen cores, validation and checkpoints."""

    model: LoadedModel
    hyperparameters: Hyperparameters
    checkpoint_manager: CheckpointManager
    seed: int
    save_every_steps: int
    cores: Mapping[str, CoreMask] = field(default_factory=dict)
    validation: ValidationPlan | None = None
    # Called with the number of each finished stage. May return a directory that must be intact for a resume.
    after_stage: Callable[[int], Path | None] = lambda stage: None
    stop_requested: Callable[[], bool] = lambda: False
    deadline: float = inf
    task_weights: Mapping[str, float] = field(default_factory=dict)
    log_metrics: Callable[[Sequence[Row], Sequence[Row]], None] = lambda steps, checks: None
    checks_divergence: bool = False  # a non-finite loss raises DivergenceError even if this is false
    retry_count: int = 0  # only recorded, in the `retry` column of the step table

    _replay_weight: float = field(default=1.0, init=False)  # of the current stage

    def run(self, stages: Sequence[Stage]) -> TrainerState:
        """Train the model through `stages`, resuming from the latest checkpoint if there is one."""
        self.optimizer = Optimizer(self.model)
        self._attempt = self.checkpoint_manager.register_attempt()
        self._resume_from_checkpoint()
        self._checkpoint_timer = CheckpointTimer(
            self.deadline, sum(weight.numel() for weight in self.model.weights.values())
        )
        self._configure_memory(stages)
        step_counts = [ceil(len(stage.examples) / self.hyperparameters.batch_size) for stage in stages]
        token_count = sum(count_tokens([*stage.examples, *stage.replayed]) for stage in stages)
        self.model.prepare_training(sum(step_counts), token_count)
        runtime = self.model.runtime
        ranks = f"{runtime.world_size} rank{'s' * (runtime.world_size > 1)}"
        log.info(f"{ranks} on {runtime.device.type}, computing in {runtime.dtype}")
        if self.validation and not self.state.checks:
            self._run_validation(0, is_best_candidate=self.validation.may_roll_back)
        self._progress_log = ProgressLog(token_count - sum(row["tokens"] for row in self.state.steps))
        for index in range(self.state.stages_done, len(stages)):
            self._begin_stage(stages, index)
            with self._check_divergence(index + 1, stages[index]):
                self._run_stage(index + 1, stages[index], later_step_count=sum(step_counts[index + 1 :]))
            if directory := self.after_stage(index + 1):
                self.checkpoint_manager.register_directory(f"output-{index + 1}", directory)
                self.state.stage_snapshots.append(f"output-{index + 1}")
            self.state.stages_done += 1
            self.state.example_losses.clear()
        self.log_metrics(self.state.steps, self.state.checks)
        return self.state

    @contextmanager
    def _check_divergence(self, stage_number: int, stage: Stage) -> Iterator[None]:
        """Raise DivergenceError if the stage's final weights, after any rollback, are worse than its initial ones."""
        if not (self.checks_divergence and stage.examples):
            yield
            return
        state = self.state
        check = DivergenceCheck.from_examples(
            stage.examples, self.task_weights, derive_seed(self.seed, "check", stage_number)
        )
        if not state.start_losses:
            state.start_losses = self._measure_losses(check.examples)
        yield
        kept_steps = state.steps[: state.kept_checks[0]["step"]] if state.checks else state.steps
        peak_step_loss = max((row["loss"] for row in kept_steps if row["stage"] == stage_number), default=0)
        check.check_losses(state.start_losses, self._measure_losses(check.examples), peak_step_loss)
        state.start_losses = []

    def _measure_losses(self, examples: Sequence[Example]) -> list[float]:
        """Return each example's mean loss per supervised token."""
        with self.model.fixed_weights():
            losses, tokens, _ = score_examples(self.model, examples)
        return list(map(float, losses / tokens))

    def _run_stage(self, stage_number: int, stage: Stage, later_step_count: int) -> None:
        state, validation_count = self.state, self.validation.checks_per_stage if self.validation else 0
        peak_learning_rate = self.hyperparameters.peak_learning_rate
        self._replay_weight = stage.replay_weight
        batches = enumerate(stage.iter_batches(self.hyperparameters.batch_size, state.example_losses), 1)
        for stage_step, (batch, stage_step_count) in islice(
            batches, sum(row["stage"] == stage_number for row in state.steps), None
        ):
            start_time, step = time.monotonic(), len(state.steps) + 1
            if stage_step == 1:
                self.optimizer.reset_moments()
            learning_rate = peak_learning_rate * self.hyperparameters.get_schedule_factor(stage_step, stage_step_count)
            loss, example_losses, grad_norm = self._train_step(batch, step, stage_step, learning_rate)
            if stage.needs_losses:
                state.example_losses += compress(example_losses, (not example.soft_targets for example in batch))
            row = {
                "stage": stage_number,
                "step": step,
                "loss": loss,
                "learning_rate": learning_rate,
                "tokens": count_tokens(batch),
            }
            row |= {"seconds": time.monotonic() - start_time, "attempt": self._attempt, "grad_norm": grad_norm}
            state.steps.append(
                row | {"task_losses": _compute_task_losses(batch, example_losses), "retry": self.retry_count}
            )
            self._progress_log.log_step(
                step, step + stage_step_count - stage_step + later_step_count, loss, count_tokens(batch)
            )
            # Compare with the number of validations so far instead of using fixed steps, because a HardExampleStage
            # revises its step count as it runs.
            if stage_step * validation_count // stage_step_count > len(
                {row["step"] for row in state.checks if row["stage"] == stage_number}
            ):
                self._run_validation(stage_number, is_best_candidate=True)
            self.log_metrics(state.steps, state.checks)
            self._save_checkpoint_if_due(step)
        self._end_stage(stage_number)

    def _train_step(
        self, batch: Sequence[Example], step: int, stage_step: int, learning_rate: float
    ) -> tuple[float, list[float], float]:
        """Take one optimizer step. Return the batch loss, each example's summed loss, and the gradient norm.

        `step` counts from the start of the job and `stage_step` from the start of the stage, both from 1.
        """
        runtime = self.model.runtime
        torch.manual_seed(derive_seed(self.seed, step, runtime.rank))  # keeps dropout identical after a resume
        try:
            losses = runtime.all_reduce_sum(self.backward(batch))
        except torch.OutOfMemoryError:
            # The launcher retries with smaller micro-batches. Save only if world_size is 1: other ranks would be
            # blocked in a collective.
            if runtime.world_size == 1 and self.state.steps:
                self._save_checkpoint()
            raise
        grad_norm_tensor = self.optimizer.step(
            stage_step, learning_rate, self.hyperparameters.weight_decay, self.hyperparameters.max_grad_norm
        )
        # This is the only host-device synchronization in a step.
        grad_norm, loss, *example_losses = torch.cat([grad_norm_tensor[None], losses]).tolist()
        if not (isfinite(loss) and isfinite(grad_norm)):
            if step == 1:
                raise UserError(
                    "the loss or its gradient is NaN or infinite at step 1, before any update. Check the weights of "
                    "the model that this job starts from, or set `precision: fp32`"
                )
            raise DivergenceError(f"the loss or its gradient became NaN or infinite at step {step}")
        return loss, example_losses, grad_norm

    def backward(self, batch: Sequence[Example]) -> torch.Tensor:
        """Accumulate the gradients of the loss on `batch`, one micro-batch at a time.

        Return this rank's part of the batch loss, followed by its part of each example's summed loss.
        """
        runtime = self.model.runtime
        batch = [Example(*example) for example in batch]  # copy, so that a repeated example has a distinct id()
        example_indices = {id(example): index_in_batch for index_in_batch, example in enumerate(batch)}
        token_weights = copy_to_device(self._compute_token_weights(batch).astype(np.float32), runtime.device)
        totals = torch.zeros(1 + len(batch), device=runtime.device)
        self.model.model_with_loss.train()
        microbatches = self.model.get_local_microbatches(batch, self.memory_plan.microbatch_tokens)
        for index, (microbatch, is_real_batch) in enumerate(microbatches):
            if index:
                self.optimizer.accumulate_gradients()
            if self.memory_plan.stays_unsharded:
                self.model.set_keep_unsharded(keep_unsharded=index + 1 < len(microbatches))
            indices = [example_indices[id(example)] if is_real_batch else 0 for example in microbatch]
            target_counts = [len(example.target_ids) for example in microbatch]
            token_example_indices = copy_to_device(np.repeat(indices, target_counts), runtime.device)
            output = self.model.model_with_loss(microbatch)
            loss = (
                (output.losses + output.router_loss.float()) * token_weights[token_example_indices]
            ).sum() * is_real_batch
            (loss * runtime.world_size).backward()  # cancels the averaging of gradients over ranks
            totals[0] += loss.detach()
            totals[1:].index_add_(0, token_example_indices, output.losses.detach() * is_real_batch)
        return totals

    def _compute_token_weights(self, batch: Sequence[Example]) -> np.ndarray:
        return compute_token_weights(batch, self.task_weights, self.hyperparameters.loss_over, self._replay_weight)

    def _configure_memory(self, stages: Sequence[Stage]) -> None:
        """Plan the micro-batch size, activation checkpointing and FSDP resharding for `stages`, and apply the plan."""
        model, runtime, hf_model = self.model, self.model.runtime, self.model.model_with_loss.model
        load = TrainingMemoryInputs(
            runtime.world_size,
            runtime.dtype.itemsize,
            self.hyperparameters.batch_size,
            max_length=max((stage.max_length for stage in stages), default=0),
            mean_length=sum(count_tokens(s.examples) for s in stages) / max(1, sum(len(s.examples) for s in stages)),
            frozen_element_count=max(
                (sum(self.cores[task].size for task in stage.frozen_tasks) for stage in stages), default=0
            ),
            lora=model.lora,
            can_recompute=hf_model.supports_gradient_checkpointing,
        )
        if runtime.on_gpu:
            self.memory_plan = plan_training(model.dimensions, load, runtime.usable_gpu_bytes, runtime.oom_count)
        else:
            self.memory_plan = plan_training_on_cpu(model.dimensions, load)
        log.debug(self.memory_plan)
        if self.memory_plan.recomputes_activations:
            log.info("enabling activation checkpointing, because the activations do not fit in memory")
            hf_model.activation_checkpointing_enable()
        if self.memory_plan.stays_unsharded:
            model.disable_reshard_after_forward()

    def _make_frozen_offsets_getter(self, stage: Stage) -> Callable[[Block], Array] | None:
        """Return a function from a block to the offsets that `stage` freezes in it, or None if it freezes nothing."""
        cores = [self.cores[task] for task in stage.frozen_tasks]
        return (lambda block: np.concatenate([core.get_offsets(block) for core in cores])) if cores else None

    def _begin_stage(self, stages: Sequence[Stage], index: int) -> None:
        """Freeze the core elements of the `frozen_tasks` of `stages[index]`."""

        def read_mask(block: Block) -> Array:
            assert get_offsets
            mask = np.zeros(block.size, bool)
            mask[get_offsets(block)] = True
            return mask

        get_offsets = self._make_frozen_offsets_getter(stages[index])
        self.optimizer.freeze_elements(self.model.iter_local_shards(read_mask, torch.bool) if get_offsets else ())

    def _run_validation(self, stage_number: int, is_best_candidate: bool) -> None:
        """Record the validation metrics. With `keep_best`, save a candidate's weights if they are the best so far."""
        assert self.validation
        state, step = self.state, len(self.state.steps)
        rows = compute_validation_metrics(self.model, self.validation.data)
        state.checks += [{"stage": stage_number, "step": step, **row, "kept": True} for row in rows]
        error, loss = compute_validation_error(rows), compute_macro_average_loss(rows)
        log.info(f"validation error {error:.4f} and loss {loss:.4f} at step {step}")
        # The error is noisy on few rows. So unless whole stages may be rolled back, weights count as worse only if the
        # loss rose too.
        is_better = error <= state.best_error or (loss <= state.best_loss and not self.validation.may_roll_back)
        if self.validation.keep_best and is_best_candidate and is_better:
            state.best_snapshot, state.best_error, state.best_loss = f"best-{step:09}", error, loss
            state.best_step = step
            self.checkpoint_manager.save_checkpoint(state.best_snapshot, {"weights": self.model.weights}, {})
            self.checkpoint_manager.prune_checkpoints("best", {state.best_snapshot, *self._step_checkpoints.values()})

    def _end_stage(self, stage_number: int) -> None:
        """Restore the best weights if they are not the latest, and mark later validation rows as not kept."""
        state = self.state
        if state.best_snapshot and state.best_step != len(state.steps):
            log.info(f"stage {stage_number} ended worse on validation data; restoring step {state.best_step}")
            self._restore_best_weights(stage_number)
            for row in state.checks:
                row["kept"] = row["kept"] and row["step"] <= state.best_step
        if self.validation and not self.validation.may_roll_back:
            state.best_snapshot, state.best_error, state.best_loss = None, inf, inf

    def _restore_best_weights(self, stage_number: int) -> None:
        self.checkpoint_manager.load_checkpoint(str(self.state.best_snapshot), {"weights": self.model.weights})
        self.model.sync_compute_weights()

    def _get_checkpoint_tensors(self) -> dict[str, Any]:
        return {"weights": self.model.weights, **self.optimizer.moments}

    def _resume_from_checkpoint(self) -> None:
        self.state = TrainerState()
        # Maps each step checkpoint on disk to the best-weights checkpoint that it refers to.
        self._step_checkpoints: dict[str, str | None] = {}
        if latest := self.checkpoint_manager.find_latest_checkpoint(_get_checkpoint_dependencies):
            self.checkpoint_manager.load_checkpoint(latest[0], self._get_checkpoint_tensors(), verify=False)
            self.model.sync_compute_weights()
            self.state = TrainerState(**latest[1])
            self._step_checkpoints = {latest[0]: self.state.best_snapshot}
            log.info(f"resuming after step {len(self.state.steps)}")

    def _save_checkpoint_if_due(self, step: int) -> None:
        """Save a checkpoint if one is due. Then raise JobInterrupted on a stop request or near the deadline."""
        # Signals and clocks differ between ranks, so all-reduce the flags to make the same decision on each.
        flags = torch.tensor([self.stop_requested(), *self._checkpoint_timer.record_step()]).int()
        stop_requested, out_of_time, overdue = self.model.runtime.all_reduce_sum(flags).tolist()
        if stop_requested or out_of_time or overdue or step % self.save_every_steps == 0:
            self._save_checkpoint()
        if stop_requested or out_of_time:
            cause = "stopped" if stop_requested else "stopped ahead of the time limit,"
            raise JobInterrupted(f"{cause} after step {step}. Run again to resume from there.")

    def _save_checkpoint(self) -> None:
        name = get_checkpoint_name(len(self.state.steps))
        if name in self._step_checkpoints:
            return
        # Delete the older step checkpoint before saving, so that at most two are ever on disk.
        self._step_checkpoints = dict([*self._step_checkpoints.items()][-1:])
        self.checkpoint_manager.prune_checkpoints("step", set(self._step_checkpoints))
        with self._checkpoint_timer.time_checkpoint():
            self.checkpoint_manager.save_checkpoint(name, self._get_checkpoint_tensors(), asdict(self.state))
        self._step_checkpoints[name] = self.state.best_snapshot


def _get_checkpoint_dependencies(progress: Progress) -> Iterator[str]:
    """Return the names of the other checkpoints that a resume from `progress` needs."""
    state = TrainerState(**progress)
    return filter(None, [state.best_snapshot, *state.stage_snapshots])


def _compute_task_losses(batch: Sequence[Example], summed_losses: Sequence[float]) -> dict[str, float]:
    """Return each task's mean loss per supervised token in `batch`, which is how validation reports loss."""
    losses, tokens = defaultdict[str, float](float), Counter[str]()
    for example, loss in zip(batch, summed_losses, strict=True):
        losses[example.task] += loss
        tokens[example.task] += len(example.target_ids)
    return {task: losses[task] / tokens[task] for task in sorted(tokens)}
