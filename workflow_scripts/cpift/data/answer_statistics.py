"""Infers from a task's reference answers whether exact match is a suitable metric."""

import re
from collections import Counter
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

_MAX_SHORT_ANSWER_TOKENS = 48
_MAX_SHORT_ANSWER_CHARACTERS = 100  # An alternative limit, for tokenizers that split text into very short tokens.
_MIN_SENTENCE_WORDS = 4
# Lowercase text without final punctuation and with fewer words is usually a label.
_MIN_UNPUNCTUATED_SENTENCE_WORDS = 6
_MAX_FREE_TEXT_FRACTION = 1 / 3
_PUNCTUATION = ".,;:!?\"'“”‘’()¿¡।،"
_WORD = re.compile(r"[^\W\d_]+(?:[-'’][^\W\d_]+)*")
_COMBINING_MARKS = re.compile(
    r"[\u0300-\u036f\u0591-\u05c7\u064b-\u065f\u0900-\u0dff]"
)  # Diacritics and vowel signs, which `\w` does not match.
_UNSPACED_SCRIPT = re.compile(
    r"[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]"
)  # Scripts without spaces between words. A word has about two characters.


class ReferenceAnswer(NamedTuple):
    prompt: str
    text: str
    token_count: int  # Before truncation.
    is_tool_call: bool = False


def is_exact_match_suitable(references: Sequence[ReferenceAnswer]) -> bool:
    """Return True if the answers are labels, numbers, codes, extracts from the prompt or structured data.

    Return False for free text, because a sentence has many correct wordings.
    """
    unique_references = [reference for reference in dict.fromkeys(references) if reference.prompt]
    if not unique_references:
        return False
    answer_counts = Counter(reference.text.strip() for reference in unique_references)
    # A closed set of labels.
    if sum(count for count in answer_counts.values() if count > 2) > 2 * len(unique_references) / 3:
        return True
    median_tokens = median(reference.token_count for reference in unique_references)
    median_characters = median(len(reference.text) for reference in unique_references)
    if median_tokens > _MAX_SHORT_ANSWER_TOKENS and median_characters > _MAX_SHORT_ANSWER_CHARACTERS:
        return False
    sample = unique_references[:: len(unique_references) // 2000 + 1]
    return sum(map(_is_free_text, sample)) < _MAX_FREE_TEXT_FRACTION * len(sample)


def _is_free_text(reference: ReferenceAnswer) -> bool:
    """Return whether the answer is prose or source code that is not copied from its prompt."""
    text, prompt = reference.text.strip(), reference.prompt.casefold()
    if text.startswith(("{", "[", "<")) or text.casefold() in prompt:
        return False
    if re.search(r"\n[ \t]+\S", text):  # Indented lines indicate source code, which has many correct forms.
        return True
    if len(_UNSPACED_SCRIPT.findall(text)) >= 2 * _MIN_SENTENCE_WORDS:
        return True
    # In `name: value`, skip the field name and classify only the value.
    pieces = [piece.strip(_PUNCTUATION) for piece in _COMBINING_MARKS.sub("a", text).split() if not piece.endswith(":")]
    words = [piece.casefold() for piece in pieces if _WORD.fullmatch(piece) and not piece.isupper()]
    is_list = len(re.findall("[,;]", text)) >= len(pieces) / 2
    is_copied = set(words) <= set(_WORD.findall(_COMBINING_MARKS.sub("a", prompt)))
    min_words = _MIN_UNPUNCTUATED_SENTENCE_WORDS if text.islower() and text[-1].isalnum() else _MIN_SENTENCE_WORDS
    return len(words) >= max(min_words, 0.6 * len(pieces)) and not is_list and not is_copied
