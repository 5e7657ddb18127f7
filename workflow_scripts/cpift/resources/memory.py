"""Choose micro-batch sizes and memory-saving options that fit one device, and estimate the peak memory."""

from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

from cpift.config.schema import Lora
from cpift.resources import constants
from cpift.resources.constants import LOGITS_PER_CHUNK, MAX_GENERATION_BATCH_SIZE, WORKING_MEMORY_FRACTIONS
from cpift.resources.model_dimensions import ModelDimensions

# A chunk of logits is held in bf16 and in fp32, before and after the softmax, and so is its gradient.
_TRAINING_CHUNK_BYTES, _INFERENCE_CHUNK_BYTES = 16 * LOGITS_PER_CHUNK, 12 * LOGITS_PER_CHUNK
# Each micro-batch of a sharded model reduce-scatters all gradients. Below this many tokens, it is faster to use larger
# micro-batches with activation recomputation.
_MIN_SHARDED_TOKENS = 4096
# Larger micro-batches do not increase throughput.
_MAX_TRAINING_TOKENS, _MAX_INFERENCE_TOKENS = 16384, 4096
_NF4_BYTES = 0.52  # per element, including the block scales
_FROZEN_ELEMENT_BYTES = 12  # an int64 index and an fp32 value


@dataclass(frozen=True)
class TrainingMemoryInputs:
    world_size: int
    element_bytes: int  # size of the compute dtype
    batch_size: int
    max_length: int  # of the longest example, in tokens
    mean_length: float
    frozen_element_count: int = 0
    lora: Lora | None = None
    can_recompute: bool = True

    @property
    def is_sharded(self) -> bool:
        return self.world_size > 1 and not self.lora


class TrainingPlan(NamedTuple):
    microbatch_tokens: int
    recomputes_activations: bool
    stays_unsharded: bool  # whether a sharded model's weights stay gathered during an optimizer step
    peak_bytes: int


def estimate_training_state_bytes(model: ModelDimensions, load: TrainingMemoryInputs) -> int:
    """Return the memory per rank for weights, gradients, optimizer state and frozen cores, without activations."""
    if lora := load.lora:
        quantized_count = (
            model.parameter_count - model.non_layer_parameters - model.unquantizable_parameters if lora.quantize else 0
        )
        frozen_bytes = (
            int(quantized_count * _NF4_BYTES) + (model.parameter_count - quantized_count) * load.element_bytes
        )
        # With LoRA, a frozen core element needs only an int32 index.
        return frozen_bytes + 20 * model.count_trainable_parameters(lora) + 4 * load.frozen_element_count
    frozen_core_bytes = _FROZEN_ELEMENT_BYTES * load.frozen_element_count // load.world_size
    if load.world_size == 1:
        # The weight, two AdamW moments and the accumulated gradient are in fp32. bf16 adds a weight and a gradient.
        return model.parameter_count * (16 if load.element_bytes == 4 else 20) + frozen_core_bytes
    # Each rank holds the non-layer parameters unsharded, plus two layers with their gradients in both precisions.
    unsharded_bytes = (
        load.element_bytes * model.non_layer_parameters + 2 * (2 * load.element_bytes + 4) * model.layer_parameters
    )
    return 16 * model.parameter_count // load.world_size + frozen_core_bytes + unsharded_bytes


def _estimate_resident_bytes(model: ModelDimensions, load: TrainingMemoryInputs) -> int:
    """Return the training memory that does not depend on the micro-batch size.

    That is the training state, one chunk of logits, and the LM head's gradient (of the current chunk, and accumulated).
    With LoRA the head has no gradient, but one matrix at a time is dequantized or gets a masked update.
    """
    matrix_numel = model.max_matrix_dim * model.hidden_size if load.lora else model.max_tensor_numel
    return estimate_training_state_bytes(model, load) + _TRAINING_CHUNK_BYTES + 2 * load.element_bytes * matrix_numel


def _estimate_reduce_scatter_bytes(model: ModelDimensions, load: TrainingMemoryInputs) -> int:
    """Return the memory to reduce the non-layer gradients in fp32, which happens after activations are freed."""
    return load.is_sharded * model.non_layer_parameters * (load.element_bytes + 4 + 4 // load.world_size)


def plan_training(
    model: ModelDimensions, load: TrainingMemoryInputs, usable_bytes: int, oom_count: int = 0
) -> TrainingPlan:
    """Return the fastest plan that fits in `usable_bytes`, with less working memory after `oom_count` failures.

    If no plan fits, return the smallest, whose `peak_bytes` then exceeds `usable_bytes`.
    """
    resident_bytes = _estimate_resident_bytes(model, load)
    if oom_count:
        usable_bytes = resident_bytes + int(
            (plan_training(model, load, usable_bytes).peak_bytes - resident_bytes) * WORKING_MEMORY_FRACTIONS[oom_count]
        )
    rows_per_rank, sharded = ceil(load.batch_size / load.world_size), load.is_sharded
    min_tokens = max(
        load.max_length, min(ceil(rows_per_rank * load.mean_length), _MIN_SHARDED_TOKENS) if sharded else 0
    )
    layer_bytes = model.get_layer_activation_bytes_per_token(load.element_bytes)
    if load.lora and load.lora.dropout:  # Each adapter saves a masked copy of its input, and the mask.
        layer_bytes += model.layer_matrix_dim_sum // 2 * (load.element_bytes + 1)
    reduction_peak_bytes = estimate_training_state_bytes(model, load) + _estimate_reduce_scatter_bytes(model, load)
    for recomputes in (False, True) if load.can_recompute else (False,):
        activation_bytes = (
            model.layer_count * model.hidden_size * load.element_bytes + layer_bytes
            if recomputes
            else model.layer_count * layer_bytes
        )
        bytes_per_token = activation_bytes + layer_bytes // 2  # plus activation gradients of the current layer
        for stays_unsharded in (True, False) if sharded else (False,):
            gathered_bytes = stays_unsharded * load.element_bytes * (model.parameter_count - model.non_layer_parameters)
            max_tokens = (usable_bytes - resident_bytes - gathered_bytes) // bytes_per_token
            tokens = max(load.max_length, min(max_tokens, rows_per_rank * load.max_length, _MAX_TRAINING_TOKENS))
            plan = TrainingPlan(
                tokens,
                recomputes,
                stays_unsharded,
                gathered_bytes + max(resident_bytes + tokens * bytes_per_token, reduction_peak_bytes),
            )
            if max_tokens >= min_tokens and plan.peak_bytes <= usable_bytes:
                return plan
    return plan


def plan_training_on_cpu(model: ModelDimensions, load: TrainingMemoryInputs) -> TrainingPlan:
    return plan_training(
        model,
        load,
        _estimate_resident_bytes(model, load)
        + _estimate_reduce_scatter_bytes(model, load)
        + constants.CPU_WORKING_BYTES,
    )


class InferencePlan(NamedTuple):
    microbatch_tokens: int
    kv_cache_tokens: int  # total over a generation batch
    offloaded_layer_count: int  # layers in host memory, each copied to the device when it runs
    peak_bytes: int


def get_inference_token_limit(oom_count: int) -> int:
    """Return the maximum tokens per inference micro-batch on a GPU. A longer example runs alone."""
    return int(_MAX_INFERENCE_TOKENS * WORKING_MEMORY_FRACTIONS[oom_count])


def _estimate_inference_working_bytes(model: ModelDimensions, element_bytes: int, tokens: int) -> int:
    return tokens * model.get_layer_activation_bytes_per_token(element_bytes) // 2 + _INFERENCE_CHUNK_BYTES


def _estimate_kv_bytes_per_token(model: ModelDimensions, element_bytes: int) -> int:
    """Return the KV cache size per token, including the current layer's keys and values repeated for each head."""
    return (model.layer_count * model.kv_dim + 3 * model.hidden_size) * element_bytes


def count_offloaded_layers(model: ModelDimensions, element_bytes: int, usable_bytes: int, oom_count: int = 0) -> int:
    """Return the number of layers to keep in host memory so that inference fits in `usable_bytes`."""
    fixed_bytes = model.parameter_count * element_bytes + _estimate_inference_working_bytes(
        model, element_bytes, _MAX_INFERENCE_TOKENS
    )
    if not WORKING_MEMORY_FRACTIONS[oom_count]:
        return model.layer_count
    if fixed_bytes + _MAX_INFERENCE_TOKENS * _estimate_kv_bytes_per_token(model, element_bytes) <= usable_bytes:
        return 0
    # Offloaded layers are copied at every decoding step, so a quarter of the memory is reserved for a large batch.
    excess_bytes = fixed_bytes + usable_bytes // 4 - usable_bytes
    return min(model.layer_count, max(1, 1 + ceil(excess_bytes / max(1, model.layer_parameters * element_bytes))))


def plan_inference(
    model: ModelDimensions,
    element_bytes: int,
    max_length: int,
    generation_count: int,
    usable_bytes: int,
    oom_count: int = 0,
) -> InferencePlan:
    """Return a plan for examples of up to `max_length` tokens, of which `generation_count` need generation."""
    tokens, offloaded_count = (
        max(max_length, get_inference_token_limit(oom_count)),
        count_offloaded_layers(model, element_bytes, usable_bytes, oom_count),
    )
    fixed_bytes = (model.parameter_count - max(0, offloaded_count - 1) * model.layer_parameters) * element_bytes
    fixed_bytes += _estimate_inference_working_bytes(model, element_bytes, tokens)
    kv_bytes_per_token, target_tokens = (
        _estimate_kv_bytes_per_token(model, element_bytes),
        max_length * min(generation_count, MAX_GENERATION_BATCH_SIZE),
    )
    kv_tokens = max(
        min(target_tokens, max_length),
        int(
            min(target_tokens, (usable_bytes - fixed_bytes) // kv_bytes_per_token) * WORKING_MEMORY_FRACTIONS[oom_count]
        ),
    )
    return InferencePlan(tokens, kv_tokens, offloaded_count, fixed_bytes + kv_tokens * kv_bytes_per_token)


def estimate_hidden_state_bytes(model: ModelDimensions, tokens: int) -> int:
    """Return the memory for the calibration tokens' padded fp32 hidden states, in a probe and in the fused model."""
    return 2 * 5 * model.hidden_size * tokens


def estimate_reused_activation_bytes(model: ModelDimensions, tokens: int) -> int:
    """Return an upper bound on the activations of one layer that calibrated fusion keeps for reuse on a CPU."""
    return 4 * model.layer_matrix_dim_sum * tokens


def estimate_layerwise_merge_bytes(model: ModelDimensions, resident_probe_count: int = 0) -> int:
    """Return the peak memory of a layer-wise merge in fp32.

    The peak is reached either while solving for the LM head, with copies of the non-layer parameters, or while solving
    for a layer, with copies of that layer and the solver's matrices.
    """
    lm_head_bytes = 10 * model.non_layer_parameters + 8 * model.max_tensor_numel + 2 * _INFERENCE_CHUNK_BYTES
    return max(
        lm_head_bytes,
        4
        * (
            model.non_layer_parameters
            + (3 + resident_probe_count) * model.layer_parameters
            + 7 * model.max_matrix_dim**2
        ),
    )


def count_resident_probes(model: ModelDimensions, probe_count: int, usable_bytes: int, oom_count: int = 0) -> int:
    """Return how many probes' weights for the current layer fit on the GPU. The others are read at each use."""
    feasible_counts = (
        count for count in range(probe_count, 0, -1) if estimate_layerwise_merge_bytes(model, count) <= usable_bytes
    )
    return int(next(feasible_counts, 0) * WORKING_MEMORY_FRACTIONS[oom_count])


def estimate_scale_search_bytes(model: ModelDimensions) -> int:
    """Return the host memory of a scale search: an fp32 intercept, a bf16 slope, and indices for 12% core elements."""
    return int(6.5 * model.parameter_count)
