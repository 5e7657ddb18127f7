"""Import a user's existing fine-tune of the base model as a probe.

torch and transformers take seconds to import, so they are imported only for the checkpoints that need them.
"""

import filecmp
from pathlib import Path

import numpy as np
lazy from transformers import AutoTokenizer

from cpift.checkpoint.lora_adapter import is_adapter
from cpift.checkpoint.manifest import Manifest
from cpift.checkpoint.safetensors_io import Checkpoint, index_stored_tensors
from cpift.errors import UserError
from cpift.models.importing.download import check_tensors_equal, download_model, link_weights
from cpift.models.importing.quantization_check import find_quantized_weights
from cpift.models.importing.user_adapter import import_adapter
from cpift.utils.files import read_json
lazy from cpift.models.importing.conversion import convert_to_base_layout

# A fine-tune's cosine similarity to its base model is near 1; that of an independently trained model is near 0.
_MIN_COSINE_SIMILARITY = 0.5


def import_user_checkpoint(source: str, base: Path, target: Path) -> None:
    """Validate the fine-tune or adapter `source` against `base`, and link or convert it into `target`."""
    manifest = Manifest.load(base)
    directory, commit = download_model(source)
    _check_tokenizer(directory, base, manifest)
    if is_adapter(directory):
        import_adapter(directory, base, manifest, target, from_hub=commit is not None)
        return
    link_weights(directory, target, from_hub=commit is not None)
    if evidence := find_quantized_weights(target):
        raise UserError(
            f"the checkpoint is quantised ({evidence}), and rounding errors would hide its weight changes. "
            "Use the original unquantised checkpoint or, after QLoRA, the adapter's directory"
        )
    _check_architecture(directory, base)
    stored = index_stored_tensors(target)
    for info in manifest.trainable_tensors:
        for name in info.find_stored_names(stored):
            if len(stored[name].shape) == 2:
                manifest.check_vocabulary(info, stored[name].shape[0])
    known_names = {name for info in manifest.tensors.values() for name in info.names}
    has_missing_tensors = not all(info.find_stored_names(stored) for info in manifest.trainable_tensors)
    if has_missing_tensors or stored.keys() - known_names:
        convert_to_base_layout(target, base, manifest)
    checkpoint = Checkpoint(target, manifest)
    for info in manifest.trainable_tensors:
        names = info.find_stored_names(stored)
        for duplicate in names[1:] if info.tied else ():
            check_tensors_equal(stored, names[0], duplicate)
    _check_weight_similarity(checkpoint, Checkpoint(base, manifest), manifest)


def _check_architecture(directory: Path, base: Path) -> None:
    if not (directory / "config.json").exists():
        return
    user_types, base_types = _read_model_types(directory), _read_model_types(base)
    if set(user_types).isdisjoint(base_types):
        raise UserError(f"the checkpoint is a {user_types[0]} model, and the base is a {base_types[0]} model")


def _read_model_types(directory: Path) -> list[str | None]:
    """Return the `model_type` of the model and of its language model. A multimodal model may be saved as either."""
    config = read_json(directory / "config.json")
    model_type = config.get("model_type")
    return [model_type, (config.get("text_config") or {}).get("model_type", model_type)]


def _check_tokenizer(directory: Path, base: Path, manifest: Manifest) -> None:
    if not any((directory / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
        return
    files = base / "tokenizer.json", directory / "tokenizer.json"
    if all(file.exists() for file in files) and (
        filecmp.cmp(*files, shallow=False) or _read_vocabulary(files[0]) == _read_vocabulary(files[1])
    ):
        return
    # Fall back to transformers, which also reads legacy tokenizer files and tokens added by tokenizer_config.json.
    trust_remote_code = manifest.trust_remote_code
    base_ids, user_ids = (
        AutoTokenizer.from_pretrained(f, trust_remote_code=trust_remote_code).get_vocab() for f in (base, directory)
    )
    for token, token_id in sorted(base_ids.items(), key=lambda entry: entry[1]):
        if user_ids.get(token) != token_id:
            raise UserError(f"its tokenizer maps {token!r} to id {user_ids.get(token)}, and the base's to {token_id}")


def _read_vocabulary(file: Path) -> tuple[object, object]:
    tokenizer = read_json(file)
    return tokenizer["model"]["vocab"], {token["content"]: token["id"] for token in tokenizer["added_tokens"]}


def _check_weight_similarity(checkpoint: Checkpoint, base: Checkpoint, manifest: Manifest) -> None:
    """Raise UserError if the median cosine similarity of sampled blocks to `base` is below the minimum."""
    matrices = [info for info in manifest.trainable_tensors if len(info.shape) > 1]
    cosines = []
    for info in matrices[:: len(matrices) // 8 + 1]:
        user_values, base_values = (
            model.read_block(next(info.iter_blocks())).astype(np.float64) for model in (checkpoint, base)
        )
        if norms := np.linalg.norm(user_values) * np.linalg.norm(base_values):
            cosines.append(user_values @ base_values / norms)
    if cosines and np.median(cosines) < _MIN_COSINE_SIMILARITY:
        raise UserError(f"its weights are unrelated to the base model's (cosine {np.median(cosines):.2f})")
