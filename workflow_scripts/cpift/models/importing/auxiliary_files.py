"""Copy a model's auxiliary files: its configs, tokenizer, processor and licence.

The files are copied rather than re-serialised, because an older transformers may not load what a newer one saves.
"""

import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
from transformers import GenerationConfig, PreTrainedModel

from cpift.data.chat.builtin_templates import BUILTIN_TEMPLATES
from cpift.data.chat.tokenization import ChatFormat, install_chat_template, prepend_bos
from cpift.models.importing.download import AUXILIARY_FILE_PATTERNS, NAMED_TEMPLATES
from cpift.utils.files import read_json, write_json

_EXCLUDED_FILE_PATTERNS = (
    # These files describe weights or a training run that do not apply to an output model.
    "*.index.json",
    "params.json",
    "adapter_config.json",
    "trainer_state.json",
    "*_results.json",
    "cpift*",
    ".*",
)
_TEMPLATE_FILE, _PROCESSOR_TEMPLATE_FILE = "chat_template.jinja", "chat_template.json"


def copy_auxiliary_files(source: Path, target: Path) -> None:
    files = {
        file
        for pattern in (*AUXILIARY_FILE_PATTERNS, NAMED_TEMPLATES)
        for file in source.glob(pattern)
        if file.is_file()
    }
    has_remote_code = any(b'"auto_map"' in config.read_bytes() for config in source.glob("*config.json"))
    for file in files:
        if not any(map(file.match, _EXCLUDED_FILE_PATTERNS)) and (has_remote_code or file.suffix != ".py"):
            destination = target / file.relative_to(source)
            destination.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, destination)


def update_json_file(file: Path, changes: dict[str, Any]) -> None:
    """Set top-level keys in the JSON `file`. Keys are not sorted, because the order of the added tokens matters."""
    file.write_text(json.dumps((read_json(file) if file.exists() else {}) | changes, indent=2) + "\n")


def write_chat_template(directory: Path, tokenizer: Any, template: str | None) -> None:
    """Set the training chat template on `tokenizer`, and write it to `directory` if it differs from the original.

    `template` is Jinja source or the name of a built-in template.
    """
    original = tokenizer.chat_template
    if builtin := BUILTIN_TEMPLATES.get(template or ""):
        template, tokenizer.response_template = prepend_bos(tokenizer, builtin.read_source()), builtin.response_template
        update_json_file(directory / "tokenizer_config.json", {"response_template": builtin.response_template})
    if not (template or original) and (directory / _PROCESSOR_TEMPLATE_FILE).exists():
        template = read_json(directory / _PROCESSOR_TEMPLATE_FILE)["chat_template"]
    install_chat_template(tokenizer, template)
    if tokenizer.chat_template == original:
        return
    (directory / _TEMPLATE_FILE).write_bytes(tokenizer.chat_template.encode())
    # Programs search these files in different orders, so remove or overwrite every other template.
    for template_file in directory.glob(NAMED_TEMPLATES):
        template_file.unlink()
    for file in (
        directory / name for name in ("tokenizer_config.json", "processor_config.json", _PROCESSOR_TEMPLATE_FILE)
    ):
        config = read_json(file) if file.exists() else {}
        if config.get("chat_template") not in (None, tokenizer.chat_template):
            update_json_file(file, {"chat_template": tokenizer.chat_template})


def write_eos_token(directory: Path, tokenizer: Any, token: str) -> None:
    """Make `token` the EOS token of `tokenizer` and of the files in `directory`, as some servers stop only at EOS."""
    tokenizer.eos_token = token
    update_json_file(directory / "tokenizer_config.json", {"eos_token": token})
    if (legacy_file := directory / "special_tokens_map.json").exists():
        update_json_file(legacy_file, {"eos_token": token})
    update_json_file(directory / "config.json", {"eos_token_id": tokenizer.eos_token_id})


def write_generation_config(directory: Path, model: PreTrainedModel, chat: ChatFormat) -> None:
    """Write a generation config with greedy decoding and the stop tokens of `chat`, to match evaluation."""
    file = directory / "generation_config.json"
    original = GenerationConfig.from_pretrained(directory) if file.exists() else model.generation_config
    original_stop_ids = [] if original.eos_token_id is None else np.atleast_1d(original.eos_token_id).tolist()
    stop_token_ids, pad_id = (
        list(dict.fromkeys([*chat.stop_token_ids, *original_stop_ids])),
        chat.tokenizer.pad_token_id,
    )
    token_ids = {
        "bos_token_id": original.bos_token_id,
        "eos_token_id": stop_token_ids,
        "pad_token_id": stop_token_ids[0] if pad_id is None else pad_id,
    }
    write_json(file, {"do_sample": False} | {key: value for key, value in token_ids.items() if value is not None})
