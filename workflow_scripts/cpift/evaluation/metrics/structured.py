"""Metrics for JSON answers and for classification labels."""

import json
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
lazy from scipy.optimize import linear_sum_assignment

from cpift.evaluation.intervals import WeightedScores
from cpift.utils.parquet import Row

_NOT_JSON = object()

_MAX_LABEL_COUNT, _MAX_LABEL_LENGTH = 200, 80


def _reject_constant(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")


def _parse_json(text: str) -> Any:
    """Parse `text` strictly, returning _NOT_JSON if it is invalid. A code fence or a comment makes it invalid."""
    try:
        return json.loads(unicodedata.normalize("NFC", text), parse_constant=_reject_constant)
    except ValueError, RecursionError:
        return _NOT_JSON


def json_valid(prediction: str, reference: str) -> float:
    """Return 1 if `prediction` is valid JSON. If `reference` is an object or a list, the type must also match."""
    actual, expected = _parse_json(prediction), _parse_json(reference)
    return float(actual is not _NOT_JSON and (not isinstance(expected, dict | list) or type(actual) is type(expected)))


def _has_members(value: Any) -> bool:
    return bool(value) and isinstance(value, dict | list)


def _get_leaf_key(value: Any) -> tuple[bool, Any]:
    """Return a hashable key for a scalar or an empty container, under which `true` differs from 1."""
    return isinstance(value, bool), type(value) if isinstance(value, dict | list) else value


def _count_leaves(document: Any) -> int:
    leaf_count, stack = 0, [document]
    while stack:
        if _has_members(value := stack.pop()):
            stack += value.values() if isinstance(value, dict) else value
        else:
            leaf_count += 1
    return leaf_count


def _count_matching_leaves(actual: Any, expected: Any) -> int:
    """Count the equal leaves under equal keys, pairing list items one to one to maximize the count."""
    if not (_has_members(actual) and _has_members(expected)):
        return int(actual == expected and _get_leaf_key(actual) == _get_leaf_key(expected))
    if type(actual) is not type(expected):
        return 0
    if isinstance(actual, dict):
        return sum(_count_matching_leaves(actual[key], expected[key]) for key in actual.keys() & expected.keys())
    actual_leaves, expected_leaves = (
        Counter(_get_leaf_key(item) for item in items if not _has_members(item)) for items in (actual, expected)
    )
    actual_records, expected_records = (list(filter(_has_members, items)) for items in (actual, expected))
    match_count = (actual_leaves & expected_leaves).total()
    if actual_records and expected_records:
        counts = np.array([[_count_matching_leaves(a, e) for e in expected_records] for a in actual_records])
        match_count += int(counts[linear_sum_assignment(counts, maximize=True)].sum())
    return match_count


def json_f1(prediction: str, reference: str) -> float:
    """Return the F1 of the leaves of two JSON documents. The order of keys and of list items does not count."""
    actual, expected = _parse_json(prediction), _parse_json(reference)
    if actual is _NOT_JSON or expected is _NOT_JSON:
        return 0.0
    return 2 * _count_matching_leaves(actual, expected) / (_count_leaves(actual) + _count_leaves(expected))


def normalize_label(text: str) -> str:
    return unicodedata.normalize("NFC", text).strip()


def macro_f1(rows: Sequence[Row]) -> WeightedScores:
    """Return per-example values whose mean is the macro-F1 over the labels in the references.

    Macro-F1 is not a mean over examples, so each value is the score plus that example's influence function. Reweighting
    these values approximates reweighting the examples to first order, which the bootstrap needs.
    """
    label_ids = {
        label: label_id for label_id, label in enumerate({normalize_label(row["reference"]): None for row in rows})
    }
    label_count = len(label_ids)  # also the id of any prediction that is not a label
    true_ids, predicted_ids = (
        np.array([label_ids.get(normalize_label(row[key]), label_count) for row in rows])
        for key in ("reference", "prediction")
    )
    is_correct = true_ids == predicted_ids
    occurrences = np.bincount(np.concatenate([true_ids, predicted_ids]), minlength=label_count + 1)[:label_count]
    scores = 2 * np.bincount(true_ids[is_correct], minlength=label_count) / occurrences
    penalties = np.append(scores / occurrences, 0)
    influences = (2 * is_correct / occurrences[true_ids] - penalties[true_ids] - penalties[predicted_ids]) / label_count
    return WeightedScores(scores.mean() + len(rows) * influences, np.ones(len(rows)))


def are_class_labels(references: Collection[str]) -> bool:
    """Return whether `references` look like class labels: a few short strings that repeat."""
    labels = set(map(normalize_label, references))
    return (
        1 < len(labels) <= min(_MAX_LABEL_COUNT, 0.6 * len(references)) and max(map(len, labels)) <= _MAX_LABEL_LENGTH
    )
