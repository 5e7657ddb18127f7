"""Convert between stored tensors and the parameters of the loaded model.

The two differ where transformers renames or concatenates tensors on loading, as it does for a layer's experts. Its
conversion rules are applied to one group of tensors at a time, so that the full model is never in memory.
"""

from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np
import torch
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from cpift.checkpoint.manifest import Manifest, TensorInfo
from cpift.checkpoint.safetensors_io import Array, CheckpointWriter, ReadBlock
from cpift.utils.parallel import map_in_threads

TensorGetter = Callable[[str], torch.Tensor]


def as_tensor(values: Array) -> torch.Tensor:
    if values.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(values.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(values)


def read_tensor(info: TensorInfo, read: ReadBlock, dtype: torch.dtype, threads: int = 1) -> torch.Tensor:
    tensor = torch.empty(info.numel, dtype=dtype)
    for block, values in map_in_threads(lambda block: (block, read(block)), info.iter_blocks(), threads):
        tensor[block.start : block.stop] = as_tensor(values)
    return tensor.view(info.shape)


def write_tensor(writer: CheckpointWriter, info: TensorInfo, values: torch.Tensor) -> None:
    flat = values.flatten()
    for block in info.iter_blocks():
        writer.write_block(block, flat[block.start : block.stop].cpu().float().numpy())


@dataclass
class ConversionGroup:
    """Stored tensors that are converted together, and the resulting parameters. Usually there is one of each."""

    stored_names: dict[str, str | None] = field(default_factory=dict)  # name → the conversion pattern that matched it
    loaded_names: list[str] = field(default_factory=list)
    converter: Any = None


class WeightMapping:
    def __init__(self, model: PreTrainedModel, shapes: Mapping[str, list[int]]) -> None:
        self._model: Any = model
        state = model.state_dict()
        rules = get_model_conversion_mapping(model)
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        converter_by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        self._groups: dict[str, ConversionGroup] = {}
        for name in sorted(shapes, key=dot_natural_key):
            target, pattern = rename_source_key(name, renamings, converters, model.base_model_prefix, state)
            if target not in state and name in state:
                target, pattern = name, None
            if target in state:
                group = self._groups.setdefault(
                    target, ConversionGroup(loaded_names=[target], converter=converter_by_pattern.get(pattern or ""))
                )
                group.stored_names[name] = pattern
        self._used_rules = [rule for rule in rules if rule.was_used()]
        self.loaded_shapes: dict[str, list[int]] = {}
        for group in self.iter_groups():
            tensors = self.convert_to_loaded(group, lambda name: torch.empty(shapes[name], device="meta"))
            group.loaded_names = list(tensors)
            self.loaded_shapes |= {name: list(tensor.shape) for name, tensor in tensors.items()}

    def iter_groups(self) -> Iterator[ConversionGroup]:
        return iter(self._groups.values())

    def convert_to_loaded(self, group: ConversionGroup, get_tensor: TensorGetter) -> dict[str, torch.Tensor]:
        if group.converter is None:
            return {group.loaded_names[0]: get_tensor(next(iter(group.stored_names)))}
        converter = deepcopy(group.converter)
        for name, pattern in group.stored_names.items():
            converter.add_tensor(group.loaded_names[0], name, pattern, get_tensor(name))
        converted = converter.convert(group.loaded_names[0], model=self._model, config=self._model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in converted.items()}

    def convert_to_stored(self, group: ConversionGroup, get_tensor: TensorGetter) -> dict[str, torch.Tensor]:
        if group.converter is None:
            return {next(iter(group.stored_names)): get_tensor(group.loaded_names[0])}
        self._model._weight_conversions = self._used_rules
        reverted = revert_weight_conversion(self._model, {name: get_tensor(name) for name in group.loaded_names})
        prefix = f"{self._model.base_model_prefix}."
        return {name: reverted[name if name in reverted else prefix + name] for name in group.stored_names}


def build_weight_mapping(model: PreTrainedModel, manifest: Manifest) -> WeightMapping:
    return WeightMapping(model, {name: info.shape for name, info in manifest.tensors.items()})
