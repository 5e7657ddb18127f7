"""Replaces the parts of a model card that depend on the evaluation, and keeps everything that the user added."""

import re
from collections.abc import Sequence

import yaml
from huggingface_hub import EvalResult, ModelCard

from cpift.errors import UserError, summarize_error

GENERATOR_ARGS = {"generator": "cpift"}  # in the `metric_args` of each result that cpift writes
_BEGIN_MARKER, _END_MARKER = "<!-- cpift: begin generated section -->", "<!-- cpift: end generated section -->"
_SECTION_PATTERN = re.compile(f"\n?{_BEGIN_MARKER}.*?{_END_MARKER}\n?", re.DOTALL)


def parse_card(text: str) -> ModelCard:
    """Parse a model card. Raise UserError if its metadata is invalid."""
    try:
        return ModelCard(text)
    except (ValueError, TypeError, yaml.YAMLError) as error:
        raise UserError(f"its metadata is invalid: {summarize_error(error)}") from None


def replace_evaluation(
    card: ModelCard, section: str = "", eval_results: Sequence[EvalResult] = (), model_name: str | None = None
) -> None:
    """Replace the generated section of `card` and the generated results in `model-index`. By default, remove both."""
    block = f"\n{_BEGIN_MARKER}\n\n{section}\n\n{_END_MARKER}\n" if section else ""
    card.text, match_count = _SECTION_PATTERN.subn(lambda _: block, card.text, count=1)
    card.text += "" if match_count else block
    user_results = [
        result
        for result in card.data["eval_results"] or ()
        if not GENERATOR_ARGS.items() <= (result.metric_args or {}).items()
    ]
    card.data["eval_results"] = [*eval_results, *user_results] or None
    card.data["model_name"] = (card.data["model_name"] or model_name) if card.data["eval_results"] else None
