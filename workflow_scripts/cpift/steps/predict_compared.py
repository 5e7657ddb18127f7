"""Compute an external model's losses and answers on the held-out rows, with that model's template and tokenizer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from cpift.config.evaluation_job import PredictionJobConfig
from cpift.errors import UserError
from cpift.utils.files import read_json
from cpift.utils.job_context import JobContext
lazy from cpift.checkpoint.safetensors_io import Checkpoint
lazy from cpift.data.provenance import retokenize_turns
lazy from cpift.evaluation.predict import (
    build_held_out_task,
    compute_max_new_tokens,
    load_chat_format_and_stop_ids,
    predict_held_out_rows,
)
lazy from cpift.evaluation.scoring import OUTPUT_SCHEMA
lazy from cpift.models.factory import allocate_inference_model
lazy from cpift.utils.parquet import write_table

_DEFAULT_MAX_LENGTH = 1 << 15  # in tokens, for a model whose config has no position limit


@dataclass(frozen=True, kw_only=True)
class PredictComparedConfig(PredictionJobConfig):
    resource_class = "inference"


def run(
    job_config: PredictComparedConfig,
    context: JobContext,
    *,
    base: Path,
    validation: Sequence[Path],
    test: Sequence[Path],
    validation_origins: Sequence[Path],
    test_origins: Sequence[Path],
    summary: Sequence[Path],
    table: Path,
) -> None:
    """Retokenize the held-out tables for the external model in `base`, and write its predictions to `table`."""
    loaded_model = allocate_inference_model(base, job_config.compute, context)
    loaded_model.load_weights(Checkpoint(base, loaded_model.manifest).read_block, context.threads)
    chat_format, tasks = load_chat_format_and_stop_ids(loaded_model)[0], []
    max_length = loaded_model.manifest.max_positions or _DEFAULT_MAX_LENGTH
    splits = zip(validation, validation_origins, strict=True), zip(test, test_origins, strict=True)
    for name, path, *sources in zip(job_config.tasks, summary, *splits, strict=True):
        tables, provenance_tables = zip(*sources, strict=True)
        task = build_held_out_task(name, read_json(path), tables, **job_config.get_task_options(name))
        try:
            turns_by_split = {
                split: retokenize_turns(turns, provenance_table, chat_format, max_length)
                for (split, turns), provenance_table in zip(task.turns.items(), provenance_tables, strict=True)
            }
        except UserError as error:
            raise UserError(f"compare: {base.name} cannot read task {name!r}: {error}") from None
        limit = task.max_new_tokens
        if limit and job_config.max_new_tokens == "auto":  # this tokenizer may need more tokens for the same answers
            lengths = (turn.end - turn.start for turns in turns_by_split.values() for turn in turns)
            limit = max(limit, compute_max_new_tokens(max(lengths, default=0)))
        tasks.append(replace(task, turns=turns_by_split, max_new_tokens=limit))
    write_table(table, predict_held_out_rows(loaded_model, tasks), OUTPUT_SCHEMA)
