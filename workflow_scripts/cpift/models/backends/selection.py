"""Selects the fastest backend that passes the self-check."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from transformers import PreTrainedModel

from cpift.errors import UserError, summarize_error
from cpift.models.backends.base import Backend
from cpift.models.backends.packed import PackedBackend, supports_packing
from cpift.models.backends.padded import PaddedBackend
from cpift.models.backends.rope import RopeGroupedBackend, RopeRanges
from cpift.models.backends.self_check import SelfCheck
from cpift.models.matmul import ONEDNN_IS_FASTER
from cpift.models.model_with_loss import ModelWithLoss
from cpift.models.runtime import Runtime
from cpift.resources.model_dimensions import ModelDimensions
lazy from cpift.models.backends.cpu import backend, linear  # GPU jobs do not need numba

log = logging.getLogger(__name__)


class BackendSelector:
    """Selects a model's backend. Create it before loading weights, because the CPU kernels reallocate parameters."""

    def __init__(self, model: PreTrainedModel, dimensions: ModelDimensions, runtime: Runtime) -> None:
        self._model, self._dimensions = model, dimensions
        self._gpu_backend: PackedBackend | None = None
        self.runtime = runtime  # `cpu_kernels` becomes False if they fail the self-check
        self.rope_ranges = RopeRanges(model)
        self._cpu_backend: Backend | None = None
        if runtime.uses_cpu_kernels and not runtime.is_distributed:
            if backend.supports_all_modules(model):
                self._cpu_backend = backend.KernelBackend(model, dimensions, runtime)
            elif runtime.dtype == torch.float32 and ONEDNN_IS_FASTER:
                linear.patch_linear_layers(model)

    def select_backend(self, model_with_loss: ModelWithLoss) -> None:
        """Set `model_with_loss.backend`. The weights must be loaded."""
        model_with_loss.backend = PaddedBackend(self._model, self.runtime)
        model_with_loss.backend = self._find_fastest_backend(SelfCheck(model_with_loss, self.runtime))
        if self.rope_ranges.depends_on_length:
            model_with_loss.backend = RopeGroupedBackend(
                model_with_loss.backend, PaddedBackend(self._model, self.runtime), self.rope_ranges
            )

    def _find_fastest_backend(self, check: SelfCheck) -> Backend:
        """Return the fastest backend that supports the architecture. Raise UserError if a kernel fails."""
        if self._cpu_backend:
            with _explain_kernel_failure("cpu_kernels"):
                if check.matches_reference(self._cpu_backend):
                    return self._cpu_backend
            log.warning("the CPU kernels do not reproduce transformers' losses for this model, and are disabled")
            self.runtime = replace(self.runtime, cpu_kernels=False)
        packed = PackedBackend(self._model, self._dimensions, self.runtime)
        if not (supports_packing(self._model) and check.supports_architecture(packed)):
            log.info("this architecture does not support packing, so it runs on padded batches, which is slower")
            return PaddedBackend(self._model, self.runtime)
        if self.runtime.uses_gpu_kernels:
            with _explain_kernel_failure("gpu_kernels"):
                packed.use_flash = True
                if not check.matches_reference(packed):
                    raise ValueError("they do not reproduce transformers' losses for this model")
            self._gpu_backend = packed
        return packed

    def request_compilation(self) -> None:
        """Have the next training pass compile the model, if it runs on the GPU kernels."""
        if self._gpu_backend:
            self._gpu_backend.request_compilation()


@contextmanager
def _explain_kernel_failure(key: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError, OSError:
        raise
    except Exception as error:
        log.debug("The self-check failed", exc_info=True)
        cause = f"the {key[:3].upper()} kernels failed: {summarize_error(error)}"
        raise UserError(f"{cause}. Set `{key}: false` to run without them, more slowly.") from None
