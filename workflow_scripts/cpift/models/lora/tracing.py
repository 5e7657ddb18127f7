"""Find the linear layers whose `forward` cannot be replaced, by tracing the model's weight accesses."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from cpift.models.dry_run import allocate_placeholders, run_dry_pass

# A weight's `dtype` and `device` are the same with an adapter or in NF4, so the model may read them.
_METADATA_GETTERS = Tensor.dtype.__get__, Tensor.device.__get__  # type: ignore[attr-defined]


class _TracedWeight(Tensor):
    """The result of one access to a layer's `weight`. It records which functions it is passed to."""

    functions: list[Any]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for argument in args:
            if isinstance(argument, cls):
                argument.functions.append(func)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    def is_metadata_access(self) -> bool:
        """Return whether only metadata was read. No recorded function means that a GPU-only kernel got the weight."""
        return bool(self.functions) and all(function in _METADATA_GETTERS for function in self.functions)


class _TracedParameters(dict[str, Any]):
    """A layer's `_parameters`, which records each access to `weight` from outside the layer's `forward`."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__(layer._parameters)
        self.accesses: list[_TracedWeight] = []
        self._in_forward = False
        layer.register_forward_pre_hook(lambda *_: setattr(self, "_in_forward", True))
        layer.register_forward_hook(lambda *_: setattr(self, "_in_forward", False))

    def __getitem__(self, name: str) -> Any:
        parameter = super().__getitem__(name)
        if name != "weight" or self._in_forward:
            return parameter
        traced = parameter.as_subclass(_TracedWeight)
        traced.functions = []
        self.accesses.append(traced)
        return traced


def find_bypassed_layers(model: PreTrainedModel, layers: Mapping[str, nn.Module]) -> set[str]:
    """Return the names of the `layers` whose weight the model uses directly, as Mamba does with `dt_proj`."""
    allocate_placeholders(model)
    traces = {name: _TracedParameters(layer) for name, layer in layers.items()}
    for name, layer in layers.items():
        layer._parameters = traces[name]
    with suppress(Exception):  # `check_adapter` repeats the pass and reports a failure
        run_dry_pass(model)
    for layer in layers.values():
        layer._parameters = dict(layer._parameters.items())
    return {name for name, trace in traces.items() if not all(access.is_metadata_access() for access in trace.accesses)}


def computes_linear_map(layer: nn.Module) -> bool:
    """Return whether `layer` computes xWᵀ + b. Falcon's subclass of nn.Linear does; Llama 4's router does not."""
    if type(layer).forward in (nn.Linear.forward, Conv1D.forward):
        return True
    generator = torch.Generator().manual_seed(0)
    inputs, weight, bias = (torch.randn(shape, generator=generator) for shape in ((2, 3, 8), (4, 8), (4,)))
    parameters = {"weight": weight} | ({} if layer.bias is None else {"bias": bias})
    try:
        outputs = torch.func.functional_call(layer, parameters, inputs)
        torch.testing.assert_close(outputs, nn.functional.linear(inputs, **parameters))
    except Exception:  # the layer has another signature, input shape or return type
        return False
    return True
