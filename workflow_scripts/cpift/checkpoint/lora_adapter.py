"""Read a PEFT LoRA adapter as if it were merged into its base model, without materialising the merged weights."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from cpift.checkpoint.manifest import Block, Manifest, TensorInfo
from cpift.checkpoint.safetensors_io import Array, Checkpoint, ReadBlock, StoredTensor, have_equal_values, read_header
from cpift.errors import UserError
from cpift.utils.files import read_json

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
KEY_PREFIX = "base_model.model."
TOKEN_ROWS = "token_adapter.trainable_tokens_delta"  # despite PEFT's name, these values replace the rows
_ADAPTER_KEY_PATTERN = re.compile(
    rf"(.+)\.(lora_[AB]|lora_embedding_[AB]|lora_magnitude_vector|{re.escape(TOKEN_ROWS)})(\.weight)?"
)
_WRAPPER_PATTERN = re.compile(r"\.(token_adapter\.base_layer|base_layer|modules_to_save)(?=\.)")
# The decoder's prefix in a multimodal class. In the text-only class it is `model.`.
_LANGUAGE_MODEL_PATTERN = re.compile(r"^model\.(language|text)_model\.")
_HEAD_PATTERN = re.compile(r"(head|embed_out)\.weight$")
_VOCABULARY_AXES = {"full": 0, "lora_B": 0, "lora_embedding_A": 1}


@dataclass(frozen=True)
class LoraDelta:
    """The update `scale * left @ right`, in the shape of the stored matrix."""

    left: Array
    right: Array
    scale: float

    @classmethod
    def from_factors(cls, down: Array, up: Array, scale: float, transposed: bool) -> LoraDelta:
        return cls(down.T, up.T, scale) if transposed else cls(up, down, scale)

    def read_block(self, block: Block) -> Array:
        """Compute `block` in float64, so that its sum with a weight rounds the same for any BLAS or thread count."""
        column_count = self.right.shape[1]
        first_row, column_offset = divmod(block.start, column_count)
        rows = self.left[first_row : -(-block.stop // column_count)].astype(np.float64) * self.scale
        values: Array = (rows @ self.right.astype(np.float64)).ravel()[column_offset : column_offset + block.size]
        return values


def is_adapter(directory: Path) -> bool:
    return (directory / ADAPTER_CONFIG).exists()


def open_checkpoint(directory: Path, manifest: Manifest, origin: Path) -> Checkpoint:
    """Open the model or adapter in `directory`. An adapter is applied to `origin`, the model it was trained from."""
    return AdaptedCheckpoint(directory, manifest, origin) if is_adapter(directory) else Checkpoint(directory, manifest)


class AdaptedCheckpoint(Checkpoint):
    def __init__(self, directory: Path, manifest: Manifest, origin: Path) -> None:
        super().__init__(origin, manifest)
        self.directory, self._config = directory, read_json(directory / ADAPTER_CONFIG)
        self._readers: dict[str, ReadBlock] = {}
        for info, module, parts in _iter_changed_tensors(
            read_header(directory / ADAPTER_WEIGHTS), manifest, self.tensors
        ):
            if full_tensor := parts.pop("full", None):
                _check_shape(info, full_tensor.shape == info.shape)
                self.tensors[info.name] = full_tensor
            rows = parts.pop(TOKEN_ROWS, None)
            if parts:
                self._readers[info.name] = self._make_merge_reader(info, module, parts)
            if rows:
                self._readers[info.name] = self._make_row_reader(info, module, rows, manifest)

    def read_block(self, block: Block) -> Array:
        return self._readers.get(block.tensor, super().read_block)(block)

    def _make_row_reader(self, info: TensorInfo, module: str, rows: StoredTensor, manifest: Manifest) -> ReadBlock:
        """Return a reader of the matrix with its `trainable_token_indices` replaced by `rows`."""
        token_ids = self._config.get("trainable_token_indices") or []
        if isinstance(token_ids, dict):
            token_ids = next((ids for suffix, ids in token_ids.items() if module.endswith(suffix)), [])
        _check_shape(info, rows.shape == [len(token_ids), *info.shape[1:]])
        manifest.check_vocabulary(info, max([info.shape[0] - 1, *token_ids]) + 1)
        indices = np.arange(info.shape[1]) + info.shape[1] * np.array(token_ids, np.int64)[:, None]
        indices, stored = indices.ravel(), self.tensors[info.name]

        def read_with_token_rows(block: Block) -> Array:
            values = stored.read_range(block.start, block.stop).astype(np.float32)
            in_block = (indices >= block.start) & (indices < block.stop)
            values[indices[in_block] - block.start] = rows.read_range()[in_block]
            return values

        return read_with_token_rows

    def _make_merge_reader(self, info: TensorInfo, module: str, parts: dict[str, StoredTensor]) -> ReadBlock:
        """Return a reader of the matrix with the LoRA or DoRA update in `parts` applied."""
        config, is_embedding = self._config, "lora_embedding_A" in parts
        down, up = (parts.get(f"lora_embedding_{side}" if is_embedding else f"lora_{side}") for side in "AB")
        transposed = is_embedding or config.get("fan_in_fan_out", False)
        _check_shape(info, bool(down and up and len(down.shape) == len(up.shape) == 2))
        assert down and up  # noqa: PT018
        rank, shape = down.shape[0], [up.shape[0], down.shape[1]]
        _check_shape(info, up.shape[1] == rank and info.shape == (shape[::-1] if transposed else shape))
        patterns = (config.get("alpha_pattern") or {}).items()
        alpha = next((a for p, a in patterns if re.fullmatch(rf"(.*\.)?({p})", module)), config["lora_alpha"])
        scale, stored = alpha / (rank**0.5 if config.get("use_rslora") else rank), self.tensors[info.name]

        def read_merged(block: Block) -> Array:
            delta = LoraDelta.from_factors(
                down.read_range().reshape(down.shape), up.read_range().reshape(up.shape), scale, transposed
            )
            return delta.read_block(block) + stored.read_range(block.start, block.stop).astype(np.float64)

        if magnitudes := parts.get("lora_magnitude_vector"):
            _check_shape(info, magnitudes.shape == shape[:1])
            factors = cache(partial(_compute_dora_factors, info, read_merged, magnitudes, transposed))
            return lambda block: (read_merged(block) * factors()[_get_output_indices(info, block, transposed)]).astype(
                np.float32
            )
        return lambda block: read_merged(block).astype(np.float32)


def _get_output_indices(info: TensorInfo, block: Block, transposed: bool) -> Array:
    """Return the output feature index of each element of `block`."""
    return np.divmod(np.arange(block.start, block.stop), info.shape[1])[transposed]


def _compute_dora_factors(
    info: TensorInfo, read_merged: Callable[[Block], Array], magnitudes: StoredTensor, transposed: bool
) -> Array:
    """Return DoRA's factor for each output feature, which rescales its weights to the norm in `magnitudes`."""
    target_norms = magnitudes.read_range().astype(np.float64)
    squared_norms = (
        np.bincount(_get_output_indices(info, b, transposed), read_merged(b) ** 2, len(target_norms))
        for b in info.iter_blocks()
    )
    factors: Array = target_norms / np.sqrt(sum(squared_norms))
    return factors


def _check_shape(info: TensorInfo, is_compatible: bool) -> None:
    if not is_compatible:
        raise UserError(
            f"the adapter's tensors for {info.name} do not match the base model's shape {info.shape}. "
            "Set `model` to the adapter's base model."
        )


def _iter_changed_tensors(
    stored: dict[str, StoredTensor], manifest: Manifest, original: dict[str, StoredTensor]
) -> Iterator[tuple[TensorInfo, str, dict[str, Any]]]:
    """Yield each tensor that the adapter changes, its module name in the adapter, and its adapter tensors by kind."""
    by_name = {name: info for info in manifest.trainable_tensors for name in info.names}
    # Tensors that are not loaded, such as a vision tower's. A multimodal checkpoint may omit the `model.` prefix.
    unloaded = {name.removeprefix("model.") for name, info in manifest.tensors.items() if not info.loaded}
    tensors_by_name: dict[str, dict[str, dict[str, StoredTensor]]] = {}
    for key, tensor in stored.items():
        if ".original_module." in key:  # the frozen copy of one of the `modules_to_save`
            continue
        name = _WRAPPER_PATTERN.sub("", key.removeprefix(KEY_PREFIX))
        match = _ADAPTER_KEY_PATTERN.fullmatch(name)
        name, part = (f"{match[1]}.weight", match[2]) if match else (name, "full")
        if info := by_name.get(name) or by_name.get(_LANGUAGE_MODEL_PATTERN.sub("model.", name)):
            if part in _VOCABULARY_AXES and len(tensor.shape) == 2:
                manifest.check_vocabulary(info, tensor.shape[_VOCABULARY_AXES[part]])
            tensors_by_name.setdefault(info.name, {}).setdefault(name, {})[part] = tensor
        elif name.removeprefix("model.") not in unloaded:
            raise UserError(f"the adapter changes {name}, which the base model lacks. Merge it with PEFT first")
    for canonical, tensors_by_alias in tensors_by_name.items():
        info, (name, parts) = manifest.tensors[canonical], next(iter(tensors_by_alias.items()))
        if info.tied:
            _check_weight_tying(info, tensors_by_alias, original[canonical])
        yield info, name.removesuffix(".weight"), parts


def _check_weight_tying(
    info: TensorInfo, tensors_by_alias: dict[str, dict[str, StoredTensor]], original: StoredTensor
) -> None:
    """Raise UserError if the adapter gives different values to the parameters that are tied to `info`.

    A tied parameter that the adapter omits keeps the `original` values, so the others must then equal `original` too.
    """
    name, parts = next(iter(tensors_by_alias.items()))
    if len(tensors_by_alias) == 1 and parts.keys() == {TOKEN_ROWS} and not _HEAD_PATTERN.search(name):
        return  # PEFT applies an embedding's trainable tokens to the head that is tied to it
    shared = parts.get("full", original) if len(tensors_by_alias) > len(info.tied) else original
    for name, parts in tensors_by_alias.items():
        full_tensor = parts.get("full") if len(parts) == 1 else None
        if not (full_tensor and have_equal_values(full_tensor, shared)):
            raise UserError(
                f"the adapter unties {name} from its tied matrix, and a fused model has one matrix for both. "
                "Train with `modules_to_save` and `ensure_weight_tying`, or exclude that matrix"
            )
