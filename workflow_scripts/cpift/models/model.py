"""An in-memory model, optionally sharded, that loads and saves checkpoints under canonical tensor names."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedModel
lazy from torch.distributed.device_mesh import init_device_mesh
lazy from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from cpift.checkpoint.manifest import Manifest
from cpift.checkpoint.safetensors_io import Checkpoint, CheckpointWriter, ReadBlock, get_fp32_dtypes
from cpift.config.schema import Lora
from cpift.data.dataset import Example
from cpift.models.backends.base import Backend
from cpift.models.backends.compiling import is_worth_compiling
from cpift.models.backends.selection import BackendSelector
from cpift.models.meta_init import build_meta_model, get_decoder_layers, move_buffers
from cpift.models.model_with_loss import ModelWithLoss
from cpift.models.offload import enable_cpu_offload
from cpift.models.runtime import Runtime
from cpift.models.weight_mapping import build_weight_mapping, read_tensor, write_tensor
from cpift.resources.memory import count_offloaded_layers, get_inference_token_limit
from cpift.resources.model_dimensions import ModelDimensions

log = logging.getLogger(__name__)

# A rank with no examples left runs this example, so that it still takes part in every collective.
_DUMMY_EXAMPLE = Example(np.zeros(2, np.int32), np.array([False, True]))


def get_local_shard(tensor: torch.Tensor) -> torch.Tensor:
    """Return a view of this rank's shard of `tensor`."""
    shard: torch.Tensor = getattr(tensor, "_local_tensor", tensor)
    return shard.detach()


class LoadedModel:
    """A model on a device. `weights` are the tensors that are loaded and saved; with `for_training` they are fp32
    master weights, regardless of the compute dtype.
    """

    lora: Lora | None = None

    def __init__(self, base: Path, runtime: Runtime, for_training: bool = False) -> None:
        self.base_directory, self.runtime = base, runtime
        self.manifest, self.dimensions = Manifest.load(base), ModelDimensions.load(base)
        dtype = torch.float32 if self.is_sharded else runtime.dtype
        model = build_meta_model(base, dtype, self.manifest.trust_remote_code)
        self._weight_mapping = build_weight_mapping(model, self.manifest)
        self.model_with_loss = ModelWithLoss(model)
        move_buffers(model, runtime.device)
        self._sharded_modules = self._shard_modules() if self.is_sharded else []
        trainable = {name for info in self.manifest.trainable_tensors for name in info.loaded}
        self._groups = [group for group in self._weight_mapping.iter_groups() if group.loaded_names[0] in trainable]
        if self.is_sharded:
            self._allocate_shards()
        self.parameters = self._select_trainable_parameters(model)
        if not self.is_sharded:
            self._allocate_parameters(allow_offload=runtime.on_gpu and not for_training)
        self._backend_selector = BackendSelector(model, self.dimensions, runtime)
        self.weights = {
            name: torch.empty_like(p, dtype=torch.float32) if for_training and p.dtype != torch.float32 else p.detach()
            for name, p in self.parameters.items()
        }
        self._load_constants(trainable)
        self._is_backend_selected = False

    @property
    def is_sharded(self) -> bool:
        return self.runtime.is_distributed

    def _select_trainable_parameters(self, model: PreTrainedModel) -> dict[str, nn.Parameter]:
        """Return the trainable parameters by name."""
        return {name: model.get_parameter(name) for group in self._groups for name in group.loaded_names}

    @property
    def backend(self) -> Backend:
        """The backend that runs the model. The first call of `load_weights` selects it."""
        return self.model_with_loss.backend

    def _shard_modules(self) -> list[Any]:
        mesh = init_device_mesh(self.runtime.device.type, (self.runtime.world_size,))
        policy = MixedPrecisionPolicy(self.runtime.dtype, torch.float32, cast_forward_inputs=False)
        # Parameters outside the layers are sharded with the root, which keeps a tied embedding and head together.
        modules = *get_decoder_layers(self.model_with_loss), self.model_with_loss
        return [fully_shard(module, mesh=mesh, mp_policy=policy) for module in modules]

    def _allocate_shards(self) -> None:
        buffers = {name: buffer.clone() for name, buffer in self.model_with_loss.named_buffers(remove_duplicate=False)}
        self.model_with_loss.to_empty(device=self.runtime.device)
        for name, values in buffers.items():
            self.model_with_loss.get_buffer(name).copy_(values)

    def _allocate_parameters(self, allow_offload: bool) -> None:
        runtime = self.runtime
        offloaded_count = allow_offload and count_offloaded_layers(
            self.dimensions, runtime.dtype.itemsize, runtime.usable_gpu_bytes, runtime.oom_count
        )
        offloaded_layers = get_decoder_layers(self.model_with_loss)[:offloaded_count]
        offloaded_ids = {id(parameter) for layer in offloaded_layers for parameter in layer.parameters()}
        for parameter in self.model_with_loss.parameters():
            # Swap in place, so that tied parameters remain the same object.
            empty = torch.empty_like(parameter, device="cpu" if id(parameter) in offloaded_ids else runtime.device)
            torch.utils.swap_tensors(parameter, nn.Parameter(empty, parameter.requires_grad))
        for layer in offloaded_layers:
            enable_cpu_offload(layer, runtime.device)
        if offloaded_layers:
            log.info(
                f"{offloaded_count} layers are offloaded to the CPU, as the model exceeds GPU memory. This is slower"
            )

    def _load_constants(self, trainable: set[str]) -> None:
        """Load the stored tensors that are not in `trainable` from the base model."""
        state, base = self.model_with_loss.model.state_dict(), Checkpoint(self.base_directory, self.manifest)
        for group in self._weight_mapping.iter_groups():
            if group.loaded_names[0] not in trainable:
                dtype = state[group.loaded_names[0]].dtype
                tensors = {
                    name: read_tensor(self.manifest.tensors[name], base.read_block, dtype)
                    for name in group.stored_names
                }
                for name, values in self._weight_mapping.convert_to_loaded(group, tensors.__getitem__).items():
                    get_local_shard(state[name]).copy_(
                        self._slice_local_rows(values) if hasattr(state[name], "to_local") else values
                    )

    def _slice_local_rows(self, full_tensor: torch.Tensor) -> torch.Tensor:
        if not self.is_sharded:
            return full_tensor
        row_count = -(-len(full_tensor) // self.runtime.world_size)
        return full_tensor[self.runtime.rank * row_count :][:row_count]

    def iter_local_shards(
        self, read: ReadBlock, dtype: torch.dtype, threads: int = 1
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield the name and this rank's shard of each trainable parameter, with the values from `read`."""
        for group in self._groups:
            loaded = self._weight_mapping.convert_to_loaded(
                group, lambda name: read_tensor(self.manifest.tensors[name], read, dtype, threads)
            )
            yield from ((name, self._slice_local_rows(full_tensor)) for name, full_tensor in loaded.items())

    def load_weights(self, read: ReadBlock, threads: int = 1) -> None:
        """Load the trainable weights from `read`. The first call also selects the backend."""
        self._copy_weights(read, threads)
        self.sync_compute_weights()
        if not self._is_backend_selected:
            self._backend_selector.select_backend(self.model_with_loss)
            self.runtime, self._is_backend_selected = self._backend_selector.runtime, True
            self.reshard_parameters()
            if self.is_sharded:  # FSDP's first pass may move a shard that needs padding
                self.weights = {name: parameter.detach() for name, parameter in self.parameters.items()}

    def _copy_weights(self, read: ReadBlock, threads: int) -> None:
        for name, values in self.iter_local_shards(read, next(iter(self.weights.values())).dtype, threads):
            get_local_shard(self.weights[name]).copy_(values)

    def sync_compute_weights(self) -> None:
        """Copy the master `weights` to the parameters that have a different compute dtype."""
        for name, parameter in self.parameters.items():
            if parameter.dtype != self.weights[name].dtype:
                parameter.detach().copy_(self.weights[name])

    def prepare_training(self, step_count: int, token_count: int) -> None:
        """Compile the model on its next training pass, if the expected saving exceeds the compilation time."""
        if is_worth_compiling(self.dimensions, step_count, token_count // self.runtime.world_size):
            self._backend_selector.request_compilation()

    def fixed_weights(self) -> AbstractContextManager[None]:
        """Return a context for forward passes between which no weight changes."""
        return self.backend.fixed_weights()

    def has_same_rope(self, length: int, other_length: int) -> bool:
        """Return whether both sequence lengths use the same RoPE frequencies. With LongRoPE they may differ."""
        return self._backend_selector.rope_ranges.get_range_index(
            length
        ) == self._backend_selector.rope_ranges.get_range_index(other_length)

    def reshard_parameters(self) -> None:
        """Free FSDP's gathered weights. Call this after forward passes with no backward pass, or they become stale."""
        for module in self._sharded_modules:
            module.reshard()

    def disable_reshard_after_forward(self) -> None:
        """Keep each layer's weights unsharded between its forward pass and its backward pass."""
        for module in self._sharded_modules:
            module.set_reshard_after_forward(False, recurse=False)

    def set_keep_unsharded(self, keep_unsharded: bool) -> None:
        """Set whether each layer's weights also stay unsharded after the next backward pass."""
        for module in self._sharded_modules:
            module.set_reshard_after_backward(not keep_unsharded, recurse=False)

    def save_checkpoint(self, directory: Path, dtypes: Mapping[str, str]) -> None:
        """Write the model to `directory`. Call on every rank: tensors are gathered one at a time for rank 0."""

        def gather_tensor(name: str) -> torch.Tensor:
            weight = self.weights[name]
            return weight.full_tensor() if hasattr(weight, "full_tensor") else weight

        writer = (
            CheckpointWriter(directory, self.base_directory, self.manifest, dtypes) if self.runtime.rank == 0 else None
        )
        for group in self._groups:
            for name, values in self._weight_mapping.convert_to_stored(group, gather_tensor).items():
                if writer:
                    write_tensor(writer, self.manifest.tensors[name], values)
        self.runtime.barrier()

    def save_probe(self, directory: Path) -> None:
        self.save_checkpoint(directory, get_fp32_dtypes(self.manifest))

    def get_local_microbatches(
        self, examples: Sequence[Example], token_budget: int
    ) -> list[tuple[list[Example], bool]]:
        """Return this rank's micro-batches of `examples`, each with a flag that is False for a dummy batch.

        Sharded ranks must run the same number of forward passes, so shorter lists are padded with dummy batches.
        """
        world_size = self.runtime.world_size
        rank_examples: list[list[Example]] = [[] for _ in range(world_size)]
        token_counts = [0] * world_size
        for example in sorted(examples, key=lambda example: -len(example.input_ids)):
            min_rank = token_counts.index(min(token_counts))
            rank_examples[min_rank].append(example)
            token_counts[min_rank] += len(example.input_ids)
        rank_microbatches = [
            self.backend.split_microbatches(assigned_examples, token_budget) for assigned_examples in rank_examples
        ]
        local_microbatches = rank_microbatches[self.runtime.rank]
        return [(microbatch, True) for microbatch in local_microbatches] + [([_DUMMY_EXAMPLE], False)] * (
            max(map(len, rank_microbatches)) - len(local_microbatches)
        )

    @property
    def inference_token_budget(self) -> int:
        """The tokens per inference batch that saturate the device. On a CPU, larger batches overflow the cache."""
        return get_inference_token_limit(self.runtime.oom_count) if self.runtime.on_gpu else 1024
