"""Replays a function's kernels as a CUDA graph, so that the host launches once instead of once per kernel."""

import logging
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

log = logging.getLogger(__name__)


class GraphedFunction:
    """Calls an idempotent `function` on one input tensor, and replays it as a graph while the shape stays the same.

    A function that synchronizes with the host, as data-dependent control flow does, always runs eagerly. A result is
    valid until the next call.
    """

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        self._function = function
        self._shape: torch.Size | None = None
        self._is_capturable = True
        self._replay: Callable[[Tensor], Tensor] | None = None

    def __call__(self, inputs: Tensor) -> Tensor:
        if not self._is_capturable:
            return self._function(inputs)
        if inputs.shape != self._shape:
            self._shape, self._replay = inputs.shape, None
            return self._warm_up(inputs)
        return self._replay(inputs) if self._replay else self._capture_and_verify(inputs)

    def _warm_up(self, inputs: Tensor) -> Tensor:
        """Run eagerly, which loads the kernels for this shape, and detect any synchronisation."""
        cuda = torch.get_device_module(inputs.device)
        with warnings.catch_warnings(record=True, action="always") as caught:
            cuda.set_sync_debug_mode("warn")
            try:
                output = self._function(inputs)
            finally:
                cuda.set_sync_debug_mode("default")
        self._is_capturable = not any("called a synchronizing" in str(warning.message) for warning in caught)
        return output

    def _capture_and_verify(self, inputs: Tensor) -> Tensor:
        """Return the eager result, and keep a graph only if its replay gives the same result."""
        expected = self._function(inputs)
        try:
            self._replay = self._capture(inputs.clone())
            self._is_capturable = torch.equal(self._replay(inputs), expected)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:
            log.debug("CUDA graph capture failed", exc_info=True)
            self._is_capturable = False
        if not self._is_capturable:
            log.info("this model cannot be replayed as a CUDA graph, so generation is slower")
        return expected

    def _capture(self, static_inputs: Tensor) -> Callable[[Tensor], Tensor]:
        cuda = torch.get_device_module(static_inputs.device)
        graph = cuda.CUDAGraph()
        with cuda.graph(graph, capture_error_mode="thread_local"):
            static_output = self._function(static_inputs)

        def replay(inputs: Tensor) -> Tensor:
            static_inputs.copy_(inputs)
            graph.replay()
            return static_output

        return replay
