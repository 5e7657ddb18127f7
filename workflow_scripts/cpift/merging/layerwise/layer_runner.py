"""Runs one decoder layer of a model whose other decoder layers have no weights in memory.

The model's forward pass is called, so that it builds attention masks and position embeddings for any architecture.
Earlier layers are patched to return their cached output, and the pass is aborted after the requested layer.
"""

from collections import defaultdict
from collections.abc import Callable, MutableMapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.func import functional_call
from torch.utils._pytree import tree_map_only
from transformers import PreTrainedModel

from cpift.merging.layerwise.layer_weights import Weights
from cpift.models.meta_init import get_decoder_layers, has_router_loss, move_buffers
from cpift.models.runtime import Runtime


@dataclass(frozen=True)
class HiddenStates:
    """A batch and its activations between two decoder layers."""

    input_ids: Tensor
    output: Any  # the last layer's return value: the hidden states, or a tuple that starts with them
    # The entries that earlier layers added to dict arguments for later layers, by argument name.
    shared_state: dict[str, dict[Any, Any]] = field(default_factory=dict)

    @property
    def hidden(self) -> Tensor:
        return self.output if isinstance(self.output, Tensor) else self.output[0]

    def select_tokens(self, token_indices: Tensor) -> HiddenStates:
        """Return the tokens at the flattened `token_indices`, each as a sequence of length 1.

        This is valid as input to the output head, which processes each token independently.
        """

        def select_positions(values: Tensor) -> Tensor:
            return values.flatten(-3, -2)[..., token_indices, None, :] if values.shape == self.hidden.shape else values

        return HiddenStates(
            self.input_ids.flatten()[token_indices, None], tree_map_only(Tensor, select_positions, self.output)
        )

    def to(self, device: torch.device | str) -> HiddenStates:
        return HiddenStates(
            *tree_map_only(Tensor, lambda values: values.to(device), (self.input_ids, self.output, self.shared_state))
        )


class _StopForward(Exception):
    """Aborts a forward pass, and carries the hidden states computed so far."""

    def __init__(self, states: HiddenStates) -> None:
        self.states = states


class LayerRunner:
    """Runs single layers of `model`, which it modifies. The index after the last decoder layer runs the output head."""

    def __init__(self, model: PreTrainedModel, runtime: Runtime) -> None:
        self._model, self._runtime = model, runtime
        self._layers = get_decoder_layers(model)
        self._original_forwards = [layer.forward for layer in self._layers]
        self._parameters = dict(model.named_parameters(remove_duplicate=False))
        self._names_by_parameter: defaultdict[Tensor, list[str]] = defaultdict(list)
        for name, parameter in self._parameters.items():
            self._names_by_parameter[parameter].append(name)
        # The eager implementation makes one matmul call per expert, which MatmulTracer can intercept.
        model.set_experts_implementation("eager")
        if has_router_loss(model):
            model.config.get_text_config().output_router_logits = False
        move_buffers(model, runtime.device)

    def get_tied_names(self, name: str) -> list[str]:
        """Return all names of the parameter `name`: several if it is tied, else only `name`."""
        return self._names_by_parameter[self._parameters[name]] if name in self._parameters else [name]

    def embed_tokens(self, weights: Weights, input_ids: Tensor) -> HiddenStates:
        """Return the input of the first decoder layer for `input_ids`."""

        def capture_input(_index: int, hidden_states: Tensor, *_: Any, **__: Any) -> None:
            raise _StopForward(HiddenStates(input_ids, hidden_states))

        return self._run_patched_model(weights, HiddenStates(input_ids, None), capture_input)

    def run_layer(
        self,
        layer_index: int,
        weights: Weights,
        states: HiddenStates,
        tracer: AbstractContextManager[Any] | None = None,
    ) -> HiddenStates:
        """Run one layer on `states`, inside the context `tracer` if there is one, and return its output.

        `weights` must contain that layer's weights and the non-layer weights.
        """
        states = states.to(self._runtime.device)

        def patched_forward(index: int, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
            if index == max(layer_index - 1, 0):
                exit_stack.enter_context(tracer or nullcontext())
            if index < layer_index:
                return states.output
            hidden_states = hidden_states if layer_index else states.hidden
            raise _StopForward(
                _call_layer(partial(self._original_forwards[layer_index], hidden_states, *args), kwargs, states)
            )

        with ExitStack() as exit_stack:
            return self._run_patched_model(weights, states, patched_forward)

    def _run_patched_model(
        self, weights: Weights, states: HiddenStates, patched_forward: Callable[..., Any]
    ) -> HiddenStates:
        """Run the model with `weights`, calling `patched_forward(index, ...)` instead of each decoder layer."""
        device, dtype = self._runtime.device, self._runtime.dtype
        # Resolve tied names here, because functional_call would search the whole model for them on every call.
        weights_with_aliases = {alias: weights[name] for name in weights for alias in self.get_tied_names(name)}
        inputs = {"input_ids": states.input_ids.to(device), "use_cache": False}
        for index, layer in enumerate(self._layers):
            layer.forward = partial(patched_forward, index)
        try:
            # No attention mask is needed: padding is on the right, and causal attention never reaches it.
            with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
                functional_call(self._model, weights_with_aliases, kwargs=inputs, tie_weights=False)
        except _StopForward as stop_signal:
            return stop_signal.states
        finally:
            for layer in self._layers:
                del layer.forward
        return states


def _call_layer(forward: Callable[..., Any], kwargs: dict[str, Any], states: HiddenStates) -> HiddenStates:
    """Call a decoder layer's `forward`, restoring and then capturing the state that layers share through `kwargs`."""
    # Some architectures pass keys and values to later layers through a dict argument.
    dict_arguments = {name: value for name, value in kwargs.items() if isinstance(value, MutableMapping)}
    initial_keys = {name: set(entries) for name, entries in dict_arguments.items()}
    for name, entries in dict_arguments.items():
        entries.update(states.shared_state.get(name, {}))
    output = forward(**kwargs)
    if not isinstance(output, Tensor):  # drop attention maps, which need far more memory than the hidden states
        output = tree_map_only(Tensor, lambda values: values if values.ndim <= output[0].ndim else None, output)
    added_entries = {
        name: {key: entries[key] for key in entries if key not in initial_keys[name]}
        for name, entries in dict_arguments.items()
    }
    return HiddenStates(states.input_ids, output, added_entries)
