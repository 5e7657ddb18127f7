"""Finds a decoder layer's linear layers, and which of them are residual projections, by tracing forward passes."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from cpift.merging.layerwise.layer_runner import HiddenStates
from cpift.merging.layerwise.layer_weights import Weights
from cpift.merging.layerwise.matmul_tracing import MatmulCall, MatmulTracer

_LINEARITY_TOLERANCE = 0.02  # relative error; large enough for bf16 rounding

TraceLayer = Callable[[MatmulTracer], HiddenStates]  # runs the decoder layer on one small batch, under the tracer


@dataclass(frozen=True)
class LinearLayerInfo:
    name: str
    transposed: bool  # stored as (inputs, outputs)
    is_dense: bool  # True if it processes every token once, in order. An expert processes only the tokens routed to it.
    # The factor by which its output is added to the residual stream; 0 if it is not added directly.
    residual_scale: float

    def get_matrices(self, weights: Weights) -> Tensor:
        """Return this layer in `weights` as a view of shape (experts, outputs, inputs), with 1 expert if dense."""
        stack = weights[self.name].view(-1, *weights[self.name].shape[-2:])
        return stack.mT if self.transposed else stack


def find_linear_layers(trace_layer: TraceLayer, weights: Weights) -> list[list[LinearLayerInfo]]:
    """Return the linear layers among `weights` in execution order.

    Layers that share one input, such as the query, key and value projections, form one group.
    """
    calls: list[MatmulCall] = []

    def record_call(call: MatmulCall) -> Tensor:
        calls.append(call)
        return call.outputs

    layer_output = trace_layer(MatmulTracer(weights, record_call))
    call_counts = Counter(call.name for call in calls)
    baseline_output, _ = _run_with_random_linear_outputs(trace_layer, weights, doubled_name=None)
    groups: list[list[LinearLayerInfo]] = []
    shared_input = None
    for name in call_counts:
        first_call = next(call for call in calls if call.name == name)
        is_dense = (
            call_counts[name] == 1
            and weights[name].ndim == 2
            and first_call.inputs.shape[:-1].numel() == layer_output.input_ids.numel()
        )
        may_be_residual_projection = is_dense and first_call.outputs.numel() == layer_output.hidden.numel()
        residual_scale = (
            _measure_residual_scale(trace_layer, weights, name, baseline_output) if may_be_residual_projection else 0.0
        )
        can_be_grouped = is_dense and not residual_scale
        if not (can_be_grouped and first_call.inputs is shared_input):
            groups.append([])
        groups[-1].append(LinearLayerInfo(name, first_call.transposed, is_dense, residual_scale))
        shared_input = first_call.inputs if can_be_grouped else None
    return groups


def _measure_residual_scale(trace_layer: TraceLayer, weights: Weights, name: str, baseline_output: Tensor) -> float:
    """Return the factor by which the output of the linear layer `name` is added to the residual stream.

    Doubles that output while all other linear layers' outputs stay fixed. Returns 0 unless the decoder layer's output
    changes proportionally.
    """
    perturbed_output, noise = _run_with_random_linear_outputs(trace_layer, weights, doubled_name=name)
    output_change, perturbation = (perturbed_output - baseline_output).flatten(), noise[name].flatten().float()
    residual_scale = output_change @ perturbation / (perturbation @ perturbation)
    return (
        float(residual_scale)
        if (output_change - residual_scale * perturbation).norm() < _LINEARITY_TOLERANCE * output_change.norm()
        else 0.0
    )


def _run_with_random_linear_outputs(
    trace_layer: TraceLayer, weights: Weights, doubled_name: str | None
) -> tuple[Tensor, dict[str, Tensor]]:
    """Run the decoder layer with each linear layer's output replaced by seeded noise, doubled for `doubled_name`.

    Return the decoder layer's output, and the noise before doubling by weight name.
    """
    generator, noise = torch.Generator().manual_seed(0), {}

    def replace_with_noise(call: MatmulCall) -> Tensor:
        noise[call.name] = torch.randn(call.outputs.shape, generator=generator).to(call.outputs)
        return noise[call.name] * (2 if call.name == doubled_name else 1)

    return trace_layer(MatmulTracer(weights, replace_with_noise)).hidden.float(), noise
