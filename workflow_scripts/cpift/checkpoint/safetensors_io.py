"""Read and write model directories in the safetensors format.

Both directions work one block at a time, which the safetensors library does not support for writing. A file consists of
an 8-byte header length, a JSON header and the raw values.
"""

import json
import mmap
import os
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from cpift.checkpoint.manifest import MANIFEST_FILE, Block, Manifest, TensorInfo
from cpift.errors import UserError
from cpift.utils.files import read_json, write_json
from cpift.utils.parallel import map_in_threads

Array = NDArray[Any]
ReadBlock = Callable[[Block], Array]

FLOATS: dict[str, Any] = {"BF16": ml_dtypes.bfloat16, "F16": np.float16, "F32": np.float32}
DTYPES = {
    name: np.dtype(scalar_type)
    for name, scalar_type in {
        **FLOATS,
        "F64": "f8",
        "BOOL": "?",
        "U8": "u1",
        "I8": "i1",
        "I32": "i4",
        "I64": "i8",
    }.items()
}
_WEIGHTS_FILE, _INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
_SHARD_BYTES = 4 * 10**9


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    offset: int
    dtype: str
    shape: list[int]

    def read_range(self, start: int = 0, stop: int | None = None) -> Array:
        """Memory-map the elements from `start` to `stop`. Freeing the array unmaps them, which keeps RSS low."""
        dtype = DTYPES[self.dtype]
        count = (prod(self.shape) if stop is None else stop) - start
        if not count:
            return np.empty(0, dtype)
        page, page_offset = divmod(self.offset + start * dtype.itemsize, mmap.ALLOCATIONGRANULARITY)
        with self.file.open("rb") as file:
            size, offset = page_offset + count * dtype.itemsize, page * mmap.ALLOCATIONGRANULARITY
            mapped = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY, offset=offset)
        return np.frombuffer(mapped, dtype, count, page_offset)


def have_equal_values(a: StoredTensor, b: StoredTensor) -> bool:
    blocks = TensorInfo("", a.shape, a.dtype).iter_blocks()
    pairs = ([tensor.read_range(block.start, block.stop).astype(np.float64) for tensor in (a, b)] for block in blocks)
    return a.shape == b.shape and all(np.array_equal(first, second) for first, second in pairs)


def list_weight_files(directory: Path) -> list[Path]:
    if (directory / _WEIGHTS_FILE).exists():
        return [directory / _WEIGHTS_FILE]
    if (directory / _INDEX_FILE).exists():
        return [
            directory / _INDEX_FILE,
            *sorted({directory / name for name in read_json(directory / _INDEX_FILE)["weight_map"].values()}),
        ]
    return []


def read_header(path: Path) -> dict[str, StoredTensor]:
    """Return the tensors in the safetensors file `path`. Raise UserError if it is corrupt or quantised."""
    corrupt_file_error = UserError(f"{path.resolve()} is missing, truncated or not a safetensors file.")
    try:
        with path.open("rb") as file:
            start, size = 8 + int.from_bytes(file.read(8), "little"), path.stat().st_size
            if start > size:
                raise corrupt_file_error
            header = json.loads(file.read(start - 8))
    except FileNotFoundError, ValueError:
        raise corrupt_file_error from None
    header.pop("__metadata__", None)
    for name, entry in header.items():
        if start + entry["data_offsets"][1] > size:
            raise corrupt_file_error
        if entry["dtype"] not in DTYPES:
            raise UserError(f"{path.resolve()}: {name} is {entry['dtype']}. Quantised weights cannot be used.")
    return {
        name: StoredTensor(path, start + e["data_offsets"][0], e["dtype"], e["shape"]) for name, e in header.items()
    }


def index_stored_tensors(directory: Path) -> dict[str, StoredTensor]:
    shards = [file for file in list_weight_files(directory) if file.name != _INDEX_FILE]
    return {name: stored for shard in shards for name, stored in read_header(shard).items()}


class Checkpoint:
    """Reads a model directory by canonical tensor name, regardless of its stored names and sharding."""

    def __init__(self, directory: Path, manifest: Manifest) -> None:
        self.directory = directory
        stored_tensors = index_stored_tensors(directory)
        self.tensors: dict[str, StoredTensor] = {}
        for info in manifest.tensors.values():
            stored = next((stored_tensors[name] for name in info.find_stored_names(stored_tensors)), None)
            if stored and stored.shape == info.shape:
                self.tensors[info.name] = stored
            elif info.trainable:
                problem = f"has shape {stored.shape}, and the base model's has {info.shape}" if stored else "is missing"
                raise UserError(f"{info.name} {problem}")
            if info.trainable and self.tensors[info.name].dtype not in FLOATS:
                raise UserError(f"{info.name} is {self.tensors[info.name].dtype}; weights must be fp32, bf16 or fp16")

    def read_block(self, block: Block) -> Array:
        return self.tensors[block.tensor].read_range(block.start, block.stop)


def get_fp32_dtypes(manifest: Manifest) -> dict[str, str]:
    return {info.name: "F32" for info in manifest.trainable_tensors}


class CheckpointWriter:
    """Creates a Hugging Face model directory like `base`, and accepts blocks of trainable tensors in any order.

    A tensor that is not in `dtypes` keeps the base model's dtype.
    """

    def __init__(self, directory: Path, base: Path, manifest: Manifest, dtypes: Mapping[str, str]) -> None:
        self._directory = directory
        self._destinations: dict[str, StoredTensor] = {}
        self._dtypes = {name: dtypes.get(name, info.dtype) for name, info in manifest.tensors.items()}
        directory.mkdir(parents=True)
        self._write_headers(manifest)
        self._copy_auxiliary_files(base, manifest)
        base_tensors = index_stored_tensors(base)
        for info in manifest.tensors.values():
            for block in () if info.trainable else info.iter_blocks():
                self.write_block(block, base_tensors[info.name].read_range(block.start, block.stop))

    def write_block(self, block: Block, values: Array) -> None:
        destination = self._destinations[block.tensor]
        dtype = DTYPES[destination.dtype]
        try:
            with np.errstate(over="raise"):
                raw = np.ascontiguousarray(values, dtype).view(np.uint8)
        except FloatingPointError:
            raise UserError(
                f"{block.tensor} has a value outside the range of {dtype.name}. Lower the learning rate or merge scale."
            ) from None
        with destination.file.open("r+b") as file:
            file.seek(destination.offset + block.start * dtype.itemsize)
            file.write(raw.data)

    def _count_bytes(self, info: TensorInfo) -> int:
        return info.numel * DTYPES[self._dtypes[info.name]].itemsize

    def _write_headers(self, manifest: Manifest) -> None:
        shards: list[list[TensorInfo]] = [[]]
        shard_bytes = 0
        # Sorting by descending element size keeps every tensor aligned to its element size.
        for info in sorted(manifest.tensors.values(), key=lambda i: (-DTYPES[self._dtypes[i.name]].itemsize, i.name)):
            if shard_bytes and shard_bytes + self._count_bytes(info) > _SHARD_BYTES:
                shards.append([])
                shard_bytes = 0
            shards[-1].append(info)
            shard_bytes += self._count_bytes(info)
        for shard_number, shard in enumerate(shards, 1):
            header: dict[str, object] = {"__metadata__": {"format": "pt"}}
            end = 0
            for info in shard:
                span = [end, end := end + self._count_bytes(info)]
                header[info.name] = {"dtype": self._dtypes[info.name], "shape": info.shape, "data_offsets": span}
            text = json.dumps(header).encode()
            text += b" " * (-len(text) % 8)
            path = self._directory / (
                f"model-{shard_number:05}-of-{len(shards):05}.safetensors" if shards[1:] else _WEIGHTS_FILE
            )
            path.write_bytes(len(text).to_bytes(8, "little") + text)
            os.truncate(path, 8 + len(text) + end)
            self._destinations |= read_header(path)
        if shards[1:]:
            total_bytes = sum(map(self._count_bytes, manifest.tensors.values()))
            weight_map = {name: destination.file.name for name, destination in self._destinations.items()}
            write_json(
                self._directory / _INDEX_FILE, {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
            )

    def _copy_auxiliary_files(self, base: Path, manifest: Manifest) -> None:
        copy_non_weight_files(base, self._directory)
        largest = max(manifest.trainable_tensors, key=lambda info: info.numel)
        original = read_json(base / "config.json")
        config = _replace_dtype(original, DTYPES[self._dtypes[largest.name]].name)
        if config != original:
            write_json(self._directory / "config.json", config)


def copy_non_weight_files(base: Path, directory: Path) -> None:
    """Copy the config, the tokenizer, the chat template and all other non-weight files from `base` to `directory`."""
    ignored = shutil.ignore_patterns(".*", "*.safetensors", _INDEX_FILE, MANIFEST_FILE)
    shutil.copytree(base, directory, ignore=ignored, dirs_exist_ok=True, copy_function=shutil.copyfile)


def _replace_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """Return `config` with `dtype` set under its existing keys. Older programs read only `torch_dtype`."""
    keys = [key for key in ("dtype", "torch_dtype") if key in config] or ["dtype"]
    text = config.get("text_config") or {}
    nested = {"text_config": _replace_dtype(text, dtype)} if text.get("dtype") or text.get("torch_dtype") else {}
    return config | dict.fromkeys(keys, dtype) | nested


def write_checkpoint(
    directory: Path, base: Path, manifest: Manifest, dtypes: Mapping[str, str], read: ReadBlock, threads: int
) -> None:
    writer = CheckpointWriter(directory, base, manifest, dtypes)
    for _ in map_in_threads(lambda block: writer.write_block(block, read(block)), manifest.iter_blocks(), threads):
        pass
