"""The training loop for LoRA. Each stage trains a new adapter, because each has a different frozen mask."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch

from cpift.models.lora.model import LoraModel
from cpift.training.sampling import Stage
from cpift.training.trainer import Trainer, TrainerState
from cpift.utils.seeding import derive_seed


@dataclass
class LoraTrainer(Trainer):
    model: LoraModel
    _merged_stage_count: int = field(default=0, init=False)

    def run(self, stages: Sequence[Stage]) -> TrainerState:
        self.model.add_untrained_tokens(example for stage in stages for example in stage.examples)
        return super().run(stages)

    def _begin_stage(self, stages: Sequence[Stage], index: int) -> None:
        """Merge the earlier stages' adapters, and initialize a new adapter unless this stage is being resumed."""
        unmerged_indices = range(self._merged_stage_count, index)
        self.model.merge_adapters(
            [
                (self._load_stage_adapter(stage + 1), self._make_frozen_offsets_getter(stages[stage]))
                for stage in unmerged_indices
            ]
        )
        self._merged_stage_count, self._has_later_stage = index, index + 1 < len(stages)
        self.model.freeze_elements(self._make_frozen_offsets_getter(stages[index]))
        if not any(row["stage"] == index + 1 for row in self.state.steps):
            self.model.reinitialize_adapter(derive_seed(self.seed, "adapter", index))

    def _load_stage_adapter(self, stage_number: int) -> Mapping[str, torch.Tensor]:
        weights = {name: torch.empty_like(weight, device="cpu") for name, weight in self.model.weights.items()}
        self.checkpoint_manager.load_checkpoint(f"stage-{stage_number}", {"weights": weights})
        return weights

    def _restore_best_weights(self, stage_number: int) -> None:
        if any(row["stage"] == stage_number and row["step"] <= self.state.best_step for row in self.state.steps):
            super()._restore_best_weights(stage_number)
        else:
            # The best checkpoint is an earlier stage's adapter, which is already merged, so discard this stage's.
            self.model.reinitialize_adapter(self.seed)

    def _end_stage(self, stage_number: int) -> None:
        super()._end_stage(stage_number)
        if self._has_later_stage:
            self.checkpoint_manager.save_checkpoint(f"stage-{stage_number}", {"weights": self.model.weights}, {})
            self.state.stage_snapshots.append(f"stage-{stage_number}")
