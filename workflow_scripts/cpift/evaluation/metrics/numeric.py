"""The `final_number` metric: whether two texts have the same final mathematical answer, in any notation."""

import re
from fractions import Fraction
from functools import lru_cache
from typing import Any

lazy import math_verify

from cpift.evaluation.metrics.final_answer import extract_final_answer, normalize_notation
from cpift.evaluation.metrics.quantities import CURRENCY, VARIABLES, Quantity, parse_quantity
from cpift.evaluation.metrics.text import exact_match

_DECIMAL_PLACES = 15  # Math-Verify's default of 6 would accept 0.333333 for 1/3
_MAX_LATEX_LENGTH = 500  # a longer answer is a degenerate repetition, which takes seconds to parse
_WORDS = re.compile(rf"(?!{VARIABLES}|.*\b[A-Za-z] ?[-(])[^\W\d_]{{2}}[^\d\\+^=/<>]*")
_TRAILING_WORDS = re.compile(rf"(?<=[\d}})]) (?!{VARIABLES})[^\W\d_][^\d\\+^=()]*$")
# Math-Verify would multiply the letters of "3 hours 20 minutes", and ignore the base in 1011_2.
_NOT_ALGEBRA = re.compile(rf"(?<![\\{{A-Za-z])(?!{VARIABLES}|and\b)[A-Za-z]{{3}}|\d_")
_CALCULATION_PREFIX = re.compile(r"(?:[^A-Za-z=,]|\\[A-Za-z]+|(?<=\d) ?x ?(?=\d))+(?<![<>!])=")


def final_number(prediction: str, reference: str) -> float:
    """Compare single quantities exactly, words as text, and all other answers with Math-Verify."""
    actual, expected = extract_final_answer(prediction), extract_final_answer(reference)
    if expected is None:
        return exact_match(actual or prediction, reference)
    if actual is None and parse_quantity(expected):
        return 0.0
    actual, expected = _strip_calculation(actual or normalize_notation(prediction)), _strip_calculation(expected)
    if actual == expected:
        return 1.0
    if _WORDS.fullmatch(actual) or _WORDS.fullmatch(expected):
        return float(actual.casefold().rstrip(".") == expected.casefold().rstrip("."))
    actual_quantity, expected_quantity = parse_quantity(actual), parse_quantity(expected)
    if actual_quantity and expected_quantity:
        return float(actual_quantity.is_equivalent(expected_quantity))
    gold, target = _parse_answer(expected, expected_quantity), _parse_answer(actual, actual_quantity)
    return float(math_verify.verify(gold, target, float_rounding=_DECIMAL_PLACES))


def _strip_calculation(answer: str) -> str:
    """Return the result of a calculation such as `12 + 5 = 17`, and the number in `(17)`."""
    while calculation := _CALCULATION_PREFIX.match(answer):
        answer = answer[calculation.end() :].strip()
    return re.sub(r"^[(\[]([^(),;\[\]]*|[^(),;\[\]]*\d(?:,\d{3})+(?:\.\d+)?)[)\]]$", r"\1", answer)


def _parse_answer(answer: str, quantity: Quantity | None) -> list[Any]:
    """Parse each interpretation of `answer` for Math-Verify. For example, `1,5` is 3/2 or a list."""
    values = quantity.get_unitless_values() if quantity else ()
    interpretations = [str(value) for value in values if _is_printable(value)]
    if not quantity or "," in answer:
        latex = re.sub(CURRENCY, "", _TRAILING_WORDS.sub("", answer)).replace("、", ",").replace("%", r"\%")
        if _NOT_ALGEBRA.search(latex):
            return [re.sub(r"[ {}]", "", answer).casefold()]  # Math-Verify compares strings literally
        interpretations.append(latex)
    return [parsed for latex in interpretations if len(latex) <= _MAX_LATEX_LENGTH for parsed in _parse_latex(latex)]


def _is_printable(value: Fraction | str) -> bool:
    """Return whether `value` is a fraction within Python's limit on the digits of a printed integer."""
    return isinstance(value, Fraction) and max(part.bit_length() for part in value.as_integer_ratio()) < 10_000


@lru_cache(maxsize=4096)  # every model is compared with the same references
def _parse_latex(latex: str) -> list[Any]:
    # Math-Verify's removal of units would read 4t as 4, and 2ab as 2.
    normalization = math_verify.LatexNormalizationConfig(units=False, malformed_operators=True, nits=True)
    config = math_verify.LatexExtractionConfig(boxed_match_priority=0, normalization_config=normalization)
    return list(math_verify.parse(rf"\boxed{{{latex}}}", [config], extraction_mode="first_match"))
