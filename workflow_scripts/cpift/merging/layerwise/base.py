"""The loop that layer-wise merge methods share: initialize, fit and save one decoder layer at a time.

Throughout this package, `layer_index` counts decoder layers. Both -1 and the decoder layer count refer to the non-layer
weights: the embedding, the final norm and the output head. A "linear layer" is one weight matrix, or one stack of
expert matrices.
"""

import logging
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import timedelta
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from cpift.checkpoint.manifest import Block
from cpift.checkpoint.safetensors_io import Array, Checkpoint, CheckpointWriter
from cpift.config.retention import RETENTION_TASK
from cpift.data.dataset import Example, count_tokens
from cpift.errors import JobInterrupted, UserError
from cpift.merging.base import MergeInputs
from cpift.merging.core_transplant import CoreMasks
from cpift.merging.layerwise.layer_runner import LayerRunner
from cpift.merging.layerwise.layer_weights import LayerWeights, Weights, split_into_layers
from cpift.merging.layerwise.linear_discovery import LinearLayerInfo, find_linear_layers
from cpift.merging.layerwise.ridge_solver import RidgeProblem
from cpift.models.factory import start_runtime
from cpift.models.meta_init import build_meta_model
from cpift.resources.memory import count_resident_probes
from cpift.resources.model_dimensions import ModelDimensions
from cpift.utils.job_context import JobContext
from cpift.utils.parallel import map_in_threads
from cpift.utils.parquet import Row

log = logging.getLogger(__name__)

_TRACE_BATCH_SHAPE = 8, 16  # batch size and sequence length of the random batch that traces linear layers


class LayerwiseMerge(ABC):
    """Merges probes by fitting each linear layer, starting from their weighted mean, with the core elements frozen.

    The output head is fitted last, like one more decoder layer. A head that is tied to the embedding is fitted first,
    in `prepare_inputs`.
    """

    def __init__(
        self,
        inputs: MergeInputs,
        base: Path,
        examples: Mapping[str, Sequence[Example]],
        task_weights: Mapping[str, float],
        job_context: JobContext,
        precision: str,
        retention_weight: float = 0,
    ) -> None:
        """With a `retention_weight`, the base model is one more probe, with no core and that share of the weight."""
        self.inputs, self.examples, self._job_context = inputs, examples, job_context
        manifest = inputs.manifest
        self._base = Checkpoint(base, manifest)
        # A task inherited through `extends` has no probe. The backbone was trained on it, and is used instead.
        self.probes = {task: inputs.probes.get(task, inputs.backbone) for task in sorted(inputs.cores)}
        total_weight = sum(task_weights.get(task, 1.0) for task in self.probes)
        self.task_weights = {task: task_weights.get(task, 1.0) / total_weight for task in self.probes}
        if retention_weight:
            self.probes[RETENTION_TASK] = self._base
            self.task_weights = {task: (1 - retention_weight) * weight for task, weight in self.task_weights.items()}
            self.task_weights[RETENTION_TASK] = retention_weight
        self.runtime = start_runtime(manifest, precision, job_context)
        model = build_meta_model(base, torch.float32, manifest.trust_remote_code)
        self.layer_weights = split_into_layers(model, manifest, self.runtime.device, inputs.threads)
        self._dtypes = {name: values.dtype for name, values in model.state_dict().items()}
        lookup_tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
        parameters = dict(model.named_parameters(remove_duplicate=False))
        self._lookup_table_names = {name for name, parameter in parameters.items() if parameter in lookup_tables}
        embedding = model.get_input_embeddings().weight
        self.embedding_names = {name for name, parameter in parameters.items() if parameter is embedding}
        is_tied = getattr(model.get_output_embeddings(), "weight", None) is embedding
        self._tied_head_names = self.embedding_names if is_tied else set()
        self.runner = LayerRunner(model, self.runtime)
        # What a forward pass needs besides the decoder layer's parameters: non-layer weights and constants.
        self.shared_weights: Weights = {}
        self.dimensions = ModelDimensions.load(base)
        resident_count = count_resident_probes(
            self.dimensions, len(self.probes), self.runtime.usable_gpu_bytes, job_context.oom_count
        )
        # The tasks whose probe weights for the current decoder layer stay on the device.
        self._resident_tasks = list(self.probes)[:resident_count]
        self._resident_probe_weights: dict[tuple[str, int], Weights] = {}

    @abstractmethod
    def compute_token_weights(self, task: str, name: str, probe_embedding: Tensor) -> Tensor:
        """Return the weight of `task` in the mean of each row of the embedding `name`, with shape (vocabulary, 1)."""

    @abstractmethod
    def fit_layer(
        self, layer_index: int, groups: Sequence[Sequence[LinearLayerInfo]], fused: Weights, frozen_masks: Weights
    ) -> None:
        """Fit the linear layers in `groups`, updating `fused` in place except where `frozen_masks` is true."""

    @abstractmethod
    def propagate_layer(self, layer_index: int, fused: Weights) -> Mapping[str, float]:
        """Run the calibration batches, if there are any, through a fitted decoder layer.

        Return each task's distance between the fused model's and the probe's output, or {} for a data-free method.
        """

    @torch.no_grad()
    def write_checkpoint(self, directory: Path, for_training: bool) -> list[Row]:
        """Fit all layers, write the fused model to `directory`, and return the rows of fusion.parquet."""
        manifest, (*decoder_layers, non_layer_group) = self.inputs.manifest, self.layer_weights
        writer = CheckpointWriter(
            directory, self._base.directory, manifest, self.inputs.get_output_dtypes(for_training)
        )
        non_layer_weights, non_layer_constants = self._initialize_fused_weights(-1), self.read_constants(-1)
        self.shared_weights = non_layer_weights | non_layer_constants
        self.prepare_inputs(non_layer_weights)
        input_ids = torch.randint(manifest.vocabulary, _TRACE_BATCH_SHAPE, generator=torch.Generator().manual_seed(0))
        self._trace_hidden_states = self.runner.embed_tokens(self.shared_weights, input_ids)
        rows, self._layer_start_time = [], time.monotonic()
        for layer_index, layer_weights in enumerate(decoder_layers):
            self.shared_weights = non_layer_weights | non_layer_constants | self.read_constants(layer_index)
            self._resident_probe_weights = {
                (task, layer_index): layer_weights.read_weights(self.probes[task]) for task in self._resident_tasks
            }
            fused = self._load_or_fit_layer(layer_index)
            layer_weights.write_weights(fused, writer)
            self._trace_hidden_states = self.runner.run_layer(
                layer_index, self.shared_weights | fused, self._trace_hidden_states
            )
            rows += self._build_table_rows(layer_weights, self.propagate_layer(layer_index, fused))
            self._resident_probe_weights.clear()
        self._find_and_fit_linear_layers(len(decoder_layers), non_layer_weights)
        non_layer_group.write_weights(non_layer_weights, writer)
        return sorted(rows + self._build_table_rows(non_layer_group, {}), key=lambda row: (row["tensor"], row["task"]))

    def prepare_inputs(self, non_layer_weights: Weights) -> None:  # noqa: B027
        """Run before the first decoder layer is fitted. An override may update `non_layer_weights` in place."""

    def get_probe_weights(self, task: str, layer_index: int) -> Weights:
        """Return one layer of the probe of `task`. A decoder layer's tensors may be cached: do not modify them."""
        return self._resident_probe_weights.get((task, layer_index)) or self.layer_weights[layer_index].read_weights(
            self.probes[task]
        )

    def read_constants(self, layer_index: int) -> Weights:
        return self.layer_weights[layer_index].read_constants(self._base, self._dtypes)

    @property
    def tied_head(self) -> LinearLayerInfo | None:
        """The output head if it is tied to the embedding, else None."""
        names = self._tied_head_names & self.shared_weights.keys()
        return LinearLayerInfo(min(names), transposed=False, is_dense=True, residual_scale=0) if names else None

    def _load_or_fit_layer(self, layer_index: int) -> Weights:
        """Return a decoder layer's fitted weights, from the scratch directory if an earlier attempt saved them.

        Activations are not saved, because recomputing them is faster.
        """
        if self._job_context.stop_requested:
            raise JobInterrupted(f"fusion stopped before layer {layer_index}. Run again to resume from there.")
        path = self._job_context.scratch_directory / f"layer-{layer_index}.safetensors"
        if not path.exists():
            fused, partial_path = self._initialize_fused_weights(layer_index), path.with_suffix(".partial")
            self._find_and_fit_linear_layers(layer_index, fused)
            path.parent.mkdir(parents=True, exist_ok=True)
            save_file(fused, partial_path)
            partial_path.rename(path)
            time_left = timedelta(
                seconds=round((time.monotonic() - self._layer_start_time) * (len(self.layer_weights) - 1 - layer_index))
            )
            log.info(f"fitted layer {layer_index + 1} of {len(self.layer_weights) - 1}  {time_left} left")
        self._layer_start_time = time.monotonic()
        return {name: values.to(self.runtime.device, copy=True) for name, values in load_file(path).items()}

    def _find_and_fit_linear_layers(self, layer_index: int, fused: Weights) -> None:
        # Skip tied weights and embedding tables: fitting one as a linear layer would degrade its other use.
        infos = self.inputs.manifest.trainable_tensors
        excluded_names = {name for info in infos if info.tied for name in info.loaded} | self._lookup_table_names
        candidates = {name: values for name, values in fused.items() if name not in excluded_names}
        groups = find_linear_layers(
            partial(self.runner.run_layer, layer_index, self.shared_weights | fused, self._trace_hidden_states),
            candidates,
        )
        self.fit_layer(layer_index, groups, fused, self.read_frozen_masks(self.layer_weights[layer_index]))

    def read_frozen_masks(self, layer_weights: LayerWeights) -> Weights:
        """Return a boolean mask for each tensor of `layer_weights` that is true at the elements in any task's core."""
        return layer_weights.read_tensors(lambda block: CoreMasks(self.inputs.cores, block).counts > 0, torch.bool)

    def _initialize_fused_weights(self, layer_index: int) -> Weights:
        """Return one layer of the probes' weighted mean, with the cores transplanted."""
        mean: Weights = {}
        weight_sums: dict[str, Tensor | float] = {}
        for task in self.probes:
            for name, values in self.get_probe_weights(task, layer_index).items():
                weight = (
                    self.compute_token_weights(task, name, values)
                    if name in self.embedding_names
                    else self.task_weights[task]
                )
                weight_sums[name] = weight_sums.get(name, 0.0) + weight
                # Unlike a sum and a division, a running mean is exact for a value on which all probes agree.
                lerp_weight = torch.as_tensor(weight / (weight_sums[name] + 1e-30), device=values.device)
                mean[name] = mean[name].lerp_(values, lerp_weight) if name in mean else values.clone()
        core_values = self.layer_weights[layer_index].read_tensors(self._read_core_values, torch.float32)
        return {
            name: torch.where(core_values[name].isnan(), averaged, core_values[name], out=averaged)
            for name, averaged in mean.items()
        }

    def _read_core_values(self, block: Block) -> Array:
        """Return the transplanted values of `block`, with NaN at the elements that are in no core."""
        probes = {task: self.probes[task].read_block(block) for task in self.inputs.cores}
        return CoreMasks(self.inputs.cores, block).transplant_cores(probes, np.full(block.size, np.nan, np.float32))

    def _build_table_rows(self, layer_weights: LayerWeights, distances: Mapping[str, float]) -> list[Row]:
        rows = []
        for info in (self.inputs.manifest.tensors[name] for name in layer_weights.stored_names):
            core_counts: Counter[str] = Counter()
            shared_counts: Counter[str] = Counter()
            for core_masks in map_in_threads(
                partial(CoreMasks, self.inputs.cores), info.iter_blocks(), self.inputs.threads
            ):
                core_counts.update({task: core_masks.count_transplanted(task) for task in self.inputs.cores})
                shared_counts.update({task: core_masks.count_shared(task) for task in self.inputs.cores})
            rows += [
                {"tensor": info.name, "task": task, "layer": info.layer, "weight": weight}
                | {"transplanted": core_counts[task], "contested": shared_counts[task], "distance": distances.get(task)}
                | {"calibration_tokens": count_tokens(self.examples.get(task, ()))}
                for task, weight in self.task_weights.items()
            ]
        return rows


def apply_solution(
    problem: RidgeProblem,
    linear_layers: Sequence[LinearLayerInfo],
    expert: int,
    fused: Weights,
    frozen_masks: Weights,
    ridge: float,
) -> None:
    """Solve `problem`, and add the solution to the matrices of `linear_layers` in `fused`.

    The problem's outputs are the concatenated outputs of `linear_layers`. `expert` indexes a stack of expert matrices,
    and is 0 for a dense layer.
    """
    if not problem.is_finite():
        raise UserError(
            f"the activations of {linear_layers[0].name} overflowed during fusion. "
            "Check that each task's probe or checkpoint gives finite outputs when it is run by itself."
        )
    masks = [linear.get_matrices(frozen_masks)[expert] for linear in linear_layers]
    updates = problem.solve(torch.cat(masks), ridge).split([len(mask) for mask in masks])
    for linear, mask, update in zip(linear_layers, masks, updates, strict=True):
        matrix = linear.get_matrices(fused)[expert]
        # Select frozen elements instead of adding their zero update, which would turn −0.0 into 0.0.
        matrix.copy_(torch.where(mask, matrix, update.add_(matrix), out=update))
