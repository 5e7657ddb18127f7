"""Chooses the dtype, device, batch size and CPU offload with which the harness loads a model."""

from pathlib import Path
from typing import Any

from cpift.checkpoint.manifest import Manifest
from cpift.config.schema import Precision
from cpift.models.runtime import Runtime
from cpift.resources.memory import count_offloaded_layers
from cpift.resources.model_dimensions import ModelDimensions

# By the number of out-of-memory errors so far. The harness's `auto` assumes that every prompt for generation fills the
# context window, and so selects 1 for most recent models.
_GPU_BATCH_SIZES = 32, 8, 2, 1
_DTYPES = {"auto": "auto", "bf16": "bfloat16", "fp32": "float32"}  # `auto` is the stored dtype, as in `lm_eval`


def build_model_args(base: Path, runtime: Runtime, precision: Precision) -> dict[str, Any]:
    """Return the arguments of the harness's `hf` model, except `pretrained`, for a model with the shape of `base`."""
    model_args: dict[str, Any] = {
        "dtype": _DTYPES[precision],
        "device": str(runtime.device),
        "trust_remote_code": Manifest.load(base).trust_remote_code,
        "batch_size": _GPU_BATCH_SIZES[runtime.oom_count] if runtime.on_gpu else 1,
    }
    if not runtime.on_gpu:
        return model_args
    dimensions = ModelDimensions.load(base)
    element_bytes = dimensions.stored_element_bytes if precision == "auto" else runtime.dtype.itemsize
    if layer_count := count_offloaded_layers(dimensions, element_bytes, runtime.usable_gpu_bytes, runtime.oom_count):
        # accelerate reserves the size of one offloaded layer within `max_memory_per_gpu`.
        resident_count = dimensions.parameter_count - (layer_count - 1) * dimensions.layer_parameters
        model_args |= {
            "parallelize": True,
            "max_memory_per_gpu": resident_count * element_bytes,
            "max_cpu_memory": 2 * dimensions.parameter_count * element_bytes,  # never offload to disk
        }
    return model_args
