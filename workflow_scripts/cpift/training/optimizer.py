"""AdamW on fp32 master weights, with element-wise freezing."""

from collections.abc import Iterable, Mapping

import torch

from cpift.models.model import LoadedModel, get_local_shard
from cpift.training.adamw import FusedAdamW, NumbaAdamW, ParameterState, StepOptions


class Optimizer:
    def __init__(self, model: LoadedModel) -> None:
        self._model = model
        # "first" and "second" are AdamW's exp_avg and exp_avg_sq. Checkpoints store them under these keys.
        self.moments = {
            kind: {name: torch.zeros_like(weight) for name, weight in model.weights.items()}
            for kind in ("first", "second")
        }
        self._fp32_gradients: dict[str, torch.Tensor] = {}
        states = {name: self._build_parameter_state(name) for name in model.weights}
        self._update = NumbaAdamW(states) if model.runtime.uses_cpu_kernels else FusedAdamW(states)

    def _build_parameter_state(self, name: str) -> ParameterState:
        tensor_sets: list[Mapping[str, torch.Tensor]] = [
            self._model.weights,
            *self.moments.values(),
            self._model.parameters,
        ]
        weight, exp_avg, exp_avg_sq, compute_weight = (
            get_local_shard(tensors[name]).view(-1) for tensors in tensor_sets
        )
        has_weight_decay = self._model.weights[name].ndim > 1  # excludes norms and biases
        if compute_weight.dtype == weight.dtype:
            compute_weight = compute_weight[:0]
        return ParameterState(weight, exp_avg, exp_avg_sq, compute_weight, has_weight_decay)

    def reset_moments(self) -> None:
        for moments in self.moments.values():
            for moment in moments.values():
                get_local_shard(moment).zero_()

    def freeze_elements(self, masks: Iterable[tuple[str, torch.Tensor]]) -> None:
        """Freeze the elements where `masks` is true at their current values, and unfreeze all others."""
        self._update.freeze_elements(masks)

    def accumulate_gradients(self) -> None:
        """Move bf16 gradients into fp32 accumulators, to avoid rounding errors. Call this between micro-batches."""
        for name, parameter in self._model.parameters.items():
            if parameter.grad is not None and parameter.dtype != torch.float32:
                accumulated = self._fp32_gradients.get(name)
                self._fp32_gradients[name] = (
                    parameter.grad.float() if accumulated is None else accumulated.add_(parameter.grad)
                )
                parameter.grad = None

    def _pop_gradients(self) -> dict[str, torch.Tensor]:
        """Return this rank's flattened gradients by parameter name, and clear them from the model."""
        if self._fp32_gradients:
            self.accumulate_gradients()
        gradients, self._fp32_gradients = self._fp32_gradients, {}
        for name, parameter in self._model.parameters.items():
            if parameter.grad is not None:
                gradients[name], parameter.grad = get_local_shard(parameter.grad), None
        return {name: gradient.flatten() for name, gradient in gradients.items() if gradient.numel()}

    def _average_over_ranks(self, gradients: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """All-reduce `gradients` to their mean, for a model that is replicated on every rank instead of sharded."""
        runtime, weights = self._model.runtime, self._model.weights
        local_gradients = [
            gradients[name].float() if name in gradients else weight.new_zeros(weight.numel())
            for name, weight in weights.items()
        ]
        mean = runtime.all_reduce_sum(torch.cat(local_gradients)).div_(runtime.world_size)
        return dict(zip(weights, mean.split(list(map(len, local_gradients))), strict=True))

    @torch.no_grad()
    def step(self, step_number: int, learning_rate: float, weight_decay: float, max_grad_norm: float) -> torch.Tensor:
        """Take step `step_number` (from 1) of a stage, and return the gradient norm before clipping."""
        gradients = self._pop_gradients()
        if self._model.is_sharded:
            norm = self._model.runtime.all_reduce_sum(self._update.compute_squared_norm(gradients)).sqrt()
        else:
            gradients = self._average_over_ranks(gradients) if self._model.runtime.is_distributed else gradients
            norm = self._update.compute_squared_norm(gradients).sqrt()
        self._update.apply_update(
            gradients, StepOptions(step_number, learning_rate, weight_decay, (norm / max_grad_norm).clamp(min=1))
        )
        return norm
