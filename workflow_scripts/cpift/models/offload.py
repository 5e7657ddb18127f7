"""CPU offload, for evaluating a model that exceeds GPU memory."""

import torch
from torch import nn


def enable_cpu_offload(layer: nn.Module, device: torch.device) -> None:
    """Keep the parameters of `layer` in host memory, and copy them to `device` for each forward pass."""
    cpu_parameters = [(module, dict(module.named_parameters(recurse=False))) for module in layer.modules()]

    def move_to_device(*_: object) -> None:
        for module, parameters in cpu_parameters:
            for name, parameter in parameters.items():
                setattr(module, name, nn.Parameter(parameter.to(device, non_blocking=True), requires_grad=False))

    def restore_cpu_parameters(*_: object) -> None:
        for module, parameters in cpu_parameters:
            for name, parameter in parameters.items():
                setattr(module, name, parameter)

    layer.register_forward_pre_hook(move_to_device)
    layer.register_forward_hook(restore_cpu_parameters, always_call=True)
