"""A model whose `weights` are those of a LoRA adapter. It is replicated on every rank, not sharded."""

import logging
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from cpift.checkpoint.lora_adapter import TOKEN_ROWS, LoraDelta
from cpift.checkpoint.manifest import Block, Manifest, TensorInfo
from cpift.checkpoint.safetensors_io import Array, ReadBlock, write_checkpoint
from cpift.config.schema import Lora
from cpift.data.dataset import Example
from cpift.models.lora.layers import ADAPTER_NAME, TokenDelta, get_lora_factors, quantize_to_nf4, set_update_mask
from cpift.models.lora.selection import select_layers
from cpift.models.lora.tokens import find_untrained_tokens, select_token_layers
from cpift.models.lora.writing import write_adapter
from cpift.models.meta_init import build_meta_model, get_module_name
from cpift.models.model import LoadedModel
from cpift.models.runtime import Runtime, copy_to_device
from cpift.models.weight_mapping import build_weight_mapping
from cpift.utils.seeding import derive_seed

log = logging.getLogger(__name__)

GetFrozenOffsets = Callable[[Block], Array]  # returns the offsets of a block's frozen elements


class _StageUpdate(NamedTuple):
    """The weight update from one training stage."""

    deltas: dict[str, LoraDelta]  # by canonical name
    get_frozen_offsets: GetFrozenOffsets | None


class LoraModel(LoadedModel):
    lora: Lora

    def __init__(self, base: Path, runtime: Runtime, lora: Lora) -> None:
        self.lora = lora
        self._get_frozen_offsets: GetFrozenOffsets | None = None
        self._selection = select_layers(base, Manifest.load(base), lora)
        self._token_ids: list[int] = []
        self._token_deltas: dict[str, tuple[TensorInfo, TokenDelta]] = {}  # by the name of the embedding or head
        super().__init__(base, runtime, for_training=True)
        self.dimensions = self._selection.adjust_dimensions(self.dimensions)

    @property
    def is_sharded(self) -> bool:
        return False

    def _select_trainable_parameters(self, model: PreTrainedModel) -> dict[str, nn.Parameter]:
        self._base_parameters = super()._select_trainable_parameters(model)
        # A converter may read the shapes of weights that are replaced below, so it needs an unmodified model.
        if any(group.converter for group in self._groups):
            meta_model = build_meta_model(self.base_directory, self.runtime.dtype, self.manifest.trust_remote_code)
            self._weight_mapping = build_weight_mapping(meta_model, self.manifest)
        self._quantized_layers = self._selection.apply(model)
        self._layers: dict[str, Any] = {name: model.get_submodule(name) for name in self._selection.adapted}
        for layer in self._layers.values():
            layer.to(self.runtime.dtype)
        for name, linear in self._quantized_layers.items():
            linear.weight = nn.Parameter(self._base_parameters[name].new_empty(0), requires_grad=False)
        return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}

    def add_untrained_tokens(self, examples: Iterable[Example]) -> None:
        """Make the embedding and head rows trainable for each untrained special token that `examples` supervise."""
        model = self.model_with_loss.model
        embedding: Any = model.get_input_embeddings()
        head = model.get_output_embeddings()
        stored = {name: info for info in self.manifest.trainable_tensors for name in info.names}
        names = {layer: get_module_name(model, layer) for layer in select_token_layers(embedding, head)}
        if self._token_ids or not names or any(f"{name}.weight" not in stored for name in names.values()):
            return
        self._token_ids = find_untrained_tokens(
            self.base_directory, self.manifest, stored[f"{names[head]}.weight"], examples
        )
        if not self._token_ids:
            return
        log.info(f"the base model never trained the tokens with ids {self._token_ids}, so their rows are trained too")
        token_ids = copy_to_device(np.array(self._token_ids), self.runtime.device)
        for layer in [embedding] if head.weight is embedding.weight else names:
            name, delta = names[layer], TokenDelta(token_ids, layer.weight)
            for tied_layer in (other for other in names if other.weight is layer.weight):
                delta.attach(tied_layer)
            self._token_deltas[name] = stored[f"{name}.weight"], delta
            self.parameters[f"{name}.token_delta.weight"] = delta.weight
            self.weights[f"{name}.token_delta.weight"] = delta.weight.detach().float()

    def _copy_weights(self, read: ReadBlock, threads: int) -> None:
        self._read_initial, self._threads, self._updates = read, threads, list[_StageUpdate]()
        for weight in self.weights.values():
            weight.zero_()
        self._load_base_parameters()

    def _load_base_parameters(self) -> None:
        for name, values in self.iter_local_shards(self._make_reader(self._updates), self.runtime.dtype, self._threads):
            if name in self._quantized_layers:
                quantize_to_nf4(self._quantized_layers[name], values.to(self.runtime.device))
            else:
                self._base_parameters[name].detach().copy_(values)

    def _make_reader(self, updates: list[_StageUpdate]) -> ReadBlock:
        """Return a reader of the initial weights with `updates` applied in order."""

        def read_updated(block: Block) -> Array:
            values = self._read_initial(block)
            for deltas, get_frozen_offsets in (update for update in updates if block.tensor in update.deltas):
                changed = (deltas[block.tensor].read_block(block) + values.astype(np.float64)).astype(np.float32)
                if get_frozen_offsets:
                    offsets = get_frozen_offsets(block)
                    changed[offsets] = values[offsets]
                values = changed
            return values

        return read_updated

    def _build_update(self, weights: Mapping[str, Tensor], get_frozen_offsets: GetFrozenOffsets | None) -> _StageUpdate:
        deltas = {}
        for name, info in self._selection.adapted.items():
            down, up = (weights[f"{name}.lora_{factor}.{ADAPTER_NAME}.weight"].cpu().numpy().copy() for factor in "AB")
            if up.any():
                deltas[info.name] = LoraDelta.from_factors(
                    down, up, get_lora_factors(self._layers[name])[2], self._selection.transposed
                )
        for name, (info, _) in self._token_deltas.items():
            if (rows := weights[f"{name}.token_delta.weight"].cpu().numpy().copy()).any():
                deltas[info.name] = LoraDelta(np.arange(info.shape[0])[:, None] == self._token_ids, rows, 1.0)
        return _StageUpdate(deltas, get_frozen_offsets)

    def merge_adapters(self, stages: list[tuple[Mapping[str, Tensor], GetFrozenOffsets | None]]) -> None:
        """Merge the adapters of completed `stages` into the base weights, except for each stage's frozen elements."""
        if updates := [update for stage in stages if (update := self._build_update(*stage)).deltas]:
            self._updates += updates
            self._load_base_parameters()

    def reinitialize_adapter(self, seed: int) -> None:
        """Initialise the adapter as PEFT does: A is uniform, and B is zero."""
        for name, weight in self.weights.items():
            bound = weight.shape[1] ** -0.5 * (".lora_A." in name)
            values = np.random.default_rng(derive_seed(seed, name)).uniform(-bound, bound, weight.shape)
            weight.copy_(torch.from_numpy(values))
        self.sync_compute_weights()

    def freeze_elements(self, get_frozen_offsets: GetFrozenOffsets | None) -> None:
        """Mask the frozen elements out of the adapter updates and token rows. None removes the masks."""
        self._get_frozen_offsets = get_frozen_offsets
        for name, info in self._selection.adapted.items():
            index = (
                np.concatenate([get_frozen_offsets(block) + block.start for block in info.iter_blocks()])
                if get_frozen_offsets
                else np.empty(0)
            )
            if self._selection.transposed:
                index = index % info.shape[1] * info.shape[0] + index // info.shape[1]
            set_update_mask(
                self._layers[name], copy_to_device(index.astype(np.int32), self.runtime.device) if len(index) else None
            )
        for info, delta in self._token_deltas.values():
            mask = np.ones(delta.weight.shape, np.float32)
            for row_mask, block in zip(mask, self._get_token_blocks(info), strict=True):
                row_mask[get_frozen_offsets(block) if get_frozen_offsets else []] = 0
            delta.trainable_mask.copy_(torch.from_numpy(mask))

    def _get_token_blocks(self, info: TensorInfo) -> list[Block]:
        hidden_size = info.shape[1]
        return [Block(info.name, index * hidden_size, (index + 1) * hidden_size) for index in self._token_ids]

    def save_checkpoint(self, directory: Path, dtypes: Mapping[str, str]) -> None:
        """Write the merged model, using the original weights rather than their quantised or rounded copies."""
        if self.runtime.rank == 0:
            read = self._make_reader([*self._updates, self._build_update(self.weights, self._get_frozen_offsets)])
            write_checkpoint(directory, self.base_directory, self.manifest, dtypes, read, self._threads)
        self.runtime.barrier()

    def save_probe(self, directory: Path) -> None:
        """Write the adapter or, if elements are frozen, the merged model: a masked update is not low-rank."""
        if self._get_frozen_offsets:
            return super().save_probe(directory)
        if self.runtime.rank == 0:
            tensors = {
                name.replace(f".{ADAPTER_NAME}.", "."): w for name, w in self.weights.items() if ".lora_" in name
            }
            options, read = self._selection.peft_options, self._make_reader([self._build_update(self.weights, None)])
            for name, (info, _) in self._token_deltas.items():
                rows = np.stack([read(block) for block in self._get_token_blocks(info)]).astype(np.float32)
                tensors[f"{name}.{TOKEN_ROWS}"] = torch.from_numpy(rows)
                options.setdefault("trainable_token_indices", {})[name] = self._token_ids
            write_adapter(directory, tensors, options, self.model_with_loss.model, self.base_directory)
        return self.runtime.barrier()
