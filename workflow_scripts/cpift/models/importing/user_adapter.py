"""Validate a user's PEFT adapter against the base model, and import it into the output directory."""

import logging
import re
import shutil
from pathlib import Path
from typing import Any

lazy import torch  # importing it takes a second, and few adapters are pickled
lazy from safetensors.torch import save_file

from cpift.checkpoint.lora_adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS, AdaptedCheckpoint
from cpift.checkpoint.manifest import Manifest
from cpift.errors import UserError
from cpift.models.importing.model_ids import are_different_models
from cpift.utils.files import link_or_copy, read_json

log = logging.getLogger(__name__)

# These options change what an adapter computes, or the base weights that it was trained on.
_UNSUPPORTED_OPTIONS = ("layer_replication", "target_parameters", "alora_invocation_tokens", "use_qalora", "lora_bias")
_BASE_PRESERVING_INITIALIZERS = (True, False, "gaussian", "eva", "orthogonal")


def import_adapter(directory: Path, base: Path, manifest: Manifest, target: Path, from_hub: bool) -> None:
    _check_config(read_json(directory / ADAPTER_CONFIG), manifest)
    target.mkdir(parents=True)
    shutil.copyfile(directory / ADAPTER_CONFIG, target / ADAPTER_CONFIG)
    if not (directory / ADAPTER_WEIGHTS).exists():
        _convert_pickle(directory / "adapter_model.bin", target / ADAPTER_WEIGHTS)
    elif from_hub:
        link_or_copy(directory / ADAPTER_WEIGHTS, target / ADAPTER_WEIGHTS)
    else:
        (target / ADAPTER_WEIGHTS).symlink_to((directory / ADAPTER_WEIGHTS).resolve())
    AdaptedCheckpoint(target, manifest, base)  # the constructor validates the adapter's tensors


def _convert_pickle(pickle_file: Path, target: Path) -> None:
    if not pickle_file.exists():
        raise UserError(f"the adapter has no {ADAPTER_WEIGHTS}")
    tensors = torch.load(pickle_file, map_location="cpu", weights_only=True)
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, target)


def _check_config(config: dict[str, Any], manifest: Manifest) -> None:
    if config.get("peft_type") != "LORA":
        raise UserError(f"the adapter's type is {config.get('peft_type')}, not LoRA. Merge it with PEFT first")
    unsupported = [key for key in _UNSUPPORTED_OPTIONS if config.get(key)]
    unsupported += (
        ["init_lora_weights"] if config.get("init_lora_weights", True) not in _BASE_PRESERVING_INITIALIZERS else []
    )
    if unsupported:
        raise UserError(f"the adapter uses `{unsupported[0]}`. Merge it with PEFT first")
    recorded_base = config.get("base_model_name_or_path") or ""
    both_from_hub = manifest.revision and re.fullmatch(r"\w[\w.-]*/[\w.-]+", recorded_base)
    if both_from_hub and are_different_models(recorded_base, manifest.source):
        raise UserError(
            f"the adapter was trained on {recorded_base}, not {manifest.source}. Set `model` to that model or, if "
            "both have the same weights, correct `base_model_name_or_path` in its adapter_config.json"
        )
    if recorded_base and recorded_base != manifest.source:
        log.info(f"the adapter records the base model {recorded_base}; assuming that it equals {manifest.source}")
