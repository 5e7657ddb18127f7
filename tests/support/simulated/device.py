"""The simulated device. Its tensors wrap CPU tensors or, with `meta_dispatch`, meta tensors.

Like a GPU, it rejects operations that mix devices and allocations beyond its capacity. It counts allocated bytes and
host synchronizations.
"""

import warnings
import weakref
from collections import Counter
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_leaves, tree_map

from simulated import kernels

NAME = "sim"
aten = torch.ops.aten
_COPIES = {aten.copy_.default, aten._copy_from.default, aten._foreach_copy_.default}
_INDEXING = {aten.index.Tensor, aten.index_put_.default, aten.index_put.default, aten._index_put_impl_.default}
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class MemoryTracker:
    """Counts the current and peak bytes of the storages passed to `count`, until they are freed."""

    def __init__(self):
        self.live = self.peak = 0
        self._sizes = {}

    def count(self, storage):
        if storage._cdata not in self._sizes:
            weakref.finalize(storage, self._free, storage._cdata)
        self.live += storage.nbytes() - self._sizes.get(storage._cdata, 0)
        self._sizes[storage._cdata], self.peak = storage.nbytes(), max(self.peak, self.live)

    def _free(self, key):
        self.live -= self._sizes.pop(key)

    def pop_peak(self):
        peak, self.peak = self.peak, self.live
        return peak


gpu = SimpleNamespace(
    memory=MemoryTracker(), waits=0, calls=Counter(), capacity=0, fails=lambda func: False, meta_dispatch=None
)
gpu.capturing, gpu.waits_before_debug_mode = None, 0


class OnGpu(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        layout = {"strides": inner.stride(), "storage_offset": inner.storage_offset(), "dtype": inner.dtype}
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, **layout, device=torch.device(NAME, 0))

    def __init__(self, inner):
        self.inner = inner
        gpu.memory.count(inner.untyped_storage())

    def __repr__(self):
        return f"OnGpu({self.inner})"

    def tolist(self):
        return self.cpu().tolist()

    def data_ptr(self):
        return self.inner.untyped_storage()._cdata + self.storage_offset() * self.itemsize

    def untyped_storage(self):
        """FSDP frees a layer's weights by resizing this."""
        storage = self.inner.untyped_storage()
        return SimpleNamespace(
            size=storage.size,
            nbytes=storage.nbytes,
            data_ptr=lambda: storage._cdata,
            resize_=lambda size: gpu.memory.count(storage.resize_(size)),
        )

    @classmethod
    def __torch_dispatch__(cls, func, _types, args=(), kwargs=None):
        return _dispatch(func, *args, **(kwargs or {}))


def _map_tensors(function, values):
    if isinstance(values, list | tuple):
        return type(values)([_map_tensors(function, value) for value in values])
    return function(values) if isinstance(values, torch.Tensor) else values


def _check_devices(func, on_host, blocks):
    """Reject mixed devices, except for scalars, indices and copies. Count a blocking transfer as a synchronization."""
    if func in _COPIES or func in _INDEXING:
        gpu.waits += blocks
    elif any(tensor.ndim for tensor in on_host):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {func}")


def _dispatch(func, *args, **kwargs):
    wrappers, on_host = {}, []

    def unwrap(tensor):
        if not isinstance(tensor, OnGpu):
            on_host.append(tensor)
            return tensor
        wrappers[id(tensor.inner)] = tensor
        return tensor.inner

    if func is aten._copy_from.default:
        func, args = aten.copy_.default, (args[1], args[0], *args[2:])
    inner_args, inner_kwargs = (
        _map_tensors(unwrap, args),
        {name: _map_tensors(unwrap, value) for name, value in kwargs.items()},
    )
    gpu.calls[func.name()] += 1
    if on_host:
        _check_devices(func, on_host, blocks=func in _INDEXING or args[0].is_cpu or args[2:] != (True,))
    masked = func in _INDEXING and any(index is not None and index.dtype == torch.bool for index in args[1])
    gpu.waits += masked or (func not in _INDEXING and not _READS_VALUES.isdisjoint(func.tags))
    moves_to_cpu = kwargs.get("device") is not None and kwargs["device"].type != NAME
    gpu.waits += moves_to_cpu and func is aten._to_copy.default
    if "device" in kwargs and not moves_to_cpu:
        inner_kwargs["device"] = torch.device("meta" if gpu.meta_dispatch else "cpu")

    if gpu.meta_dispatch:
        result = gpu.meta_dispatch(func, inner_args, inner_kwargs, moves_to_cpu)
    elif kernel := kernels.BY_NAME.get(func.name()):
        names = (argument.name for argument in func._schema.arguments)
        result = kernel(**dict(zip(names, inner_args, strict=False)), **inner_kwargs)
    else:
        result = func(*inner_args, **inner_kwargs)

    def wrap(inner):
        if moves_to_cpu or any(inner is tensor for tensor in on_host):
            return inner
        if func.is_view or (wrapper := wrappers.get(id(inner))) is None:
            return OnGpu(inner)
        if (wrapper.shape, wrapper.stride()) != (inner.shape, inner.stride()):  # it was resized in place
            wrapper.data = OnGpu(inner)
        return wrapper

    result = _map_tensors(wrap, result)
    if gpu.capturing and not (func.is_view or gpu.meta_dispatch or "empty" in func.name()):
        gpu.capturing.operations.append((func, args, kwargs, result))
    if gpu.memory.live > gpu.capacity or gpu.fails(func):
        raise torch.OutOfMemoryError("CUDA out of memory.")
    return result


class _StreamOrEvent:
    """A no-op stream or event, since every operation runs synchronously."""

    stream_id = device_index = device_type = 0

    def __init__(self, *_, **__):
        pass

    wait_stream = wait_event = record = wait = synchronize = __init__

    def record_event(self):
        return self


class _Graph:
    """Like a CUDA graph, it repeats the captured operations on the same memory, and none of the host's code."""

    def __init__(self):
        self.operations = []

    @contextmanager
    def capture(self, **_):
        gpu.capturing, waits = self, gpu.waits
        try:
            yield
        finally:
            gpu.capturing = None
        assert gpu.waits == waits, "the host synchronised during a capture"

    def replay(self):
        gpu.calls["replay"] += 1
        for func, args, kwargs, captured in self.operations:
            for target, source in zip(*map(tree_leaves, (captured, _dispatch(func, *args, **kwargs))), strict=True):
                if isinstance(target, OnGpu):
                    target.inner.copy_(source.inner)


def _set_sync_debug_mode(mode):
    if mode == "default" and gpu.waits > gpu.waits_before_debug_mode:
        warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
    gpu.waits_before_debug_mode = gpu.waits


def _autocast(func):
    def cast(*args, **kwargs):
        args = tree_map(lambda t: t.bfloat16() if torch.is_tensor(t) and t.dtype == torch.float32 else t, args)
        with torch.autocast(NAME, enabled=False):
            return func(*args, **kwargs)

    return cast


def _create_via_cpu(make):
    """Wrap a tensor constructor that bypasses Python dispatch, so that it creates on the CPU and then copies."""
    return lambda data, *more, device=None, **options: make(data, *more, **options).to(device=device)


def install(capacity=80e9, meta_dispatch=None):
    """Register the simulated device, and make cpift use it as its GPU."""
    from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

    from cpift.models import runtime

    module = _DummyBackendModule()
    vars(module).update(
        Stream=_StreamOrEvent,
        Event=_StreamOrEvent,
        CUDAGraph=_Graph,
        graph=_Graph.capture,
        set_sync_debug_mode=_set_sync_debug_mode,
        current_stream=_StreamOrEvent,
        stream=lambda _: nullcontext(),
        device=lambda _: nullcontext(),
        set_device=lambda _: None,
        synchronize=lambda *_: None,
        mem_get_info=lambda _: (capacity, capacity),
        is_bf16_supported=lambda **_: True,
        get_amp_supported_dtype=lambda: [torch.bfloat16],
        get_rng_state=lambda *_: torch.get_rng_state(),
        set_rng_state=lambda state, *_: torch.set_rng_state(state),
    )
    _setup_privateuseone_for_python_backend(NAME, module)
    gpu.capacity, gpu.meta_dispatch, runtime.GPU_DEVICE_TYPE = capacity, meta_dispatch, NAME
    everything, operators = gpu.libraries = [torch.library.Library(name, "IMPL") for name in ("_", "aten")]
    everything.fallback(_dispatch, "PrivateUse1")
    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in ("linear", "matmul", "mm", "addmm", "bmm"):
        operators.impl(name, _autocast(getattr(aten, name).default), "AutocastPrivateUse1")
    torch.tensor, torch.as_tensor = map(_create_via_cpu, (torch.tensor, torch.as_tensor))
    torch.nn.functional.scaled_dot_product_attention = kernels.fused_attention
    torch.distributed.Backend.default_device_backend_map[NAME] = "gloo"
    torch.accelerator.current_stream = _StreamOrEvent
    torch.autograd.set_multithreading_enabled(False)
    torch.compiler.set_stance("force_eager")  # it has no compiler
    return gpu
