"""Writes a model directory's README.md (the model card) and cpift.json (its provenance record)."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from cpift.checkpoint.manifest import Manifest
from cpift.config.job_config import ModelCardConfig
from cpift.errors import UserError
from cpift.report.excluded_rows import describe_excluded_rows
from cpift.training.consolidation_result import METADATA_FILE, ConsolidationResult
from cpift.utils.files import read_json, to_json, write_json
from cpift.utils.format_version import FORMAT_VERSION
from cpift.utils.formatting import format_count
lazy from cpift.report.card_editing import parse_card, replace_evaluation

_RECORDED_PACKAGES = (
    "cpift",
    "torch",
    "transformers",
    "tokenizers",
    "datasets",
    "numpy",
    "numba",
    "pyarrow",
    "snakemake",
)
_USAGE_HEADING = "\nSend it chat messages, so that the saved template is applied:\n"


def build_provenance(source: str, manifest: Manifest, summaries: Mapping[str, Any]) -> dict[str, Any]:
    """Return the base model's source and revision, the data files' hashes and the installed package versions."""
    return {
        "format_version": FORMAT_VERSION,
        "model": {"source": source, "revision": manifest.revision},
        "data_sha256": {task: summary["sha256"] for task, summary in summaries.items()},
        "packages": {
            name: distribution.version for name in _RECORDED_PACKAGES for distribution in distributions(name=name)
        },
    }


def escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|])", r"\\\1", text)


def write_model_card(
    model_directory: Path,
    base_directory: Path,
    card: ModelCardConfig,
    description: str,
    metadata: Mapping[str, Any],
    summaries: Mapping[str, Any],
    outcome: ConsolidationResult | None = None,
    regression_warning: str | None = None,
    scored_counts: Mapping[str, int] | None = None,
) -> None:
    """Write README.md and the provenance record to `model_directory`.

    `description` is one sentence on how the model was produced, and `metadata` is added to the record. `summaries` may
    omit tasks. `regression_warning` is set if the model is worse than the base model. `scored_counts` has each task's
    number of validation rows that the loss in `outcome` was computed on.
    """
    manifest = Manifest.load(base_directory)
    # Users publish the model directory, so the card omits the path of a local base model.
    base_name = manifest.source if manifest.revision else Path(card.model).expanduser().resolve().name
    metadata = {**metadata, "system_prompts": card.systems} | ({"outcome": asdict(outcome)} if outcome else {})
    write_json(model_directory / METADATA_FILE, build_provenance(base_name, manifest, summaries) | metadata)
    lines = [
        "---",
        *([f"base_model: {to_json(base_name)}"] if manifest.revision else []),
        "library_name: transformers",
        "pipeline_tag: text-generation",
        "tags: [cpift]",
        "---",
        f"\n# {escape_markdown(base_name)}, fine-tuned on {format_count(len(card.systems), 'task')}\n",
        *([f"> **{regression_warning.replace('<', '&lt;')}**\n"] if regression_warning else []),
        description,
        *([f"Its mean validation loss is {outcome.final_loss:.4f}.", *outcome.describe_rollbacks()] if outcome else []),
        *_describe_excluded_rows(summaries, scored_counts or {}),
        "The base model's licence and the data's terms apply.\n",
        *_render_task_table(card, summaries, outcome),
        *_render_system_prompts(card),
        _USAGE_HEADING,
        "```python\nfrom transformers import pipeline\n",
        'pipeline("text-generation", "path/to/this/directory")([{"role": "user", "content": "..."}])\n```',
        f"\n`{METADATA_FILE}` records the base model's revision, the data's hashes and the package versions.\n",
    ]
    (model_directory / "README.md").write_text("\n".join(lines), encoding="utf-8")


def _describe_excluded_rows(summaries: Mapping[str, Any], scored_counts: Mapping[str, int]) -> Iterator[str]:
    used_counts = {(task, "validation"): count for task, count in scored_counts.items()}
    return map(escape_markdown, describe_excluded_rows(summaries, used_counts, counts_turns=False))


def _render_task_table(
    card: ModelCardConfig, summaries: Mapping[str, Any], outcome: ConsolidationResult | None
) -> Iterator[str]:
    """Yield the lines of a Markdown table with each task's stage, training rows and tokens."""
    yield "| task | stage | training rows | tokens |\n|---|---|---|---|"
    for stage, tasks in enumerate(outcome.stages, 1) if outcome else [("", list(card.systems))]:
        for task in tasks:
            counts = summaries[task]["splits"]["train"] if task in summaries else None
            sizes = f"{counts['kept']:,} | {counts['tokens']:,}" if counts else " | "
            yield f"| {escape_markdown(task)} | {stage} | {sizes} |"


def _render_system_prompts(card: ModelCardConfig) -> Iterator[str]:
    for task, prompt in card.systems.items():
        if prompt:
            fence = "`" * max([3, *(len(backticks) + 1 for backticks in re.findall("`+", prompt))])
            yield f"\nFor {escape_markdown(task)}, send this system prompt:\n\n{fence}text\n{prompt}\n{fence}"


def write_intermediate_model_card(
    model_directory: Path,
    base_directory: Path,
    card: ModelCardConfig,
    settings: Mapping[str, Any],
    output_directory: Path,
    description: str,
) -> None:
    """Write the card of a backbone, fused model or baseline, recording the job's `settings`.

    The data summaries are read from `output_directory` and are not rule inputs, so that a changed summary does not
    retrain the model.
    """
    paths = {task: output_directory / ".cpift/held-out/summaries" / f"{task}.json" for task in card.systems}
    summaries = {task: read_json(path) for task, path in paths.items() if path.exists()}
    write_model_card(model_directory, base_directory, card, description, {"settings": settings}, summaries)


def write_adapter_card(adapter_directory: Path, final_directory: Path, rank: int) -> None:
    """Copy the final model's card and record to `adapter_directory`, adding `rank` and PEFT usage instructions.

    The final model's scores are removed, because the adapter only approximates that model.
    """
    write_json(adapter_directory / METADATA_FILE, read_json(final_directory / METADATA_FILE) | {"adapter_rank": rank})
    try:
        card = parse_card((final_directory / "README.md").read_text(encoding="utf-8"))
    except UserError as error:
        raise UserError(f"cannot copy the card {final_directory / 'README.md'}: {error}. Correct it.") from None
    replace_evaluation(card)
    card.data["library_name"] = "peft"
    usage = f"""
This LoRA adapter of rank {rank} holds the fine-tuned model's weight update. The loss above is the full model's.
Load `base_model` with the class that its config.json names under `architectures`.
Load the tokenizer from this directory, because it has the chat template used in training:

```python
tokenizer = transformers.AutoTokenizer.from_pretrained("path/to/this/directory")
if len(tokenizer) > base_model.get_input_embeddings().num_embeddings:  # the template added tokens
    base_model.resize_token_embeddings(len(tokenizer))
model = peft.PeftModel.from_pretrained(base_model, "path/to/this/directory")
```
"""
    card.text = card.text.partition(_USAGE_HEADING)[0] + usage
    card.save(adapter_directory / "README.md")
