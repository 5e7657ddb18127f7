"""Decide whether two Hub ids refer to different models.

An adapter has no base weights to compare, only its base model's id. That id may be a quantised copy, a mirror, a former
name or a relative path, so only an id that contradicts the base model's counts as a mismatch.
"""

import re

_QUANTIZATION_PATTERN = re.compile(r"\d+[-_]?bits?|\b(?:int|nf|fp|bf|mxfp|nvfp|q)\d+\w*|\bw\d+a\d+|\bg\d+\b|\b\d+g\b")
_SIZE_PATTERN = re.compile(r"\d[bm]\b")
# Fine-tunes that are published with a base model and have the same tensor shapes.
_VARIANTS = {"instruct": "chat", "chat": "chat", "it": "chat", "coder": "code", "code": "code", "math": "math"}


def are_different_models(first: str, second: str) -> bool:
    names = [
        _QUANTIZATION_PATTERN.sub("", hub_id.split("/")[-1].lower().replace("_", "-")) for hub_id in (first, second)
    ]
    numbers, other_numbers = (set(re.findall(r"\d+(?:\.\d+)?", name)) for name in names)
    if numbers != other_numbers:  # a different size or version, unless one name is only less specific
        return all(map(_SIZE_PATTERN.search, names)) and not (numbers < other_numbers or other_numbers < numbers)
    words, other_words = (set(re.findall(r"[a-z]{2,}", name)) for name in names)
    return bool(words & other_words) and _find_variants(words) != _find_variants(other_words)


def _find_variants(words: set[str]) -> set[str]:
    return {_VARIANTS[word] for word in words & _VARIANTS.keys()}
