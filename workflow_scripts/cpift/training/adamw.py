"""AdamW updates with element-wise freezing: a Numba implementation for CPUs, and one on torch's fused kernel."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw

lazy from cpift.models.backends.cpu import adamw as kernels  # a GPU job should not import numba

_BETAS, _EPSILON = (0.9, 0.999), 1e-8
# Gradients are cast to fp32 a bucket at a time, to bound the memory that this takes.
_BUCKET_ELEMENTS = 1 << 27


class ParameterState(NamedTuple):
    """This rank's shard of one parameter and of its AdamW moments, flattened."""

    weight: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    compute_weight: Tensor  # the copy that the forward pass uses; empty if it uses `weight` itself
    has_weight_decay: bool


class StepOptions(NamedTuple):
    step_number: int  # from 1, for bias correction
    learning_rate: float
    weight_decay: float
    gradient_divisor: Tensor  # gradients are divided by this, to clip their norm


def _to_fp32(tensors: list[Tensor]) -> list[Tensor]:
    """Cast flat `tensors` to fp32 in a few kernel launches. For hundreds of small LoRA tensors, launches dominate."""
    if all(tensor.dtype == torch.float32 for tensor in tensors):
        return tensors
    sizes = [tensor.numel() for tensor in tensors]
    copies = list(tensors[0].new_empty(sum(sizes), dtype=torch.float32).split(sizes))
    torch._foreach_copy_(copies, tensors)
    return copies


class NumbaAdamW:
    """Updates parameters with a CPU kernel that skips frozen elements."""

    def __init__(self, states: Mapping[str, ParameterState]) -> None:
        self._states, self._kernels = states, kernels
        self.freeze_elements(())

    def freeze_elements(self, masks: Iterable[tuple[str, Tensor]]) -> None:
        self._frozen = dict.fromkeys(self._states, torch.empty(0, dtype=torch.bool))
        self._frozen |= {name: mask.flatten().clone() for name, mask in masks}

    def compute_squared_norm(self, gradients: Mapping[str, Tensor]) -> Tensor:
        squares = (
            self._kernels.compute_squared_norm(gradient, self._frozen[name]) for name, gradient in gradients.items()
        )
        return torch.tensor(sum(squares), dtype=torch.float32)

    def apply_update(self, gradients: dict[str, Tensor], options: StepOptions) -> None:
        bias_correction1, bias_correction2 = (1 / (1 - beta**options.step_number) for beta in _BETAS)
        clip_factor = 1 / options.gradient_divisor.item()
        for name, gradient in gradients.items():
            weight, exp_avg, exp_avg_sq, compute_weight, has_weight_decay = self._states[name]
            decay_factor = 1.0 - options.learning_rate * options.weight_decay * has_weight_decay
            step_size = options.learning_rate * bias_correction1
            factors = clip_factor, *_BETAS, _EPSILON, decay_factor, step_size, bias_correction2
            self._kernels.apply_update(
                weight, gradient, exp_avg, exp_avg_sq, self._frozen[name], compute_weight, factors
            )


class FusedAdamW:
    """Updates parameters with torch's fused AdamW, and then restores the frozen elements' values."""

    def __init__(self, states: Mapping[str, ParameterState]) -> None:
        self._states, self._device = states, next(iter(states.values())).weight.device
        self.freeze_elements(())

    def freeze_elements(self, masks: Iterable[tuple[str, Tensor]]) -> None:
        self._frozen: dict[str, tuple[Tensor, Tensor]] = {}
        for name, mask in masks:
            index = mask.flatten().nonzero().squeeze(1).to(self._device)
            if len(index):
                self._frozen[name] = index, self._states[name].weight[index]

    def compute_squared_norm(self, gradients: Mapping[str, Tensor]) -> Tensor:
        """Zero the frozen elements of `gradients` in place, and return the squared L2 norm of all gradients."""
        for name in self._frozen.keys() & gradients.keys():
            gradients[name].index_fill_(0, self._frozen[name][0], 0)
        if not gradients:
            return torch.zeros((), device=self._device)
        return torch.stack(torch._foreach_norm(list(gradients.values()), dtype=torch.float32)).square().sum()

    def apply_update(self, gradients: dict[str, Tensor], options: StepOptions) -> None:
        for has_weight_decay in (True, False):
            for names in self._iter_buckets(
                [name for name in gradients if self._states[name].has_weight_decay == has_weight_decay]
            ):
                weights, exp_avg, exp_avg_sq, compute_weights, _ = map(
                    list, zip(*(self._states[name] for name in names), strict=True)
                )
                step_counts = list(torch.full((len(names),), options.step_number - 1.0, device=self._device))
                adamw(
                    weights, _to_fp32([gradients.pop(name) for name in names]), exp_avg, exp_avg_sq, [], step_counts,
                    fused=True, grad_scale=options.gradient_divisor, amsgrad=False, beta1=_BETAS[0], beta2=_BETAS[1],
                    lr=options.learning_rate, weight_decay=options.weight_decay * has_weight_decay, eps=_EPSILON,
                    maximize=False,
                )  # fmt: skip
                for name in self._frozen.keys() & names:
                    self._states[name].weight.index_copy_(0, *self._frozen[name])
                if pairs := [
                    (copy, weight) for copy, weight in zip(compute_weights, weights, strict=True) if copy.numel()
                ]:
                    torch._foreach_copy_([copy for copy, _ in pairs], [weight for _, weight in pairs])

    def _iter_buckets(self, names: list[str]) -> Iterator[list[str]]:
        bucket, element_count = [], 0
        for name in names:
            bucket.append(name)
            element_count += self._states[name].weight.numel()
            if element_count >= _BUCKET_ELEMENTS or name == names[-1]:
                yield bucket
                bucket, element_count = [], 0
