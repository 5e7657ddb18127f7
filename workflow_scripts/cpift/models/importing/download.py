"""Download or link a model's files. Large libraries are imported lazily: a local safetensors model needs none."""

from pathlib import Path

lazy import torch
lazy from huggingface_hub import snapshot_download
lazy from safetensors.torch import save_file

from cpift.checkpoint.safetensors_io import StoredTensor, have_equal_values, list_weight_files
from cpift.errors import UserError, summarize_error
from cpift.utils.files import link_or_copy, write_json

AUXILIARY_FILE_PATTERNS = [
    "*.json",
    "*.txt",
    "*.model",
    "*.model.v*",
    "*.jinja",
    "*.tiktoken",
    "*.py",
    "LICENSE*",
    "NOTICE*",
]
NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
# The Hub's `*` also matches a slash. This excludes files in subdirectories, except names that end in `a` (`.jinja`).
_NESTED_FILE_PATTERN = "*/*[!a]"
_SAFETENSORS_PATTERNS = ["model*.safetensors", "adapter_model.safetensors"]
_PICKLE_PATTERNS = ["pytorch_model*.bin", "adapter_model.bin"]


def download_model(source: str, revision: str | None = None) -> tuple[Path, str | None]:
    """Return the local directory of `source`, and its commit hash if it was downloaded from the Hub."""
    if (directory := Path(source).expanduser()).is_dir():
        if any(directory.glob("*.gguf")) and not any(
            any(directory.glob(pattern)) for pattern in _SAFETENSORS_PATTERNS + _PICKLE_PATTERNS
        ):
            raise UserError(
                f"{source} contains only GGUF weights, which are quantised. Use the original unquantised model"
            )
        return directory, None
    if source.lower().endswith("gguf") or directory.is_file():
        raise UserError(
            f"{source} is a single file or a quantised GGUF. Use a directory or Hub id of unquantised weights"
        )
    try:
        for weight_patterns in (_SAFETENSORS_PATTERNS, _PICKLE_PATTERNS):
            patterns = AUXILIARY_FILE_PATTERNS + weight_patterns
            directory = Path(
                snapshot_download(
                    source, revision=revision, allow_patterns=patterns, ignore_patterns=_NESTED_FILE_PATTERN
                )
            )
            if any(any(directory.glob(pattern)) for pattern in weight_patterns):
                break
    except Exception as error:  # huggingface_hub and its HTTP library raise many exception types
        raise UserError(
            f"{source!r} is not a local directory, and the Hub download failed: {summarize_error(error)}"
        ) from None
    return directory, directory.name


def link_weights(source: Path, target: Path, from_hub: bool) -> None:
    """Symlink local weight files by absolute path. Hard-link or copy Hub files, as compute nodes may lack the cache."""
    target.mkdir(parents=True, exist_ok=True)
    for file in list_weight_files(source):
        if from_hub:
            link_or_copy(file, target / file.name)
        else:
            (target / file.name).symlink_to(file.resolve())
    if not list_weight_files(source):
        _convert_pickles(source, target)


def _convert_pickles(source: Path, target: Path) -> None:
    weight_map: dict[str, str] = {}
    for pickle_file in sorted(source.glob(_PICKLE_PATTERNS[0])):
        tensors = torch.load(pickle_file, map_location="cpu", mmap=True, weights_only=True)
        shard = f"{pickle_file.stem}.safetensors"
        save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, target / shard)
        weight_map |= dict.fromkeys(tensors, shard)
    if not weight_map:
        raise UserError(f"{source} contains neither model.safetensors nor pytorch_model.bin. Use a transformers model.")
    write_json(target / "model.safetensors.index.json", {"metadata": {}, "weight_map": weight_map})


def check_tensors_equal(stored: dict[str, StoredTensor], first: str, second: str) -> None:
    if not have_equal_values(stored[first], stored[second]):
        raise UserError(f"{second} differs from {first}, though the base model's config.json ties them")
