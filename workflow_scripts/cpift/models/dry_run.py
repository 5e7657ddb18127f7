"""Run a model's forward code on the CPU with placeholder weights, so that a 7B model needs little memory or time."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import PreTrainedModel

from cpift.data.dataset import Example
from cpift.errors import UserError, summarize_error
from cpift.models.backends.padded import PaddedBackend
from cpift.models.meta_init import get_embedding_shape
from cpift.models.runtime import Runtime

aten = torch.ops.aten
# The index of each matrix product's left operand, which the right operand follows.
_LEFT_OPERAND_INDEX = {aten.mm.default: 0, aten.bmm.default: 0, aten._grouped_mm.default: 0, aten.addmm.default: 1}
_CHUNK_SIZE = 4
_PLACEHOLDER_VALUE = 0.01


def _is_placeholder(tensor: Tensor) -> bool:
    return tensor.numel() > 1 and not any(
        stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1
    )


class _SkipWeightMatmuls(TorchDispatchMode):
    """Return a constant for each matmul with a placeholder, which torch would otherwise copy to a dense matrix."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (index := _LEFT_OPERAND_INDEX.get(func)) is not None:
            left, right = args[index : index + 2]
            if (_is_placeholder(left) or _is_placeholder(right)) and left.shape[-1] == right.shape[-2]:
                return left.new_full((*left.shape[:-1], right.shape[-1]), _PLACEHOLDER_VALUE)
        if func is aten._to_copy.default and _is_placeholder(args[0]):
            return func(args[0].as_strided((), ()), **(kwargs or {})).expand(args[0].shape)
        if (
            torch.Tag.inplace_view not in func.tags
            and func._schema.is_mutable
            and isinstance(args[0], Tensor)
            and _is_placeholder(args[0])
        ):
            return args[0]  # Gemma 3n clamps a weight in place
        return func(*args, **(kwargs or {}))


def allocate_placeholders(model: nn.Module) -> None:
    """Replace each parameter on the meta device with a constant. A matrix is a broadcast view of one element."""
    for parameter in model.parameters():
        if parameter.is_meta:
            shape = parameter.shape if parameter.ndim < 2 else ()
            values = torch.full(shape, _PLACEHOLDER_VALUE, dtype=parameter.dtype).expand(parameter.shape)
            torch.utils.swap_tensors(parameter, nn.Parameter(values, parameter.requires_grad))


def run_dry_pass(
    model: PreTrainedModel, training: bool = True, backward: bool = False, token_count: int = _CHUNK_SIZE
) -> None:
    """Run the meta-device `model` on one example of `token_count` tokens. The model is unusable afterwards."""
    allocate_placeholders(model)
    # Mamba 2 and xLSTM pad a sequence to a multiple of chunk_size, which by default takes gigabytes on the CPU.
    for owner in (model.config.get_text_config(), *model.modules()):
        if isinstance(vars(owner).get("chunk_size"), int):
            vars(owner)["chunk_size"] = _CHUNK_SIZE
    positions = np.arange(token_count + 1)
    example = Example((7 + positions) % get_embedding_shape(model)[0], positions > 0)
    backend = PaddedBackend(model.train(training), Runtime(torch.device("cpu"), model.dtype))
    with torch.random.fork_rng(devices=[]), torch.set_grad_enabled(backward), _SkipWeightMatmuls():
        losses = backend.compute_losses([example]).losses
        if backward:
            losses.sum().backward()


@contextmanager
def explain_dry_run_failure(model: PreTrainedModel, message: str) -> Iterator[None]:
    """Convert an exception in the block to a UserError that starts with `message`.

    Exceptions from remote code are suppressed: that code may need a GPU, so a failure on the CPU is inconclusive.
    """
    try:
        yield
    except Exception as error:
        if not model.is_remote_code():
            raise UserError(f"{message} ({type(error).__name__}: {summarize_error(error)})") from error


def check_text_training(model: PreTrainedModel) -> None:
    """Raise UserError unless the meta-device `model` runs in training mode with only token ids as input."""
    with explain_dry_run_failure(model, f"{type(model).__name__} cannot be trained on text alone"):
        run_dry_pass(model)
