"""Calibrated merging: fit each linear layer so that the fused model reproduces each probe's activations on its task.

Each calibration batch passes through both its task's probe and the partly fitted fused model. A linear layer is fitted
by ridge regression from its inputs in the fused model to its outputs in the probe. A residual projection (a linear
layer whose output is added directly to the residual stream) targets the probe's whole residual stream instead, which
also corrects the error accumulated in earlier layers.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from cpift.config.retention import RETENTION_TASK
from cpift.merging.layerwise.base import LayerwiseMerge, apply_solution
from cpift.merging.layerwise.calibration_data import CalibrationBatch, make_batches
from cpift.merging.layerwise.layer_activations import LayerActivations
from cpift.merging.layerwise.layer_runner import HiddenStates
from cpift.merging.layerwise.layer_weights import Weights
from cpift.merging.layerwise.linear_discovery import LinearLayerInfo
from cpift.merging.layerwise.ridge_solver import RidgeProblem
from cpift.resources.constants import CPU_WORKING_BYTES
from cpift.resources.memory import estimate_reused_activation_bytes, get_inference_token_limit

RIDGE = 0.1
# Higher, because a tied head is also the input embedding, and the decoder layers must compensate for changing it.
TIED_HEAD_RIDGE = 1.0
UNSEEN_TOKEN_COUNT = 0.02  # pseudocount, so that the embedding of a token that no task uses is the probes' mean
BASE_UNSEEN_TOKEN_COUNT = 0.5  # with retention, such an embedding stays near the base model's instead
_CPU_BATCH_TOKENS = 1024


@dataclass
class _BatchStates:
    """One batch's activations in its task's probe and in the fused model. A layer's input stays on the CPU."""

    batch: CalibrationBatch
    probe: LayerActivations
    fused: LayerActivations


class CalibratedMerge(LayerwiseMerge):
    _batch_states: dict[str, list[_BatchStates]]

    def compute_token_weights(self, task: str, name: str, probe_embedding: Tensor) -> Tensor:
        """Weight each embedding row by how often its token is an input or a target in the examples of `task`."""
        tokens = [ids for example in self.examples[task] for ids in (example.input_ids[:-1], example.target_ids)]
        counts = np.bincount(np.concatenate(tokens), minlength=len(probe_embedding)) + (
            BASE_UNSEEN_TOKEN_COUNT if task == RETENTION_TASK else UNSEEN_TOKEN_COUNT
        )
        return torch.tensor(self.task_weights[task] * counts[:, None]).to(probe_embedding)

    def prepare_inputs(self, non_layer_weights: Weights) -> None:
        """Batch the examples, fit a tied output head, and embed each batch with its probe and the fused model."""
        token_budget = (
            get_inference_token_limit(self.runtime.oom_count) // 2 if self.runtime.on_gpu else _CPU_BATCH_TOKENS
        )
        self._batch_states = {}
        batches = {task: make_batches(self.examples[task], token_budget) for task in self.probes}
        token_count = sum(batch.input_ids.numel() for task_batches in batches.values() for batch in task_batches)
        # On a GPU, computing activations again is faster than copying them to the host and back.
        self._has_memory_for_activations = not self.runtime.on_gpu and (
            estimate_reused_activation_bytes(self.dimensions, token_count) <= CPU_WORKING_BYTES
        )
        if self.tied_head:
            self._fit_tied_head(self.tied_head, batches, non_layer_weights)
        for task in self.probes:
            models = self._get_probe_forward_weights(task, -1), self.shared_weights
            self._batch_states[task] = [
                _BatchStates(
                    batch,
                    *(
                        self._begin_layer(0, batch, self.runner.embed_tokens(model, batch.input_ids))
                        for model in models
                    ),
                )
                for batch in batches[task]
            ]
            del models  # Each `del` in this class frees one probe's tensors before the next probe's are loaded.

    def _begin_layer(self, layer_index: int, batch: CalibrationBatch, layer_input: HiddenStates) -> LayerActivations:
        if layer_index == len(self.layer_weights) - 1:  # the logits of prompt tokens are unused, and would be costly
            layer_input = layer_input.to("cpu").select_tokens(batch.answer_indices)
        return LayerActivations(self.runner, layer_index, layer_input.to("cpu"))

    def _fit_tied_head(
        self, head: LinearLayerInfo, batches: Mapping[str, Sequence[CalibrationBatch]], non_layer_weights: Weights
    ) -> None:
        """Fit an output head that is tied to the embedding, on each probe's final hidden states.

        The decoder layers depend on the embedding, so the head must be fitted before the fused hidden states exist.
        Averaging is not enough: training lowers the logit of every token that a task never outputs, so that task's core
        covers much of the rows that other tasks need.
        """
        name, problem = head.name, RidgeProblem.for_matrix(non_layer_weights[head.name])
        for task, task_weight in self.task_weights.items():
            probe_non_layer = self._get_probe_forward_weights(task, -1)
            batch_states = [
                self.runner.embed_tokens(probe_non_layer, batch.input_ids).to("cpu") for batch in batches[task]
            ]
            for layer_index in range(len(self.layer_weights) - 1):
                probe = probe_non_layer | self.read_constants(layer_index) | self.get_probe_weights(task, layer_index)
                batch_states = [self.runner.run_layer(layer_index, probe, states).to("cpu") for states in batch_states]
            gram = non_layer_weights[name].new_zeros(2 * [non_layer_weights[name].shape[1]])
            for batch, states in zip(batches[task], batch_states, strict=True):
                head_activations = self._begin_layer(len(self.layer_weights) - 1, batch, states)
                head_activations.record_activations(probe_non_layer, [name], ())
                inputs = _flatten_tokens(head_activations.inputs[name]).float()
                gram += inputs.T @ (inputs * batch.answer_weights.to(inputs)[:, None])
            problem.add_covariance(task_weight * gram, probe_non_layer[name].sub_(non_layer_weights[name]))
            del probe_non_layer, probe
        apply_solution(
            problem, [head], 0, non_layer_weights, self.read_frozen_masks(self.layer_weights[-1]), TIED_HEAD_RIDGE
        )

    def _get_probe_forward_weights(self, task: str, layer_index: int) -> Weights:
        """Return `shared_weights`, overridden by one layer of the probe of `task`."""
        return self.shared_weights | self.get_probe_weights(task, layer_index)

    def fit_layer(
        self, layer_index: int, groups: Sequence[Sequence[LinearLayerInfo]], fused: Weights, frozen_masks: Weights
    ) -> None:
        is_head, dense_groups = (
            layer_index == len(self.layer_weights) - 1,
            [group for group in groups if group[0].is_dense],
        )
        # For these groups the probe's input is recorded instead of its outputs, which are larger.
        widening_names = [group[0].name for group in dense_groups if not is_head and _is_widening(group, fused)]
        self._fitted_names: list[str] = []
        self._reuses_activations = not is_head and self._has_memory_for_activations
        if self._reuses_activations:
            output_names = [
                linear.name for group in dense_groups if group[0].name not in widening_names for linear in group
            ]
            for task, task_states in self._batch_states.items():
                probe = self._get_probe_forward_weights(task, layer_index)
                for states in task_states:
                    states.probe.record_activations(probe, widening_names, output_names, to_end=True)
                del probe
        residual_projections: list[LinearLayerInfo] = []
        for group in groups:
            residual_projections += [linear for linear in group if linear.residual_scale]
            if not group[0].is_dense:
                problems = self._build_expert_problems(layer_index, group[0], fused)
            elif group[0].name in widening_names:
                problems = [self._build_widening_problem(layer_index, group, fused)]
            else:
                projections = residual_projections if group[0].residual_scale else []
                problems = [self._build_dense_problem(layer_index, group, projections, fused)]
            for expert, problem in enumerate(problems):
                apply_solution(problem, group, expert, fused, frozen_masks, RIDGE)
            if self._reuses_activations and group[0].is_dense:
                self._fitted_names += [linear.name for linear in group]

    def _iter_recorded_batches(
        self, task: str, probe: Weights, fused: Weights, input_name: str, output_names: Sequence[str]
    ) -> Iterator[_BatchStates]:
        """Yield each batch of `task` with the input `input_name` and the outputs `output_names` recorded.

        The probe's input is recorded only if there are no `output_names`.
        """
        for states in self._batch_states[task]:
            states.probe.record_activations(probe, () if output_names else [input_name], output_names)
            states.fused.record_activations(
                self.shared_weights | fused, [input_name], [*self._fitted_names, *output_names]
            )
            yield states
            states.fused.discard_activations(kept_outputs=self._fitted_names)
            if not self._reuses_activations:
                states.probe.discard_activations()

    def _build_widening_problem(
        self, layer_index: int, group: Sequence[LinearLayerInfo], fused: Weights
    ) -> RidgeProblem:
        """Build the regression problem for a `group` with more outputs than inputs, without computing the outputs.

        With the probe's weights P and input p, the fused weights F and input x, and their biases' difference b, the
        residual is P·(p − x) + b + (P − F)·x. So only the moments of p − x and of x are accumulated.
        """
        name, device, dtype = group[0].name, self.runtime.device, self.runtime.dtype
        shapes = [linear.get_matrices(fused).shape for linear in group]
        input_size = shapes[0][2]
        problem = RidgeProblem(sum(shape[1] for shape in shapes), input_size, device)
        for task, task_weight in self.task_weights.items():
            probe, moments = (
                self._get_probe_forward_weights(task, layer_index),
                RidgeProblem(input_size + 1, input_size, device),
            )
            for states in self._iter_recorded_batches(task, probe, fused, name, ()):
                inputs = _flatten_tokens(states.fused.inputs[name])
                differences = (_flatten_tokens(states.probe.inputs[name]) - inputs).to(dtype)
                # The column of ones yields the mean input, which the bias multiplies.
                moments.add_samples(
                    inputs, pad(differences, (0, 1), value=1), task_weight * states.batch.weights.to(device)
                )
            problem.add_input_moments(
                moments,
                (
                    (
                        linear.get_matrices(probe)[0],
                        linear.get_matrices(fused)[0],
                        _subtract_biases(linear, probe, fused),
                    )
                    for linear in group
                ),
            )
            del probe
        return problem

    def _build_dense_problem(
        self,
        layer_index: int,
        group: Sequence[LinearLayerInfo],
        residual_projections: Sequence[LinearLayerInfo],
        fused: Weights,
    ) -> RidgeProblem:
        """Build the regression problem for a `group` of dense linear layers that share one input.

        If the group is a residual projection, `residual_projections` lists those of the decoder layer up to and
        including it, and the target is the probe's residual stream. Otherwise it is empty, and the target is the
        probe's output.
        """
        shapes = [linear.get_matrices(fused).shape for linear in group]
        problem = RidgeProblem(sum(shape[1] for shape in shapes), shapes[0][2], self.runtime.device)
        names, is_head = (
            [linear.name for linear in residual_projections or group],
            layer_index == len(self.layer_weights) - 1,
        )
        for task, task_weight in self.task_weights.items():
            probe = self._get_probe_forward_weights(task, layer_index)
            for states in self._iter_recorded_batches(task, probe, fused, names[-1], names):
                token_weights = states.batch.answer_weights if is_head else states.batch.weights
                token_weights = task_weight * token_weights.to(self.runtime.device)
                if residual_projections:
                    target = _compute_residual_stream(states.probe, residual_projections)
                    residuals = (target - _compute_residual_stream(states.fused, residual_projections)) / group[
                        0
                    ].residual_scale
                    # Later layers normalize the residual stream, so minimize each token's relative error.
                    token_weights = token_weights / _compute_mean_square(target)
                else:
                    residuals = torch.cat(
                        [_flatten_tokens(states.probe.outputs[name] - states.fused.outputs[name]) for name in names], 1
                    )
                problem.add_samples(
                    _flatten_tokens(states.fused.inputs[names[-1]]), residuals.to(self.runtime.dtype), token_weights
                )
                del residuals
            del probe
        return problem

    def _build_expert_problems(self, layer_index: int, linear: LinearLayerInfo, fused: Weights) -> list[RidgeProblem]:
        """Build one regression problem for each expert matrix of `linear`.

        The probe and the fused model route tokens differently, so the target is the probe's expert applied to the fused
        model's inputs.
        """
        device, dtype = self.runtime.device, self.runtime.dtype
        problems = [RidgeProblem.for_matrix(matrix) for matrix in linear.get_matrices(fused)]
        for task, task_states in self._batch_states.items():
            weight_differences = (
                linear.get_matrices(self.get_probe_weights(task, layer_index)) - linear.get_matrices(fused)
            ).to(dtype)
            for states in task_states:
                token_weights = self.task_weights[task] * states.batch.weights.to(device)
                for call in states.fused.record_expert_calls(self.shared_weights | fused, linear.name):
                    inputs = _flatten_tokens(call.inputs)
                    sample_weights = (
                        token_weights.mean().expand(len(inputs))
                        if call.token_indices is None
                        else token_weights[call.token_indices]
                    )
                    problems[call.expert].add_samples(
                        inputs, inputs.to(dtype) @ weight_differences[call.expert].T, sample_weights
                    )
        return problems

    def propagate_layer(self, layer_index: int, fused: Weights) -> Mapping[str, float]:
        """Advance all batches through a fitted decoder layer, and return each task's distance from its probe.

        The distance is the weighted root mean square, over tokens, of ‖fused − probe‖ / ‖probe‖ in the residual stream.
        """
        distances = {}
        for task, task_states in self._batch_states.items():
            is_recorded, mean_error = all(states.probe.layer_output for states in task_states), 0.0
            probe = {} if is_recorded else self._get_probe_forward_weights(task, layer_index)
            for states in task_states:
                probe_output = states.probe.layer_output or states.probe.compute_layer_output(probe)
                fused_output = states.fused.compute_layer_output(self.shared_weights | fused)
                relative_errors = (fused_output.hidden - probe_output.hidden).float().square().mean(
                    -1
                ).flatten() / _compute_mean_square(probe_output.hidden)
                mean_error += float(
                    relative_errors.view(-1, len(states.batch.weights)).mean(0).cpu() @ states.batch.weights
                )
                states.probe, states.fused = (
                    self._begin_layer(layer_index + 1, states.batch, output) for output in (probe_output, fused_output)
                )
            distances[task] = mean_error**0.5
        return distances


def _is_widening(group: Sequence[LinearLayerInfo], weights: Weights) -> bool:
    """Return whether `group` has more outputs than inputs, and its target is its output, not the residual stream."""
    shapes = [linear.get_matrices(weights).shape for linear in group]
    return not group[0].residual_scale and sum(shape[1] for shape in shapes) > shapes[0][2]


def _subtract_biases(linear: LinearLayerInfo, probe: Weights, fused: Weights) -> Tensor | None:
    name = linear.name.removesuffix("weight") + "bias"
    return probe[name] - fused[name] if name in fused else None


def _compute_residual_stream(activations: LayerActivations, residual_projections: Sequence[LinearLayerInfo]) -> Tensor:
    """Return the fp32 residual stream: the layer's input plus the scaled outputs of `residual_projections`."""
    outputs = [_flatten_tokens(activations.outputs[linear.name]) for linear in residual_projections]
    stream = _flatten_tokens(activations.layer_input.hidden).to(outputs[0].device, torch.float32)
    for linear, output in zip(residual_projections, outputs, strict=True):
        stream = stream.add(output, alpha=linear.residual_scale)
    return stream


def _flatten_tokens(values: Tensor) -> Tensor:
    """Reshape `values` to (tokens, features)."""
    return values.reshape(-1, values.shape[-1])


def _compute_mean_square(hidden_states: Tensor) -> Tensor:
    """Return each token's mean square, clamped above zero because a padding token's hidden state may be all zeros."""
    return _flatten_tokens(hidden_states).float().square().mean(-1).clamp_min(1e-12)
