"""A job's device, compute dtype and distributed rank."""

import os
import timeit
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, Self

import numpy as np
import torch
import torch.distributed as dist

from cpift.errors import UserError, summarize_error
from cpift.resources import constants
from cpift.resources.gpu_support import get_upgrade_advice

GPU_DEVICE_TYPE = "cuda"  # tests replace this with a simulated device type


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    dtype: torch.dtype
    rank: int = 0
    world_size: int = 1
    cpu_kernels: bool = True  # whether the config allows the CPU kernels; see `uses_cpu_kernels`
    gpu_kernels: bool = True  # whether the config allows flash attention and compilation
    usable_gpu_bytes: int = 0  # the job's GPU memory budget
    is_single_rank_group: bool = False
    oom_count: int = 0  # the number of CUDA out-of-memory errors in this job so far

    @classmethod
    def initialize(cls, cuda: bool, precision: str, threads: int, **options: Any) -> Self:
        torch.set_num_threads(threads)
        device = initialize_gpu(int(os.environ.get("LOCAL_RANK", 0))) if cuda else torch.device("cpu")
        use_bf16 = precision == "bf16" or (precision == "auto" and _has_bf16(device))
        runtime = cls(device, torch.bfloat16 if use_bf16 else torch.float32, **options)
        if "TORCHELASTIC_RUN_ID" in os.environ:
            if not dist.is_initialized():
                backend = (
                    f"cpu:gloo,{GPU_DEVICE_TYPE}:{dist.get_default_backend_for_device(GPU_DEVICE_TYPE)}"
                    if cuda
                    else "gloo"
                )
                # The timeout is long because other ranks wait while rank 0 writes a model to a shared disk.
                dist.init_process_group(backend, timeout=timedelta(hours=1))
            world_size = dist.get_world_size()
            runtime = replace(
                runtime, rank=dist.get_rank(), world_size=world_size, is_single_rank_group=world_size == 1
            )
        return (
            replace(runtime, usable_gpu_bytes=runtime._all_reduce_min(_measure_usable_bytes(device)))
            if cuda
            else runtime
        )

    def _all_reduce_min(self, value: int) -> int:
        """Return the minimum of `value` over all ranks, which need the same memory plan even if their GPUs differ."""
        values = torch.tensor([value])
        if self.world_size > 1:
            dist.all_reduce(values, dist.ReduceOp.MIN)
        return int(values)

    @property
    def is_distributed(self) -> bool:
        """Whether this process is in a process group. The single-GPU check creates a group with one rank."""
        return self.world_size > 1 or self.is_single_rank_group

    @property
    def on_gpu(self) -> bool:
        return self.device.type != "cpu"

    @property
    def uses_cpu_kernels(self) -> bool:
        """Whether the optimizer and supported architectures run on the compiled CPU kernels."""
        return self.cpu_kernels and not self.on_gpu and are_cpu_kernels_available()

    @property
    def uses_gpu_kernels(self) -> bool:
        """Whether flash attention and compilation are enabled. They need a GPU with native bf16."""
        return self.gpu_kernels and self.on_gpu and _has_bf16(self.device)

    def all_reduce_sum(self, values: torch.Tensor) -> torch.Tensor:
        """Sum `values` over all ranks in place, and return the tensor."""
        if self.is_distributed:
            dist.all_reduce(values)
        return values

    def barrier(self) -> None:
        self.all_reduce_sum(torch.zeros(1))


def copy_to_device(values: np.ndarray, device: torch.device) -> torch.Tensor:
    """Copy `values` to `device` asynchronously. A blocking copy would wait for all queued GPU work."""
    return torch.from_numpy(values).to(device, non_blocking=True)


def are_cpu_kernels_available() -> bool:
    """Return whether this machine has oneDNN and x86-64 with AVX2 or later, which the CPU kernels need."""
    return bool(torch.backends.mkldnn.is_available() and torch.cpu._is_avx2_supported())


def measure_matmul_flops() -> float:
    """Measure the matmul FLOP/s of one CPU core, in the dtype that `precision: auto` selects."""
    matrix = torch.ones(512, 512, dtype=Runtime.initialize(False, "auto", 1).dtype)
    return 2 * 512**3 / min(timeit.repeat(lambda: matrix @ matrix, number=1, repeat=20))


def get_gpu_build_version() -> str | None:
    """Return the CUDA or ROCm version that torch was built for."""
    return torch.version.cuda or torch.version.hip


def initialize_gpu(index: int) -> torch.device:
    """Select GPU `index` and run one operation on it. Raise UserError if that fails."""
    device = torch.device(GPU_DEVICE_TYPE, index)
    try:
        torch.ones(1, device=device).add_(1).item()
    except (RuntimeError, AssertionError) as error:
        visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES", "unset")
        advice = get_upgrade_advice() or "Fix the CUDA setup"
        raise UserError(
            f"this job cannot use its allocated GPU: {summarize_error(error)} (torch {torch.__version__}, "
            f"CUDA_VISIBLE_DEVICES {visible_devices}). {advice}, or set `device: cpu`."
        ) from None
    torch.get_device_module(device).set_device(device)
    # cuDNN attention builds an execution plan for each new shape, and shapes change with every batch.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return device


def _measure_usable_bytes(device: torch.device) -> int:
    """Return the memory budget for `device`.

    Free memory lowers the budget only if another process uses the GPU, so that the memory plan is reproducible.
    """
    free_bytes, total_bytes = torch.get_device_module(device).mem_get_info(device)
    return min(constants.get_usable_gpu_bytes(total_bytes), int(free_bytes) - constants.GIB // 2)


def _has_bf16(device: torch.device) -> bool:
    """Return whether `device` has native bf16 instructions. Emulated bf16 is slower than fp32."""
    if device.type != "cpu":
        return bool(torch.get_device_module(device).is_bf16_supported(including_emulation=False))
    return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())
