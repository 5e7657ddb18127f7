"""Detect models that degrade in bf16, such as the small Pythia models. `precision: auto` uses fp32 for them."""

from pathlib import Path

import numpy as np
import torch

from cpift.checkpoint.manifest import Manifest
from cpift.checkpoint.safetensors_io import Checkpoint
from cpift.data.chat.tokenizer import load_tokenizer
from cpift.data.dataset import Example
from cpift.models.dry_run import run_dry_pass
from cpift.models.meta_init import build_meta_model
from cpift.models.model import LoadedModel
from cpift.models.runtime import Runtime

# The comparison runs on the submit host, which may have little memory.
_MAX_PARAMETERS = 600_000_000
# On GSM8K questions, a token's loss moves by about 3% in distilgpt2, 10% in pythia-14m and 60% in pythia-70m.
_TOLERANCE = 0.05
_DRY_TOKEN_COUNT = 64  # one full xLSTM chunk; shorter sequences take a different code path
_TEXT = (
    "A baker made 48 loaves on Monday and half as many on Tuesday. She sold each loaf for 3 dollars, and gave the last "
    "five to the school at the end of her street. How much money did she take in over the two days, and how much more "
    "would she have had if she had sold them all?"
)


def _fails_in_bf16(base: Path, manifest: Manifest) -> bool:
    """Return whether the model's forward code raises a dtype mismatch in bf16, as xLSTM's does."""
    model = build_meta_model(base, torch.bfloat16, manifest.trust_remote_code)
    try:
        run_dry_pass(
            model, training=False, token_count=min(_DRY_TOKEN_COUNT, manifest.max_positions or _DRY_TOKEN_COUNT)
        )
    except Exception as error:  # `check_text_training` handles failures that also occur in fp32
        return "dtype" in str(error)
    return False


@torch.no_grad()
def needs_fp32(base: Path, manifest: Manifest) -> bool:
    """Return whether the model fails in bf16, or its bf16 losses differ from fp32 by more than _TOLERANCE."""
    if all(info.dtype == "BF16" for info in manifest.trainable_tensors):
        return False
    if _fails_in_bf16(base, manifest):
        return True
    if manifest.parameter_count > _MAX_PARAMETERS:
        return False
    tokenizer = load_tokenizer(base, manifest.trust_remote_code)
    ids = np.array(tokenizer(_TEXT).input_ids[: manifest.max_positions])

    def compute_losses(dtype: torch.dtype) -> torch.Tensor:
        model = LoadedModel(base, Runtime(torch.device("cpu"), dtype))
        model.load_weights(Checkpoint(base, manifest).read_block)
        losses: torch.Tensor = model.model_with_loss([Example(ids, np.arange(len(ids)) > 0)]).losses
        return losses

    fp32_losses = compute_losses(torch.float32)
    return not (compute_losses(torch.bfloat16) - fp32_losses).abs().mean() <= _TOLERANCE * fp32_losses.mean()
