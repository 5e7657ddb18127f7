"""Detect quantised weights, whose rounding error exceeds the small deltas that cores are selected from."""

import re
from pathlib import Path

from safetensors import SafetensorError, safe_open

from cpift.checkpoint.safetensors_io import list_weight_files
from cpift.utils.files import read_json

# The names of packed weights in bitsandbytes, GPTQ, AWQ, compressed-tensors, FP8, MLX and MXFP4.
_WEIGHT_NAME_PATTERN = re.compile(r"(weight|weight_packed|_proj|_blocks)$")
_UNQUANTIZED_DTYPES = "F64", "F32", "F16", "BF16"


def get_declared_quantization(directory: Path) -> str | None:
    """Return the quantisation method that config.json in `directory` declares, if any."""
    config = read_json(directory / "config.json") if (directory / "config.json").exists() else {}
    quantization = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config")
    return quantization.get("quant_method", "see `quantization_config`") if quantization else None


def find_quantized_weights(directory: Path) -> str | None:
    """Describe a quantised tensor in `directory`, if any. A merged QLoRA model may only declare quantisation."""
    for file in list_weight_files(directory):
        if file.suffix != ".safetensors":
            continue
        try:
            with safe_open(file, "numpy") as tensors:
                dtypes = {name: tensors.get_slice(name).get_dtype() for name in tensors.keys()}  # noqa: SIM118
        except SafetensorError, OSError:
            continue  # `read_header` reports the corrupt file later
        for name, dtype in dtypes.items():
            if ".quant_state." in name or (_WEIGHT_NAME_PATTERN.search(name) and dtype not in _UNQUANTIZED_DTYPES):
                return f"{name} is stored as {dtype}"
    return None
