"""Runs device operations on meta tensors and skips host work on large tensors, so that a 9B model takes seconds."""

import pickle
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from simulated.device import MemoryTracker, OnGpu, aten

_LARGE = 1 << 16
_results = {}


def _get_signature(value):
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_get_signature, value)) if isinstance(value, list | tuple) else value


def _create_meta_tensor(signature):
    shape, strides, dtype = signature
    return torch.empty_strided(shape, strides, dtype=dtype, device="meta")


def run_on_meta(func, args, kwargs, moves_to_cpu):
    """Run `func` on meta tensors. A value that the host reads is 1, and a boolean mask selects every element."""
    if func.is_view or torch.Tag.inplace_view in func.tags or "out" in kwargs or "c10d" in func.namespace:
        return func(*args, **kwargs)
    if func is aten._local_scalar_dense.default:
        return torch.ones((), dtype=args[0].dtype).item()
    if func is aten.copy_.default:
        return args[0]
    if moves_to_cpu:
        return (torch.empty if args[0].numel() > _LARGE else torch.ones)(
            args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype
        )
    if func is aten.index.Tensor and args[1][0] is not None and args[1][0].dtype == torch.bool:
        return args[0].clone()
    # Shape inference runs in Python and is slow, so cache it: all layers repeat the same operations.
    key = func, _get_signature(args), _get_signature(list(kwargs.items()))
    if key in _results:
        return _results[key](*args[:1])
    result = func(*args, **kwargs)
    returns, kind, signature = result is not None, type(result), _get_signature(result)
    if func._schema.is_mutable:
        _results[key] = lambda first: first if returns else None
    elif isinstance(result, torch.Tensor):
        _results[key] = lambda *_: _create_meta_tensor(signature)
    elif isinstance(result, list | tuple) and all(isinstance(part, torch.Tensor) for part in result):
        _results[key] = lambda *_: kind(map(_create_meta_tensor, signature))
    return result


class _HostMemoryTracker(TorchDispatchMode):
    """Large tensors are allocated and never touched, so they are counted but take no memory."""

    def __init__(self, tracker, frozen_fraction):
        super().__init__()
        self._ledger, self._frozen_share = tracker, frozen_fraction

    def __torch_dispatch__(self, func, _types, args=(), kwargs=None):
        tensors = [value for value in tree_leaves(args) if isinstance(value, torch.Tensor)]
        if func.is_view or not any(t.is_cpu and t.numel() > _LARGE for t in tensors) or OnGpu in map(type, tensors):
            result = func(*args, **(kwargs or {}))
        elif func._schema.is_mutable:
            result = args[0]
        elif func is aten.nonzero.default:
            result = torch.empty(int(self._frozen_share * args[0].numel()), 1, dtype=torch.int64)
        elif (kwargs or {}).get("device", tensors[0].device).type != "cpu":
            result = func(*args, **kwargs)
        else:
            on_meta = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), args)
            sizes = func(*on_meta, **{name: value for name, value in (kwargs or {}).items() if name != "device"})
            result = tree_map_only(torch.Tensor, partial(torch.empty_like, device="cpu"), sizes)
        if type(result) is torch.Tensor and result.is_cpu and result.numel() > _LARGE:
            self._ledger.count(result.untyped_storage())
        return result


@contextmanager
def mock_disk_io():
    """Mock checkpoint I/O so that files store shapes without values. Only rank 0 runs."""
    replacements = {
        "torch.save": lambda tensor, file: pickle.dump((tensor.shape, tensor.dtype), file),
        "torch.load": lambda file, **_: (lambda shape, dtype: torch.empty(shape, dtype=dtype))(
            *pickle.loads(file.read())
        ),
        "os.fsync": lambda _: None,
        "torch.distributed.checkpoint.save": partial(_transfer_without_collectives, dcp.save),
        "torch.distributed.checkpoint.load": partial(_transfer_without_collectives, dcp.load),
        "torch.distributed.checkpoint.default_planner._validate_global_plan": lambda *_: [],
        "cpift.checkpoint.manifest.BLOCK_ELEMENTS": 1 << 25,
        "cpift.checkpoint.safetensors_io.Checkpoint.read_block": lambda _, block: np.empty(block.size, np.float32),
        "cpift.checkpoint.safetensors_io.CheckpointWriter.write_block": lambda *_: None,
        "cpift.models.lora.model.write_checkpoint": lambda *_: None,  # it holds a block at a time
    }
    with ExitStack() as patches:
        for target, replacement in replacements.items():
            patches.enter_context(patch(target, replacement))
        yield


@contextmanager
def mock_layerwise_solver(runtime):
    """Limit each solve to one iteration, and keep fitted layers in memory instead of on disk."""
    saved = {}

    def save(tensors, path):
        path.touch()
        saved.update({name: torch.empty(values.shape) for name, values in tensors.items()})

    replacements = {
        "cpift.merging.layerwise.base.start_runtime": lambda *_: runtime,
        "cpift.merging.layerwise.base.save_file": save,
        "cpift.merging.layerwise.base.load_file": lambda _: {name: saved.pop(name) for name in list(saved)},
        "cpift.merging.layerwise.ridge_solver._MAX_CG_ITERATIONS": 1,
        # The direct solver reads the frozen mask's values, and needs less memory than the iterative one.
        "cpift.merging.layerwise.ridge_solver._solve_with_lagrange_multipliers": lambda exact, inverse, right, held: (
            right @ inverse
        ),
    }
    with ExitStack() as patches:
        for target, replacement in replacements.items():
            patches.enter_context(patch(target, replacement))
        yield


def _transfer_without_collectives(transfer, *arguments, **options):
    return transfer(*arguments, **options | {"no_dist": True})


def track_host_memory(method, tracker: MemoryTracker, frozen_fraction):
    def tracked_method(*arguments, **options):
        with _HostMemoryTracker(tracker, frozen_fraction):
            return method(*arguments, **options)

    return tracked_method
