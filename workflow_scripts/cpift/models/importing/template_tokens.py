"""Add the special tokens of a chat template to a model's tokenizer and embedding matrices."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import AddedToken

from cpift.checkpoint.manifest import Block, Manifest, TensorInfo
from cpift.checkpoint.safetensors_io import Array, Checkpoint, write_checkpoint
from cpift.data.chat.template import SAMPLE_ANSWER, SAMPLE_TOOL_CALL, SAMPLE_TOOLS, SAMPLE_USER_MESSAGE, ChatTemplate
from cpift.errors import UserError
from cpift.models.importing.auxiliary_files import update_json_file
from cpift.utils.files import read_json, remove_path

# Tags such as <|im_end|>, <turn|> and <end_of_turn>. Others, such as [INST] and <tool_call>, work as ordinary text.
_SPECIAL_TOKEN = re.compile(r"<[|｜][^\s<>]+>|<[^\s<>]+[|｜]>|<(?:start|begin|end)_of_\w+>")


def find_new_tokens(tokenizer: Any, original_template: object) -> list[str]:
    """Return the special tokens that `tokenizer.chat_template` renders and that the vocabulary lacks.

    Tags in `original_template` are excluded, because the model has learned them as ordinary text.
    """
    template, texts = ChatTemplate(tokenizer), []
    for messages, tools in (
        ([SAMPLE_USER_MESSAGE, SAMPLE_ANSWER | {"reasoning_content": "?"}], None),
        ([{"role": "system", "content": "?"}, SAMPLE_USER_MESSAGE, SAMPLE_ANSWER, SAMPLE_USER_MESSAGE], None),
        ([SAMPLE_USER_MESSAGE, SAMPLE_TOOL_CALL, {"role": "tool", "content": "?"}, SAMPLE_ANSWER], SAMPLE_TOOLS),
    ):
        with suppress(UserError):  # the template may reject system prompts or tools
            messages = template.add_required_call_ids(messages)
            texts.append(template.render_messages(messages, tools, generation_prompt=messages[-1]["role"] == "user"))
    existing = tokenizer.get_added_vocab()
    tags = dict.fromkeys(_SPECIAL_TOKEN.findall(" ".join(texts)))
    return [tag for tag in tags if tag not in existing and tag not in str(original_template)]


def add_special_tokens(directory: Path, tokenizer: Any, tokens: Sequence[str]) -> dict[int, list[int]]:
    """Add `tokens` to `tokenizer` and its files in `directory`. Return, by new id, the ids that spelled the token."""
    spellings, vocabulary = (
        [tokenizer.encode(token, add_special_tokens=False) for token in tokens],
        tokenizer.get_vocab(),
    )
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    tokenizer.add_tokens([AddedToken(token, **flags) for token in tokens], special_tokens=True)
    ids = dict(zip(tokens, tokenizer.convert_tokens_to_ids(tokens), strict=True))

    if not (backend_file := directory / "tokenizer.json").exists():
        tokenizer.backend_tokenizer.save(str(backend_file))
    # tokenizer.json must also list the tokens that only tokenizer_config.json added, or the new ids would shift.
    entries = {
        token_id: {"content": token.content} | {flag: getattr(token, flag) for flag in flags}
        for token_id, token in sorted(tokenizer.added_tokens_decoder.items())
    }
    update_json_file(backend_file, {"added_tokens": [{"id": token_id, **entry} for token_id, entry in entries.items()]})
    # llama.cpp's converter reads these two files for a SentencePiece model.
    update_json_file(directory / "tokenizer_config.json", {"added_tokens_decoder": entries})
    if (legacy_file := directory / "added_tokens.json").exists():
        update_json_file(legacy_file, ids)
    return {ids[token]: spelling for token, spelling in zip(tokens, spellings, strict=True) if token not in vocabulary}


def initialize_token_rows(
    directory: Path, manifest: Manifest, sources: Mapping[str, Mapping[int, Sequence[int]]]
) -> None:
    """Rewrite the weights in `directory` with a row for each new token, enlarging the vocabulary if necessary.

    `sources` maps each tensor that has a row per token, and each new token id, to the ids of the rows to average.
    """
    size = max(manifest.vocabulary, *(token_id + 1 for by_token in sources.values() for token_id in by_token))
    original_directory = directory.rename(directory.with_name(f"{directory.name}-original"))
    original = Checkpoint(original_directory, manifest)

    def build_matrix(info: TensorInfo) -> Array:
        rows = original.tensors[info.name].read_range().reshape(info.shape)
        matrix = np.zeros((size, *info.shape[1:]), rows.dtype)
        matrix[: len(rows)] = rows
        for token_id, source_ids in sources[info.name].items():
            matrix[token_id] = rows[list(source_ids)].astype(np.float32).mean(0)
        return matrix

    matrices = {name: build_matrix(manifest.tensors[name]) for name in sources}

    def read_block(block: Block) -> Array:
        if block.tensor in matrices:
            return matrices[block.tensor].reshape(-1)[block.start : block.stop]
        return original.read_block(block)

    resized = {name: replace(manifest.tensors[name], shape=list(matrix.shape)) for name, matrix in matrices.items()}
    try:
        resized_manifest = replace(manifest, tensors=manifest.tensors | resized)
        write_checkpoint(directory, original_directory, resized_manifest, {}, read_block, threads=1)
    finally:
        remove_path(original_directory)
    if size > manifest.vocabulary:
        config = read_json(directory / "config.json")
        changes: dict[str, Any] = {"vocab_size": size} if "vocab_size" in config or "text_config" not in config else {}
        changes |= {"text_config": config["text_config"] | {"vocab_size": size}} if "text_config" in config else {}
        update_json_file(directory / "config.json", changes)


def select_source_rows(
    model: Any, manifest: Manifest, spellings: Mapping[int, Sequence[int]], stop_ids: Sequence[int], eos_id: int
) -> dict[str, dict[int, Sequence[int]]]:
    """Return the `sources` for `initialize_token_rows`.

    A new row is the mean of the rows in `spellings`, so its logit is at most the maximum of those rows' logits. In the
    head, a new stop token copies the row of `eos_id` instead, so that the model can stop before it is trained.
    """
    head_sources = {token_id: [eos_id] if token_id in stop_ids else ids for token_id, ids in spellings.items()}
    by_parameter = {id(model.get_input_embeddings().weight): dict(spellings)}
    by_parameter |= {id(parameter): head_sources for parameter in model.get_output_embeddings().parameters()}
    parameters = dict(model.named_parameters(remove_duplicate=False))
    return {
        info.name: by_parameter[key]
        for info in manifest.trainable_tensors
        if (key := id(parameters[info.loaded[0]])) in by_parameter and info.shape[0] == manifest.vocabulary
    }
