"""Check GPUs and drivers against the requirements of torch, which is published only for CUDA 13."""

import re
import subprocess

_MIN_DRIVER, _MIN_COMPUTE_CAPABILITY = 580, 7.5
NEWER_GPU_ADVICE = "Use a GPU of the Turing generation or later"
_NEWER_DRIVER_ADVICE = f"Install driver {_MIN_DRIVER} or later (or NVIDIA's cuda-compat, for a data-center GPU)"
_UNSUPPORTED_MODEL_PATTERN = re.compile(r"(?<![a-z0-9])(v100|p100|p40|p4|m40|m60|(gtx_?)?1080)(?!\d)", re.IGNORECASE)


def query_nvidia_smi(*arguments: str) -> list[str]:
    """Return the output lines of `nvidia-smi` with `arguments`, or [] if the command is missing or fails."""
    try:
        process = subprocess.run(["nvidia-smi", *arguments], capture_output=True, text=True, check=True, timeout=60)
    except OSError, subprocess.SubprocessError:
        return []
    return process.stdout.splitlines()


def get_upgrade_advice() -> str | None:
    """Return upgrade advice if a local GPU or its driver is too old, and otherwise None."""
    lines = query_nvidia_smi("--query-gpu=driver_version,compute_cap", "--format=csv,noheader")
    gpus = [gpu for line in lines if (gpu := re.fullmatch(r"(\d+)[\d.]*, (\d+\.\d+)", line))]
    if any(float(gpu[2]) < _MIN_COMPUTE_CAPABILITY for gpu in gpus):
        return NEWER_GPU_ADVICE
    return _NEWER_DRIVER_ADVICE if any(int(gpu[1]) < _MIN_DRIVER for gpu in gpus) else None


def is_unsupported_gpu_model(gpu_model: str) -> bool:
    """Return whether the Slurm GPU model name `gpu_model` denotes a GPU older than Turing."""
    return bool(_UNSUPPORTED_MODEL_PATTERN.search(gpu_model))
