"""Records the inputs and outputs of a decoder layer's linear layers, for one batch in one model."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from torch import Tensor

from cpift.merging.layerwise.layer_runner import HiddenStates, LayerRunner
from cpift.merging.layerwise.layer_weights import Weights
from cpift.merging.layerwise.matmul_tracing import MatmulCall, MatmulTracer


class _StopForward(Exception):
    """Aborts a decoder layer's forward pass once the last matmul of interest is recorded."""


@dataclass
class LayerActivations:
    """The activations recorded so far, by weight name. Later passes skip the matmuls of recorded outputs."""

    runner: LayerRunner
    layer_index: int
    layer_input: HiddenStates
    inputs: dict[str, Tensor] = field(default_factory=dict)
    outputs: dict[str, Tensor] = field(default_factory=dict)
    layer_output: HiddenStates | None = None

    def record_activations(
        self, weights: Weights, input_names: Collection[str], output_names: Collection[str], to_end: bool = False
    ) -> None:
        """Run the layer until the named dense layers' inputs and outputs are recorded, or with `to_end` to its end."""

        def is_complete() -> bool:
            has_names = self.inputs.keys() >= set(input_names) and self.outputs.keys() >= set(output_names)
            return has_names and not (to_end and self.layer_output is None)

        def record_call(call: MatmulCall) -> Tensor:
            if call.name in input_names:
                self.inputs[call.name] = call.inputs.clone()
            if call.name in output_names and call.name not in self.outputs:
                self.outputs[call.name] = call.outputs
            if is_complete():
                raise _StopForward
            # The decoder layer may modify its copy in place.
            return self.outputs[call.name].clone() if call.name in self.outputs else call.outputs

        if not is_complete():
            tracer = MatmulTracer(
                {name: weights[name] for name in (*input_names, *output_names, *self.outputs)}, record_call
            )
            with suppress(_StopForward):
                self.layer_output = self.runner.run_layer(self.layer_index, weights, self.layer_input, tracer)

    def compute_layer_output(self, weights: Weights) -> HiddenStates:
        self.record_activations(weights, (), (), to_end=True)
        assert self.layer_output
        return self.layer_output

    def record_expert_calls(self, weights: Weights, name: str) -> Sequence[MatmulCall]:
        """Run the layer, and return every call of the expert matrices `name`."""
        calls = []

        def record_call(call: MatmulCall) -> Tensor:
            calls.append(call)
            return call.outputs

        self.runner.run_layer(
            self.layer_index, weights, self.layer_input, MatmulTracer({name: weights[name]}, record_call)
        )
        return calls

    def discard_activations(self, kept_outputs: Collection[str] = ()) -> None:
        self.inputs, self.layer_output = {}, None
        self.outputs = {name: values for name, values in self.outputs.items() if name in kept_outputs}
