"""Find the special tokens that a model must learn to generate and that pretraining left untrained."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from cpift.checkpoint.manifest import Manifest, TensorInfo
from cpift.checkpoint.safetensors_io import Array, Checkpoint
from cpift.data.dataset import Example
from cpift.models.lora.tracing import computes_linear_map
from cpift.utils.files import read_json

_COMPARED_COLUMN_COUNT = 256  # enough to estimate a distance between rows
# Both thresholds are relative to the median distance of a row from the mean row. The nearest neighbour of <|im_end|> is
# at 0.02 in SmolLM2-135M and 0.20 in its instruct version; for 99% of ordinary tokens it is at over 0.49.
_DUPLICATE_DISTANCE, _INITIAL_DISTANCE = 0.1, 0.25


def select_token_layers(embedding: Any, head: Any) -> list[Any]:
    """Return which of `embedding` and `head` support training single rows: the output must be linear in the rows."""
    if not (isinstance(head, nn.Linear) and computes_linear_map(head)):
        return []
    if type(embedding).forward is nn.Embedding.forward or hasattr(embedding, "embed_scale"):
        return [embedding, head]
    return [] if head.weight is embedding.weight else [head]


def find_untrained_rows(matrix: Array, candidates: Sequence[int]) -> list[int]:
    """Return the `candidates` whose row of the head `matrix` is close to another row, to the mean row or to zero.

    No hidden state gives such a token a much higher logit than all others. Tokens that are absent from pretraining
    end with nearly equal rows, and tokens that are added afterwards start at the mean or near zero.
    """
    rows = matrix[:, :_COMPARED_COLUMN_COUNT].astype(np.float32)
    mean = rows.mean(0)
    rows -= mean
    squared_norms = np.einsum("ij,ij->i", rows, rows)
    median = np.median(squared_norms)

    def is_untrained(index: int) -> bool:
        squared_distances = np.delete(squared_norms - 2 * (rows @ rows[index]) + squared_norms[index], index)
        squared_initial_distance = min(squared_norms[index], np.square(rows[index] + mean).sum())
        return bool(
            squared_distances.min() < _DUPLICATE_DISTANCE**2 * median
            or squared_initial_distance < _INITIAL_DISTANCE**2 * median
        )

    return list(filter(is_untrained, candidates))


def _read_added_token_ids(base: Path) -> set[int]:
    """Return the ids of the added tokens and the stop tokens, without building the tokenizer."""
    files = (base / f"{name}.json" for name in ("tokenizer", "tokenizer_config", "generation_config"))
    tokenizer, config, generation = (read_json(file) if file.exists() else dict[str, Any]() for file in files)
    return {
        *(token["id"] for token in tokenizer.get("added_tokens", ())),
        *map(int, config.get("added_tokens_decoder", ())),
        *np.atleast_1d(generation.get("eos_token_id", [])).tolist(),
    }


def find_untrained_tokens(base: Path, manifest: Manifest, head: TensorInfo, examples: Iterable[Example]) -> list[int]:
    """Return the tokens that were added for the chat template, and the untrained special targets of `examples`.

    Whether a token is untrained is inferred from its row of the base model's `head`.
    """
    is_target = np.zeros(manifest.vocabulary, bool)
    for example in examples:
        is_target[example.target_ids] = True
    added_ids = _read_added_token_ids(base)
    candidates = [index for index in np.flatnonzero(is_target).tolist() if index in added_ids]
    if not candidates:
        return manifest.added_token_ids
    matrix = Checkpoint(base, manifest).tensors[head.name].read_range().reshape(head.shape)
    return sorted({*manifest.added_token_ids, *find_untrained_rows(matrix, candidates)})
