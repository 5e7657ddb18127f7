"""A few prompts unrelated to any task, whose answers show a reader what a model has forgotten."""

from pathlib import Path

from cpift.models.model import LoadedModel
from cpift.retention.sampler import BaseModelSampler
from cpift.utils.parquet import Row, read_rows, write_table

_PROMPTS_FILE = "prompts.parquet"
_MAX_ANSWER_TOKENS = 48
_REQUESTS = (
    "Why is the sky blue?",
    "Give me three tips for sleeping better.",
    "Describe how to make a cup of tea.",
    "What is the difference between a lake and a river?",
)
_TEXT_OPENINGS = (
    "The sky looks blue because",
    "Three tips for sleeping better:",
    "To make a cup of tea,",
    "Unlike a river, a lake",
)


def write_general_prompts(directory: Path, sampler: BaseModelSampler, is_chat_model: bool) -> None:
    """Write requests for a chat model, or else openings of texts, with their tokens."""
    prompts, encode = (
        (_REQUESTS, sampler.encode_request) if is_chat_model else (_TEXT_OPENINGS, sampler.tokenizer.encode)
    )
    write_table(directory / _PROMPTS_FILE, [{"prompt": prompt, "input_ids": encode(prompt)} for prompt in prompts])


def answer_general_prompts(directory: Path, model: LoadedModel) -> list[Row]:
    """Return each prompt in `directory` with the greedy answer of `model`."""
    sampler = BaseModelSampler(model, _MAX_ANSWER_TOKENS, seed=0)
    rows = [row for row in read_rows(directory / _PROMPTS_FILE) if len(row["input_ids"]) < sampler.max_length]
    answers = sampler.generate_continuations([row["input_ids"] for row in rows], _MAX_ANSWER_TOKENS, sampler.stop_ids)
    return [
        {
            "prompt": row["prompt"],
            "answer": sampler.tokenizer.decode(tokens, skip_special_tokens=True).strip(),
            "is_finished": tokens[-1] in sampler.stop_ids,
        }
        for row, tokens in zip(rows, answers, strict=True)
    ]
