"""Compiles a model for training, which fuses element-wise operations and reduces the kernel launches."""

import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from cpift.models.meta_init import get_decoder_layers
from cpift.resources.model_dimensions import ModelDimensions

# Each micro-batch has a different length. With dynamic shapes, one graph serves them all.
compile_dynamic = partial(torch.compile, dynamic=True)
_ROPE_FUNCTION_NAME = "apply_rotary_pos_emb"
# Assumed speeds of eager training: host time per layer and optimizer step, and GPU FLOP/s.
_EAGER_LAYER_SECONDS, _EAGER_FLOPS = 3e-3, 4e14
_BREAK_EVEN_SECONDS = 60  # compiling is assumed to pay off in a job with this much eager training


def is_worth_compiling(model: ModelDimensions, step_count: int, token_count: int) -> bool:
    """Estimate whether compiling shortens a job. It uses no clock, so that a job always takes the same path."""
    host_seconds = step_count * model.layer_count * _EAGER_LAYER_SECONDS
    return max(host_seconds, 6 * model.parameter_count * token_count / _EAGER_FLOPS) >= _BREAK_EVEN_SECONDS


def compile_for_training(function: Callable[..., Any], adapters: Sequence[nn.Module] = ()) -> Callable[..., Any]:
    """Wrap `function` so that it runs compiled while gradients are enabled. Validation is too brief to gain.

    It also runs eagerly while one of `adapters` has a masked update, as each pattern of masks would need its own graph.
    """
    compiled_function = compile_dynamic(function)

    def dispatch(*args: Any, **kwargs: Any) -> Any:
        use_compiled = torch.is_grad_enabled() and not any("forward" in vars(adapter) for adapter in adapters)
        return (compiled_function if use_compiled else function)(*args, **kwargs)

    return dispatch


def compile_model(model: nn.Module, uses_only_flash: bool) -> None:
    """Compile each decoder layer, or only norms, MLPs and RoPE if attention or experts have data-dependent shapes.

    All layers share the same compiled graphs.
    """
    # A failure of the compiler, such as a missing C compiler, falls back to eager mode with a warning.
    torch._dynamo.config.suppress_errors = True
    torch._dynamo.config.specialize_float = True
    # transformers' layers set and reset a context variable. Activation recomputation need not repeat that.
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    # Sizes that happen to be equal in the first batch would be assumed equal, and the next batch would recompile.
    torch.fx.experimental._config.use_duck_shape = False
    if uses_only_flash and not any("expert" in name for name, _ in model.named_parameters()):
        for layer in get_decoder_layers(model):
            adapters = [module for module in layer.modules() if hasattr(module, "base_layer")]
            layer.forward = compile_for_training(layer.forward, adapters)
    else:
        _compile_submodules(model)


def _compile_submodules(model: nn.Module) -> None:
    for module in model.modules():
        class_name, is_plain = type(module).__name__, all(map(_is_unmodified_leaf, module.children()))
        if class_name.endswith(("RMSNorm", "MLP")) and is_plain:
            module.forward = compile_for_training(module.forward)
    for module_name in {type(module).__module__ for module in model.modules()}:
        _compile_rope_function(module_name)


def _is_unmodified_leaf(module: nn.Module) -> bool:
    """Return whether `module` has no children and no replaced `forward`, unlike a LoRA or quantized layer."""
    return not (any(module.children()) or "forward" in vars(module))


@cache
def _compile_rope_function(module_name: str) -> None:
    """Compile the global RoPE function of the modeling module `module_name`, if there is one."""
    namespace = vars(sys.modules[module_name])
    if _ROPE_FUNCTION_NAME in namespace:
        namespace[_ROPE_FUNCTION_NAME] = compile_for_training(namespace[_ROPE_FUNCTION_NAME])
