"""Text metrics, which score one prediction from 0 to 1, and metric loading. No metric executes model output."""

import importlib.util
import logging
import pkgutil
import re
import runpy
import string
import unicodedata
from collections.abc import Callable
from functools import cache, partial
from numbers import Real
from types import SimpleNamespace
from typing import Any

import numpy as np
lazy from codebleu import calc_codebleu
lazy from rouge_score.rouge_scorer import RougeScorer

from cpift.config.metrics import get_metric_spec
from cpift.errors import UserError, summarize_error

Metric = Callable[[str, str], float]  # prediction, reference

MINUS_SIGNS = str.maketrans(dict.fromkeys("\u2010\u2011\u2012\u2013\u2212\ufe63\uff0d", "-"))
# Thai, Lao, Burmese, Khmer, kana and Han are written without spaces, so each character counts as a word.
_UNSPACED = re.compile(r"([\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff])")
# Punctuation that changes the meaning: 3.5, 1/2, 12:30, -5, .5, C++ and C#.
_MEANINGFUL_MARK = re.compile(r"((?<=\d)[.:/-](?=\d)|(?<![a-z\d.])(?:-\.?|\.)(?=\d)|(?<=[a-z])[+#]+(?!\w))")
_ARTICLES = {"a", "an", "the"}


def exact_match(prediction: str, reference: str) -> float:
    """Return 1 if the texts are equal, ignoring surrounding whitespace, Unicode composition and line endings."""
    actual, expected = (unicodedata.normalize("NFC", text).strip().splitlines() for text in (prediction, reference))
    return float(actual == expected)


def _normalize_text(text: str) -> str:
    """Apply NFKC and case folding, and put spaces around the characters of scripts that use no spaces."""
    return _UNSPACED.sub(r" \1 ", unicodedata.normalize("NFKC", text).translate(MINUS_SIGNS).casefold())


def _tokenize_for_rouge(text: str) -> list[str]:
    """Split `text` as rouge_score's tokenizer does for ASCII, but keep the non-ASCII letters that it drops."""
    return "".join(
        character if unicodedata.category(character)[0] in "LMN" else " " for character in _normalize_text(text)
    ).split()


def _tokenize_for_squad(text: str) -> list[str]:
    """Split `text` into words without punctuation and articles, as SQuAD does. A lone article such as "A" is kept."""
    parts = _MEANINGFUL_MARK.split(_normalize_text(text))
    parts[::2] = [
        "".join(
            character
            for character in part
            if character not in string.punctuation and unicodedata.category(character)[0] != "P"
        )
        for part in parts[::2]
    ]
    words = "".join(parts).split()
    return [word for word in words if word not in _ARTICLES] or words


@cache
def _get_rouge_scorer(variant: str, tokenize: Callable[[str], list[str]]) -> Any:
    return RougeScorer([variant], tokenizer=SimpleNamespace(tokenize=tokenize))


def _compute_rouge(variant: str, tokenize: Callable[[str], list[str]], prediction: str, reference: str) -> float:
    """Return the F-measure of the ROUGE `variant`, or exact match if `reference` has no tokens."""
    if not tokenize(reference):
        return exact_match(prediction, reference)
    return float(_get_rouge_scorer(variant, tokenize).score(reference, prediction)[variant].fmeasure)


def f1(prediction: str, reference: str) -> float:
    """Return SQuAD's token F1, computed as ROUGE-1 with SQuAD's tokenization."""
    return _compute_rouge("rouge1", _tokenize_for_squad, prediction, reference)


def rouge_l(prediction: str, reference: str) -> float:
    return _compute_rouge("rougeL", _tokenize_for_rouge, prediction, reference)


def codebleu(prediction: str, reference: str, language: str) -> float:
    for module in ("codebleu", f"tree_sitter_{language}"):
        if not module.isidentifier() or not importlib.util.find_spec(module):
            raise UserError(
                f"`metric: codebleu` needs the package {module}; see the `codebleu` extra in docs/evaluation.md"
            )
    if not prediction.strip():  # the library gives 0.25 when neither text has any data flow
        return 0.0
    logging.disable(logging.WARNING)  # codebleu warns about every snippet without data flow
    try:
        return float(calc_codebleu([reference], [prediction], language)["codebleu"])
    finally:
        logging.disable(logging.NOTSET)


def _call_custom_metric(function: Metric, name: str, prediction: str, reference: str) -> float:
    """Call a user's metric `function`. Raise UserError if it fails or does not return a number from 0 to 1."""
    try:
        value = function(prediction, reference)
    except Exception as error:
        raise UserError(f"metric {name} failed on {prediction[:60]!r}: {error!r}. Fix it to accept any text.") from None
    if not isinstance(value, Real | np.bool_) or not 0 <= float(value) <= 1:
        raise UserError(f"metric {name} returned {value!r}; it must return a number from 0 to 1")
    return float(value)


def load_metric(name: str, language: str = "python") -> Metric:
    """Return the built-in metric `name`, or the custom metric `path.py:function`. CodeBLEU parses `language`."""
    kind = get_metric_spec(name)
    if kind.file is None:
        function = pkgutil.resolve_name(kind.implementation)
        return partial(function, language=language) if kind.takes_language else function
    try:
        function = runpy.run_path(kind.file)[name.rpartition(":")[2]]
    except Exception as error:
        raise UserError(
            f"metric {name} does not load: {type(error).__name__}: {summarize_error(error)}. "
            "Check the file path and the function name."
        ) from None
    if not callable(function):
        raise UserError(f"metric {name} is not a function; it must be a function(prediction, reference)")
    return partial(_call_custom_metric, function, name)
