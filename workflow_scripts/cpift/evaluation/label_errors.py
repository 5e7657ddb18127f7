"""Finds likely label errors: training rows whose answers have a high loss even after training on them."""

import sys
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from cpift.data.dataset import SOURCE_LOCATION_SCHEMA, Example, read_examples
from cpift.data.decontamination import TokenTablePaths
from cpift.evaluation.centroid_margins import compute_centroid_margins
from cpift.evaluation.metrics.structured import are_class_labels, normalize_label
from cpift.evaluation.predict import (
    compute_likelihoods,
    compute_max_new_tokens,
    decode_greedy_answers,
    load_chat_format_and_stop_ids,
)
from cpift.models.model import LoadedModel
from cpift.resources.constants import MAX_LABEL_ERROR_ROWS
from cpift.utils.parquet import Row, open_table
from cpift.utils.seeding import derive_seed

LABEL_ERROR_SCHEMA = pa.schema(
    [
        ("task", pa.string()),
        *SOURCE_LOCATION_SCHEMA,
        *((name, pa.string()) for name in ("prompt", "reference", "prediction")),
    ]
).append(pa.field("loss", pa.float64()))
_MAX_ROWS_PER_TASK = 100


def _supervise_last_answer(example: Example) -> tuple[int, Example]:
    """Return the start index of the last answer, and a copy of `example` whose loss mask covers only that answer."""
    start = int(np.flatnonzero(~example.loss_mask).max(initial=0)) + 1
    return start, example._replace(loss_mask=np.arange(len(example.input_ids)) >= start)


def _scale_to_unit_variance(values: np.ndarray) -> np.ndarray:
    return values / (float(values.std()) or 1)


class _Candidate(NamedTuple):
    row: Row
    example: Example
    answer_start: int
    argmax_ids: np.ndarray
    max_new_tokens: int


def find_label_errors(model: LoadedModel, tables: Mapping[str, TokenTablePaths]) -> list[Row]:
    """Return the training rows that `model` predicts incorrectly, by task and descending label error score."""
    chat, stop_token_ids = load_chat_format_and_stop_ids(model)

    def parse_answer(prompt: np.ndarray, answer: list[int]) -> str:
        return chat.response_format.parse_response_ids(
            prompt.tolist(), [token for token in answer if token not in stop_token_ids]
        )

    candidates = [
        candidate
        for task, table in tables.items()
        for candidate in _select_candidates(model, task, table, parse_answer)
    ]
    if not candidates:
        return []
    rows, examples, starts, argmax_ids, limits = zip(*candidates, strict=True)
    # Generate for all tasks together, because a nearly empty batch takes almost as long as a full batch.
    answers = decode_greedy_answers(model, examples, starts, argmax_ids, limits, stop_token_ids)
    for row, example, start, answer in zip(rows, examples, starts, answers, strict=True):
        prompt = example.input_ids[:start]
        prompt_text = chat.tokenizer.decode(prompt.tolist()).removesuffix(chat.response_format.prompt_suffix)
        row |= {"prompt": prompt_text, "prediction": parse_answer(prompt, answer)}
    return list(rows)


def _select_candidates(
    model: LoadedModel, task: str, table: TokenTablePaths, parse_answer: Callable[[np.ndarray, list[int]], str]
) -> Iterator[_Candidate]:
    """Yield the incorrectly predicted rows of a sample of `table`, by descending label error score.

    The score is the loss per token, plus the centroid margin for a classification task, each at unit variance.
    """
    rows = read_examples(table.tokens, sys.maxsize)
    sampled_indices = np.sort(
        np.random.default_rng(derive_seed("disputes")).permutation(len(rows))[:MAX_LABEL_ERROR_ROWS]
    )
    starts, examples = zip(*(_supervise_last_answer(rows[index]) for index in sampled_indices), strict=True)
    sums, argmax_ids = compute_likelihoods(model, examples)
    prompts = [example.input_ids[:start] for example, start in zip(examples, starts, strict=True)]
    references = [
        parse_answer(prompt, example.input_ids[len(prompt) :].tolist())
        for prompt, example in zip(prompts, examples, strict=True)
    ]
    # Use the loss per token, since the summed loss would rank long labels above incorrect labels.
    losses = np.array([totals["loss_sum"] / totals["tokens"] for totals in sums])
    label_error_scores = _scale_to_unit_variance(losses)
    if are_class_labels(references):
        label_error_scores += _scale_to_unit_variance(
            compute_centroid_margins(prompts, list(map(normalize_label, references)))
        )
    incorrect_indices = [index for index, totals in enumerate(sums) if totals["right_tokens"] < totals["tokens"]]
    top_indices = sorted(incorrect_indices, key=lambda index: -label_error_scores[index])[:_MAX_ROWS_PER_TASK]
    max_new_tokens = compute_max_new_tokens(max(totals["tokens"] for totals in sums))
    assert table.provenance
    locations = (
        open_table(table.provenance).read(SOURCE_LOCATION_SCHEMA.names).take(sampled_indices[top_indices]).to_pylist()
    )
    for index, location in zip(top_indices, locations, strict=True):
        row = location | {"task": task, "reference": references[index], "loss": float(losses[index])}
        yield _Candidate(row, examples[index], starts[index], argmax_ids[index], max_new_tokens)
