"""Reads and writes a model's weights one decoder layer at a time. The non-layer weights form one more group."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from transformers import PreTrainedModel

from cpift.checkpoint.manifest import Manifest
from cpift.checkpoint.safetensors_io import Checkpoint, CheckpointWriter, ReadBlock
from cpift.cores.selection import describe_non_finite_tensor
from cpift.errors import UserError
from cpift.models.meta_init import get_decoder_layers
from cpift.models.weight_mapping import ConversionGroup, WeightMapping, build_weight_mapping, read_tensor, write_tensor

Weights = dict[str, Tensor]  # with the names and shapes of the loaded model, not those of the checkpoint files


class LayerWeights:
    """Reads and writes the tensors of one decoder layer, or the non-layer tensors, in any checkpoint."""

    def __init__(
        self,
        mapping: WeightMapping,
        groups: list[ConversionGroup],
        manifest: Manifest,
        device: torch.device,
        threads: int,
    ) -> None:
        self._mapping, self._tensors, self._device, self._threads = mapping, manifest.tensors, device, threads
        self._trainable_groups = [group for group in groups if self._tensors[next(iter(group.stored_names))].trainable]
        self._constant_groups = [group for group in groups if group not in self._trainable_groups]
        self.stored_names = [name for group in self._trainable_groups for name in group.stored_names]

    def read_tensors(self, read_block: ReadBlock, dtype: torch.dtype) -> Weights:
        """Assemble the trainable tensors from the blocks that `read_block` returns."""
        return self._convert_to_loaded(
            self._trainable_groups, lambda name: read_tensor(self._tensors[name], read_block, dtype, self._threads)
        )

    def read_weights(self, checkpoint: Checkpoint) -> Weights:
        """Read the trainable tensors of `checkpoint` in fp32. Raise UserError if one is not finite."""

        def get_tensor(name: str) -> Tensor:
            values = read_tensor(self._tensors[name], checkpoint.read_block, torch.float32, self._threads).to(
                self._device
            )
            if not values.sum().isfinite():
                raise UserError(describe_non_finite_tensor(name, checkpoint.directory))
            return values

        return self._convert_to_loaded(self._trainable_groups, get_tensor)

    def read_constants(self, base: Checkpoint, dtypes: Mapping[str, torch.dtype]) -> Weights:
        """Read the tensors of `base` that are stored but never trained, such as a router's load-balancing bias."""
        constants: Weights = {}
        for group in self._constant_groups:
            stored = {
                name: read_tensor(self._tensors[name], base.read_block, dtypes[group.loaded_names[0]])
                for name in group.stored_names
            }
            constants |= self._convert_to_loaded([group], stored.__getitem__)
        return constants

    def _convert_to_loaded(self, groups: list[ConversionGroup], get_tensor: Callable[[str], Tensor]) -> Weights:
        # Copy a converter's results, which may be views: MatmulTracer identifies a weight by its storage address.
        return {
            name: values.to(self._device, copy=bool(group.converter), memory_format=torch.contiguous_format)
            for group in groups
            for name, values in self._mapping.convert_to_loaded(group, get_tensor).items()
        }

    def write_weights(self, weights: Weights, writer: CheckpointWriter) -> None:
        for group in self._trainable_groups:
            for name, values in self._mapping.convert_to_stored(group, weights.__getitem__).items():
                write_tensor(writer, self._tensors[name], values)


def split_into_layers(
    model: PreTrainedModel, manifest: Manifest, device: torch.device, threads: int
) -> list[LayerWeights]:
    """Return one LayerWeights per decoder layer, then one for all other weights, including those that layers share."""
    mapping, module_names = (
        build_weight_mapping(model, manifest),
        {module: name for name, module in model.named_modules()},
    )
    prefixes = [f"{module_names[layer]}." for layer in get_decoder_layers(model)]
    groups: list[list[ConversionGroup]] = [[] for _ in range(len(prefixes) + 1)]
    for group in mapping.iter_groups():
        is_tied = manifest.tensors[next(iter(group.stored_names))].tied
        matching_layers = (
            index for index, prefix in enumerate(prefixes) if group.loaded_names[0].startswith(prefix) and not is_tied
        )
        groups[next(matching_layers, len(prefixes))].append(group)
    return [LayerWeights(mapping, layer_groups, manifest, device, threads) for layer_groups in groups]
