"""Convert a user's checkpoint to the base model's tensor layout."""

import re
from collections.abc import Iterable
from pathlib import Path

import torch

from cpift.checkpoint.manifest import Block, Manifest, TensorInfo
from cpift.checkpoint.safetensors_io import Checkpoint, CheckpointWriter, get_fp32_dtypes, index_stored_tensors
from cpift.errors import UserError
from cpift.models.importing.download import check_tensors_equal
from cpift.models.meta_init import build_meta_model, find_non_text_parameters
from cpift.models.weight_mapping import WeightMapping, build_weight_mapping, read_tensor
from cpift.utils.files import remove_path

_LAYER = re.compile(r"(.*?)\.(\d+)\.")


def convert_to_base_layout(target: Path, base: Path, manifest: Manifest) -> None:
    """Rewrite `target` if it stacks tensors that `base` stores separately (experts), or lacks the vision tower."""
    canonical = {alias: info.name for info in manifest.trainable_tensors for alias in info.aliases}
    stored = {canonical.get(name, name): tensor for name, tensor in index_stored_tensors(target).items()}
    model = build_meta_model(base, torch.float32, manifest.trust_remote_code)
    user_mapping, base_mapping = (
        WeightMapping(model, {name: t.shape for name, t in stored.items()}),
        build_weight_mapping(model, manifest),
    )
    _check_layers(stored, manifest)
    group_by_name = {name: group for group in user_mapping.iter_groups() for name in group.loaded_names}
    for info in manifest.trainable_tensors:
        tied_names = [
            next(iter(group_by_name[name].stored_names)) for name in (*info.loaded, *info.tied) if name in group_by_name
        ]
        for duplicate in tied_names[1:] if info.tied else ():
            check_tensors_equal(stored, tied_names[0], duplicate)
    if all(info.find_stored_names(stored) for info in manifest.trainable_tensors):
        return
    omitted = set(find_non_text_parameters(model)) - group_by_name.keys()
    for name, shape in base_mapping.loaded_shapes.items():
        if name not in omitted and user_mapping.loaded_shapes.get(name) != shape:
            raise UserError(f"{name} is missing or differs in shape from the base model's {shape}")

    def read_stored_tensor(name: str) -> torch.Tensor:
        info = TensorInfo(name, stored[name].shape, stored[name].dtype)
        return read_tensor(info, lambda block: stored[name].read_range(block.start, block.stop), torch.float32)

    converted = target.with_name(f"{target.name}-converted")
    writer = CheckpointWriter(converted, base, manifest, get_fp32_dtypes(manifest))
    original = Checkpoint(base, manifest)
    for group in base_mapping.iter_groups():
        if group.loaded_names[0] in omitted:
            for block in (block for name in group.stored_names for block in manifest.tensors[name].iter_blocks()):
                writer.write_block(block, original.read_block(block))
            continue
        for name, values in base_mapping.convert_to_stored(
            group, lambda loaded: user_mapping.convert_to_loaded(group_by_name[loaded], read_stored_tensor)[loaded]
        ).items():
            writer.write_block(Block(name, 0, values.numel()), values.flatten().numpy())
    remove_path(target)
    converted.rename(target)


def _check_layers(names: Iterable[str], manifest: Manifest) -> None:
    """Raise UserError for a layer index that the base model lacks. Unknown layer lists (vision towers) are ignored."""
    base_names = (name for info in manifest.trainable_tensors for name in (info.name, *info.aliases, *info.loaded))
    base_layers = {match.groups() for name in base_names if (match := _LAYER.match(name))}
    layer_prefixes = {prefix for prefix, _ in base_layers}
    for name in names:
        if (match := _LAYER.match(name)) and match[1] in layer_prefixes and match.groups() not in base_layers:
            raise UserError(f"the checkpoint has {name}, and the base model has no layer {match[2]}")
