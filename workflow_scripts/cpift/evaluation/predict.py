"""Computes a model's losses and generated answers on held-out examples."""

import logging
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import groupby
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from cpift.config.metrics import AUTO, get_metric_spec, resolve_metrics
from cpift.data.chat.tokenization import ChatFormat
from cpift.data.chat.tokenizer import load_tokenizer
from cpift.data.dataset import Example
from cpift.data.held_out_turns import HeldOutTurn, read_held_out_turns
from cpift.evaluation.generation import GenerationRequest, generate_tokens
from cpift.evaluation.scoring import OUTPUT_SCHEMA
from cpift.evaluation.validation import run_teacher_forcing
from cpift.models.model import LoadedModel
from cpift.utils.files import read_json
from cpift.utils.parquet import Row

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class HeldOutTask:
    name: str
    turns: Mapping[str, Sequence[HeldOutTurn]]  # by split
    max_new_tokens: int | None  # None if the task's metrics need no generated answers


class _PendingAnswer(NamedTuple):
    """A turn whose answer is still to be generated and written to `row`."""

    row: Row
    example: Example
    start: int
    argmax_ids: np.ndarray
    max_new_tokens: int


def compute_max_new_tokens(longest_answer: int) -> int:
    """Return the value of `max_new_tokens: auto` for a task whose longest answer has `longest_answer` tokens."""
    return longest_answer * 5 // 4 + 2


def build_held_out_task(
    task: str,
    summary: Mapping[str, Any],
    tables: Sequence[Path],
    *,
    generates: bool | Literal["auto"],
    max_new_tokens: int | Literal["auto"],
    max_validation_examples: int,
    max_test_examples: int,
    seed: int,
) -> HeldOutTask:
    """Build a HeldOutTask from the validation and test `tables`, resolving `auto` values from the data `summary`."""
    max_examples = {"validation": max_validation_examples, "test": max_test_examples}
    if generates == AUTO:
        generates = any(get_metric_spec(name).needs_generation for name in resolve_metrics([AUTO], summary))
    limit = compute_max_new_tokens(summary["longest_answer"]) if max_new_tokens == "auto" else max_new_tokens
    turns = {
        split: read_held_out_turns(table, max_turns, seed)
        for (split, max_turns), table in zip(max_examples.items(), tables, strict=True)
    }
    return HeldOutTask(task, turns, limit if generates else None)


def load_chat_format_and_stop_ids(model: LoadedModel) -> tuple[ChatFormat, set[int]]:
    chat = ChatFormat(load_tokenizer(model.base_directory, model.manifest.trust_remote_code))
    return chat, {*chat.stop_token_ids, *read_json(model.base_directory / "generation_config.json")["eos_token_id"]}


def predict_held_out_rows(model: LoadedModel, tasks: Sequence[HeldOutTask]) -> list[Row]:
    """Return one row of OUTPUT_SCHEMA for each turn of `tasks`."""
    output_rows: list[Row] = []
    pending_answers: list[_PendingAnswer] = []
    load_chat = cache(partial(load_chat_format_and_stop_ids, model))
    with model.fixed_weights():
        for task in tasks:
            turns = [turn for split_turns in task.turns.values() for turn in split_turns]
            splits = [split for split, split_turns in task.turns.items() for _ in split_turns]
            for split, turn, (example, losses, argmax_ids) in zip(
                splits, turns, _score_turns(model, turns), strict=True
            ):
                needs_parsing = task.max_new_tokens or turn.later_answer_count
                row = _sum_likelihoods(losses, argmax_ids, example.input_ids[turn.start : turn.end]) | {
                    "task": task.name,
                    "split": split,
                    "example": turn.example_index,
                    "later_answers": turn.later_answer_count,
                    "prompt": turn.prompt,
                    "reference": _parse_reference(turn, *load_chat()) if needs_parsing else turn.reference,
                }
                output_rows.append(row)
                if task.max_new_tokens:
                    pending_answers.append(_PendingAnswer(row, example, turn.start, argmax_ids, task.max_new_tokens))
            log.info(f"{task.name}: scored {len(turns)} examples")
        # Generate for all tasks together, because a nearly empty batch takes almost as long as a full batch.
        if pending_answers:
            _generate_answers(model, pending_answers, *load_chat())
    return [{name: row.get(name) for name in OUTPUT_SCHEMA.names} for row in output_rows]


def _score_turns(model: LoadedModel, turns: Sequence[HeldOutTurn]) -> Iterator[tuple[Example, np.ndarray, np.ndarray]]:
    """Yield the example that each turn was scored in, with the turn's losses and argmax tokens.

    Consecutive turns of one example share a forward pass.
    """
    groups, examples = [list(group) for _, group in groupby(turns, lambda turn: id(turn.example))], []
    for group in groups:
        loss_mask = np.zeros(group[-1].end, bool)
        for turn in group:
            loss_mask[turn.start : turn.end] = True
        examples.append(Example(group[0].example.input_ids[: len(loss_mask)], loss_mask))
    for group, example, outputs in zip(groups, examples, _score_tokens(model, examples), strict=True):
        boundaries = np.cumsum([turn.end - turn.start for turn in group[:-1]], dtype=int)
        for losses, argmax_ids in zip(*(np.split(values, boundaries) for values in outputs), strict=True):
            yield example, losses, argmax_ids


def _score_tokens(model: LoadedModel, examples: Sequence[Example]) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the loss and the argmax token of each supervised position, in the order of `examples`."""
    scored = run_teacher_forcing(model, examples) if examples else ()
    outputs = {id(example): (losses, argmax_ids) for example, losses, argmax_ids in scored}
    return [outputs[id(example)] for example in examples]


def _sum_likelihoods(losses: np.ndarray, argmax_ids: np.ndarray, target_ids: np.ndarray) -> Row:
    return {
        "tokens": len(target_ids),
        "right_tokens": int((argmax_ids == target_ids).sum()),
        "loss_sum": float(losses.sum(dtype=np.float64)),
    }


def _parse_reference(turn: HeldOutTurn, chat: ChatFormat, stop_token_ids: Collection[int]) -> str:
    """Return the reference text of `turn`, by parsing its supervised tokens as a generated answer is parsed."""
    prompt, supervised = (ids.tolist() for ids in np.split(turn.example.input_ids[: turn.end], [turn.start]))
    # A reference truncated at max_length has no stop token; keep the table's full reference text in that case.
    end = next((position for position, token in enumerate(supervised) if token in stop_token_ids), 0)
    return chat.response_format.parse_response_ids(prompt, supervised[:end]) or turn.reference


def _generate_answers(
    model: LoadedModel, pending_answers: Sequence[_PendingAnswer], chat: ChatFormat, stop_token_ids: Collection[int]
) -> None:
    """Set each row's `prediction` and `calls`."""
    start_time = time.monotonic()
    rows, examples, starts, argmax_ids, limits = zip(*pending_answers, strict=True)
    answers = decode_greedy_answers(model, examples, starts, argmax_ids, limits, stop_token_ids)
    for row, example, start, answer in zip(rows, examples, starts, answers, strict=True):
        exchange = chat.response_format.decode_exchange(example.input_ids[:start].tolist(), answer)
        row["prediction"] = chat.response_format.parse_response(*exchange)
        row["calls"] = chat.tool_call_parser.serialize_calls(*exchange)
    log.info(f"generated {len(rows)} answers in {time.monotonic() - start_time:.0f} s")


def compute_likelihoods(model: LoadedModel, examples: Sequence[Example]) -> tuple[list[Row], list[np.ndarray]]:
    """Return each example's token counts and summed loss, and its argmax token at each supervised position."""
    outputs = _score_tokens(model, examples)
    rows = [_sum_likelihoods(*output, example.target_ids) for example, output in zip(examples, outputs, strict=True)]
    return rows, [argmax_ids for _, argmax_ids in outputs]


def decode_greedy_answers(
    model: LoadedModel,
    examples: Sequence[Example],
    answer_starts: Sequence[int],
    argmax_ids: Sequence[np.ndarray],
    token_limits: Sequence[int],
    stop_token_ids: Collection[int],
) -> list[list[int]]:
    """Return the greedy decoding of the answer that starts at each of `answer_starts`, without the stop token.

    `argmax_ids` has each answer's teacher-forced predictions. These equal greedy decoding up to and including the first
    token that differs from the reference, so only the remainder is generated. A correct answer needs no generation.
    """
    answers, requests = [], {}
    for index, (example, start, predicted_ids, max_new_tokens) in enumerate(
        zip(examples, answer_starts, argmax_ids, token_limits, strict=True)
    ):
        reference = example.input_ids[start : start + len(predicted_ids)]
        limit = min(max_new_tokens, (model.manifest.max_positions or start + max_new_tokens) - start)
        ends = np.flatnonzero((predicted_ids != reference) | np.isin(predicted_ids, list(stop_token_ids)))
        prefix = predicted_ids[: min(ends[0] + 1 if len(ends) else limit, limit)].tolist()
        # With length-dependent RoPE scaling, teacher forcing may have used other frequencies than decoding uses.
        if not model.has_same_rope(start, len(example.input_ids)):
            prefix = []
        answers.append(prefix)
        if not prefix or (prefix[-1] not in stop_token_ids and len(prefix) < limit):
            requests[index] = GenerationRequest(example.input_ids[:start].tolist() + prefix, limit - len(prefix))
    for index, continuation in zip(
        requests, generate_tokens(model, list(requests.values()), stop_token_ids), strict=True
    ):
        answers[index] += continuation
    return [answer[:-1] if answer[-1] in stop_token_ids else answer for answer in answers]
