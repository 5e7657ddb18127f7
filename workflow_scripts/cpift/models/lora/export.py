"""Compress the difference between a fine-tuned model and its base model into a PEFT adapter."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from cpift.checkpoint.lora_adapter import TOKEN_ROWS
from cpift.checkpoint.manifest import Block, Manifest, TensorInfo
from cpift.checkpoint.safetensors_io import Array, Checkpoint, copy_non_weight_files
from cpift.errors import UserError
from cpift.models.lora.writing import write_adapter
from cpift.models.meta_init import build_meta_model, get_module_name
from cpift.models.weight_mapping import read_tensor

log = logging.getLogger(__name__)

_SVD_OVERSAMPLING, _POWER_ITERATIONS = 16, 4
_MAX_FULL_MODULE_FRACTION = 0.01  # of the model's parameters, for a module that has no low-rank form


def compute_low_rank_factors(matrix: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Return A and B such that BA approximates `matrix` at `rank`, zero-padded if `matrix` has a lower rank."""
    torch.manual_seed(0)
    left, singular_values, right = torch.svd_lowrank(
        matrix, min(rank + _SVD_OVERSAMPLING, *matrix.shape), _POWER_ITERATIONS
    )
    up, down = (
        nn.functional.pad((vectors * singular_values.sqrt())[:, :rank], (0, max(0, rank - len(singular_values))))
        for vectors in (left, right)
    )
    return down.T, up


class _AdapterExporter:
    def __init__(self, base: Path, tuned: Path, rank: int) -> None:
        self.manifest, self._rank = Manifest.load(base), rank
        self._base, self._tuned = (Checkpoint(directory, self.manifest) for directory in (base, tuned))
        self.model = build_meta_model(base, torch.float32, self.manifest.trust_remote_code)
        self.tensors: dict[str, Tensor] = {}
        self.options: dict[str, Any] = {"r": rank, "lora_alpha": rank, "target_modules": []}
        self.omitted_tensors: list[str] = []

    def _read_delta(self, block: Block) -> Array:
        return self._tuned.read_block(block).astype(np.float32) - self._base.read_block(block).astype(np.float32)

    def iter_changed_modules(self) -> Iterator[tuple[str, nn.Module, dict[str, TensorInfo]]]:
        """Yield the name, the module and the parameters of each module that differs from the base model."""
        stored = {info.loaded[0]: info for info in self.manifest.trainable_tensors if info.loaded[0] in info.names}
        changed = {
            info.name
            for info in self.manifest.trainable_tensors
            if any(self._read_delta(b).any() for b in info.iter_blocks())
        }
        self.omitted_tensors += sorted(changed - {info.name for info in stored.values()})
        for name, module in self.model.named_modules():
            module_parameters = {
                parameter_name: stored.get(f"{name}.{parameter_name}")
                for parameter_name, _ in module.named_parameters(recurse=False)
            }
            parameters = {parameter_name: info for parameter_name, info in module_parameters.items() if info}
            if any(info.name in changed or self._has_added_rows(module) for info in parameters.values()):
                yield name, module, parameters

    def _has_added_rows(self, module: nn.Module) -> bool:
        """Return whether `module` has rows for added tokens, which the adapter must store by value."""
        token_layers = self.model.get_input_embeddings(), self.model.get_output_embeddings()
        return bool(self.manifest.added_token_ids) and module in token_layers

    def add_module(self, name: str, module: nn.Module, parameters: dict[str, TensorInfo]) -> None:
        """Store the change to `module` as LoRA factors, token rows or a full copy, or record it as omitted."""
        tied = [other for info in parameters.values() for other in info.tied]
        is_small = (
            sum(info.numel for info in parameters.values()) <= _MAX_FULL_MODULE_FRACTION * self.manifest.parameter_count
        )
        needs_values = bool(tied) or self._has_added_rows(module)
        if not needs_values and (isinstance(module, nn.Linear | Conv1D) or type(module) is nn.Embedding):
            self._add_lora_factors(name, module, parameters)
        elif token_ids := self._find_changed_tokens(module, parameters):
            if tied:  # PEFT ties the head to the embedding
                name = get_module_name(self.model, self.model.get_input_embeddings())
            self.tensors[f"{name}.{TOKEN_ROWS}"] = self._read_tuned_tensor(parameters["weight"])[token_ids]
            self.options.setdefault("trainable_token_indices", {})[name] = token_ids
        elif needs_values or (
            not any(module.children()) and (is_small or all(len(info.shape) == 1 for info in parameters.values()))
        ):
            self.options.setdefault("modules_to_save", []).append(name)
            self.tensors |= {
                f"{name}.{parameter_name}": self._read_tuned_tensor(info) for parameter_name, info in parameters.items()
            }
            self.tensors |= {
                other: self._read_tuned_tensor(info) for info in parameters.values() for other in info.tied
            }
            self.options |= {"ensure_weight_tying": True} if tied else {}
        else:
            self.omitted_tensors += [info.name for info in parameters.values()]

    def _find_changed_tokens(self, module: nn.Module, parameters: dict[str, TensorInfo]) -> list[int]:
        """Return the changed rows of an embedding or head `module`, with the added tokens', if they are under half."""
        if parameters.keys() != {"weight"}:
            return []
        if module.weight is not self.model.get_input_embeddings().weight and not self._has_added_rows(module):
            return []
        is_changed = read_tensor(parameters["weight"], lambda block: self._read_delta(block) != 0, torch.bool).any(1)
        is_changed[self.manifest.added_token_ids] = True
        return is_changed.nonzero().flatten().tolist() if 2 * is_changed.sum() < len(is_changed) else []

    def _read_tuned_tensor(self, info: TensorInfo) -> Tensor:
        stored = self._tuned.tensors[info.name].dtype
        return read_tensor(
            info, self._tuned.read_block, {"BF16": torch.bfloat16, "F16": torch.float16}.get(stored, torch.float32)
        )

    def _add_lora_factors(self, name: str, module: nn.Module, parameters: dict[str, TensorInfo]) -> None:
        delta = read_tensor(parameters["weight"], self._read_delta, torch.float32)
        down, up = compute_low_rank_factors(delta if isinstance(module, nn.Linear) else delta.T, self._rank)
        key = f"{name}.lora_embedding_{{}}" if isinstance(module, nn.Embedding) else f"{name}.lora_{{}}.weight"
        self.tensors |= {key.format("A"): down, key.format("B"): up}
        self.options["target_modules"].append(name)
        self.options |= {"fan_in_fan_out": True} if isinstance(module, Conv1D) else {}
        if "bias" in parameters:
            self.tensors[f"{name}.base_layer.bias"] = self._read_tuned_tensor(parameters["bias"])
            self.options["bias"] = "lora_only"


def export_adapter(base: Path, tuned: Path, rank: int, target: Path) -> None:
    """Write a PEFT adapter of rank `rank` that approximates `tuned` minus `base` to `target`."""
    exporter = _AdapterExporter(base, tuned, rank)
    for module in exporter.iter_changed_modules():
        exporter.add_module(*module)
    if not exporter.options["target_modules"]:
        raise UserError(
            "the final model's linear layers equal the base model's, so there is no adapter to export. "
            "Check that training changed the weights, or build `final` instead of `adapter`."
        )
    if omitted := exporter.omitted_tensors:
        log.info(f"the adapter omits the changes to {len(omitted)} unsupported tensors, such as {omitted[0]}")
    copy_non_weight_files(base, target)
    (target / "config.json").unlink()  # transformers would otherwise load the directory as a full model
    manifest = exporter.manifest
    options = {"base_model_name_or_path": manifest.source if manifest.revision else None} | exporter.options
    write_adapter(target, exporter.tensors, options, exporter.model, base)
