"""Check that the installed torch supports the GPUs, before any job is queued."""

import torch

from cpift.errors import UserError
from cpift.models.runtime import get_gpu_build_version, initialize_gpu
from cpift.resources.gpu_support import NEWER_GPU_ADVICE, is_unsupported_gpu_model


def check_gpus_are_usable(on_cluster: bool, gpu_model: str | None) -> None:
    """Raise UserError if torch cannot use the GPUs.

    A submit host has no access to the cluster's GPUs, so with `on_cluster` only the build and `gpu_model` are checked.
    """
    if not on_cluster:
        initialize_gpu(0)
    elif not get_gpu_build_version():
        raise UserError(
            f"torch {torch.__version__} is built without CUDA, and jobs would request GPUs. "
            "Install a CUDA build (`make setup TORCH=cu132`), or set `device: cpu`."
        )
    elif gpu_model and is_unsupported_gpu_model(gpu_model):
        raise UserError(f"torch {torch.__version__} cannot run on a {gpu_model}. {NEWER_GPU_ADVICE}.")
