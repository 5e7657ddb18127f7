"""Reject bidirectional models, such as BERT, which would learn to copy the target token from the input."""

from pathlib import Path

import numpy as np
import torch
from transformers import PreTrainedModel

from cpift.checkpoint.manifest import Manifest
from cpift.checkpoint.safetensors_io import Checkpoint
from cpift.data.dataset import Example
from cpift.errors import UserError
from cpift.models.model import LoadedModel
from cpift.models.runtime import Runtime

_MAX_PARAMETERS = 600_000_000  # the test loads the weights on the submit host
_PREFIX_LENGTH = 4
_LOSS_TOLERANCE = 1e-3


@torch.no_grad()
def check_causality(meta_model: PreTrainedModel, base: Path, manifest: Manifest) -> None:
    """Raise UserError if a token's loss depends on later tokens. A model with causal attention layers is not tested."""
    if manifest.parameter_count > _MAX_PARAMETERS or any(getattr(m, "is_causal", False) for m in meta_model.modules()):
        return
    model = LoadedModel(base, Runtime(torch.device("cpu"), torch.float32, cpu_kernels=False))
    model.load_weights(Checkpoint(base, manifest).read_block)
    first, second = (
        model.model_with_loss([Example(ids % manifest.vocabulary, np.arange(len(ids)) > 0)]).losses[:_PREFIX_LENGTH]
        for ids in (np.r_[10 : 10 + _PREFIX_LENGTH + 1, start : start + 8] for start in (30, 60))
    )
    if (first - second).abs().max() > _LOSS_TOLERANCE:
        raise UserError(
            f"{type(meta_model).__name__} is not causal with this config.json: a token's prediction depends on the "
            "tokens after it. Use a decoder-only language model"
        )
