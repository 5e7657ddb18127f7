"""Parses a single quantity exactly: a number in any locale's notation, an amount of money, a percentage or a time.

Math-Verify parses few of these notations, and treats 1:30 as equal to 1 and $5 as equal to €5.
"""

import re
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from cpift.evaluation.metrics.scale_words import SCALE_WORD, get_scale

CURRENCY = r"[$¢£¥\u20a0-\u20c0]"
# Digits with their separators. `_parse_number` decides whether they form a number, a time or a date.
DIGITS = r"(?:[1-9]\d{0,2}(?: \d{3})+(?![\d/])|\d+ (?=\d+/\d)\d+|\d+|(?<![A-Za-z.])\.\d+)(?:[.,:]\d+)*(?:[eE][+-]?\d+)?"
# Letters that are variables where they directly follow a number. Others, such as the m of 5m, are units.
VARIABLES = r"(?:[abcxyz]{2,3}|mn|pq|uv|[a-fijnp-rt-zDP-SX-Z])(?![A-Za-z])"

# Suffixes that may or may not scale the preceding number: 50% is 50 or 0.5, and 300K is 300 or 300,000.
_OPTIONAL_SCALES = {"%": Fraction(1, 100), "K": Fraction(10**3), "M": Fraction(10**6), "B": Fraction(10**9)}
_SUFFIX_SCALES = {"k": 10**3, "m": 10**6, "b": 10**9}  # m and b only with a currency: 5m is more often metres
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"(?<=\d)(?=\\frac)", " "),
        (r"\\frac(?:\{(-?[\d.,]+)\}|(\d))(?:\{(-?[\d.,]+)\}|(\d))", r"\1\2/\3\4"),
        (r"\^\{\+?(-?\d+)\}", r"^\1"),
        (r"(?<=\d) ?(?:[x×*·]|\\times|\\cdot) ?10\^", "e"),
        (r"(?<=\d) ([/-]) (?=\d)", r"\1"),
    )
]
_QUANTITY = re.compile(
    rf"(?:\+|(?P<minus>-))? ?(?:(?P<currency>{CURRENCY}) ?(?P<inner_minus>-)?)?"
    rf"(?P<body>{DIGITS}(?:(?:-|[/^]-?){DIGITS})*)"
    r"(?P<scale>(?(currency)[kmbKMB]|k)\b)?"
    rf"(?: ?(?P<unit>%|{CURRENCY}|(?i:[ap]\.?m\b)|(?<=\d)[KMB]\b))?"
    rf"(?:\.|(?! ?{VARIABLES}(?:[^ ]|$))(?: ?/ ?(?!{VARIABLES})| ?)[^\W\dπ][^\d\\+^=√π]*)?"  # words, such as a unit
)
_POINT_DECIMAL = re.compile(r"(?:[1-9]\d{0,2}(?:(?:,\d\d)*(?:,\d{3})+|(?: \d{3})+)|\d+)(?:\.\d+)?|\.\d+")
_COMMA_DECIMAL = re.compile(r"(?:[1-9]\d{0,2}(?:[. ]\d{3})+|\d+),\d+|[1-9]\d{0,2}(?:\.\d{3}){2,}")
_FACTOR = rf"(?:\d*\\frac\{{\d+\}}\{{\d+\}}|{DIGITS}(?:/\d+)?)"
_SCALED_NUMBER = re.compile(
    rf"(?<!\d){_FACTOR} ?{SCALE_WORD}(?: ?(?:{_FACTOR} ?)?{SCALE_WORD}){{0,8}}(?:(?<![\x00-\u2fff])\d+)?"
    # Consume a long unscaled number whole. Retrying from each of its digit groups would take quadratic time.
    rf"|(?P<unscaled>(?=\d[\d.,: ]{{40}}){DIGITS})"
)
_SCALED_NUMBER_TOKEN = re.compile(f"({_FACTOR})|({SCALE_WORD})")


class Quantity(NamedTuple):
    value: Fraction | str  # a string if the quantity is not a single number, such as a time, a date or a range
    unit: str  # a currency, am, pm or a key of _OPTIONAL_SCALES; empty if there is none

    def get_unitless_values(self) -> set[Fraction | str]:
        """Return the equivalent values without a unit: 50% is 50 or 0.5, and 1:30 pm is 1:30 or 13:30."""
        if self.unit in _OPTIONAL_SCALES and isinstance(self.value, Fraction):
            return {self.value, self.value * _OPTIONAL_SCALES[self.unit]}
        if self.unit in ("am", "pm") and (time := re.fullmatch(r"(\d\d?)((?::\d\d)*)", str(self.value))):
            return {self.value, f"{int(time[1]) % 12 + 12 * (self.unit == 'pm')}{time[2] or ':00'}"}
        return {self.value}

    def is_equivalent(self, other: Quantity) -> bool:
        if self.unit == other.unit and self.unit in _OPTIONAL_SCALES:
            return self.value == other.value
        units_conflict = self.unit and other.unit and self.unit != other.unit
        return not units_conflict and not self.get_unitless_values().isdisjoint(other.get_unitless_values())


def parse_quantity(text: str) -> Quantity | None:
    """Return the quantity that all of `text` states, ignoring words after it, or None if it is anything else."""
    if not (match := _QUANTITY.fullmatch(_rewrite_latex_numbers(text))):
        return None
    body, is_negative = match["body"].lower(), bool(match["minus"] or match["inner_minus"])
    unit, scale = (match["currency"] or match["unit"] or "").replace(".", ""), (match["scale"] or "").lower()
    unit = unit if unit in _OPTIONAL_SCALES else unit.lower()
    try:
        return Quantity((-1) ** is_negative * _parse_number(body) * _SUFFIX_SCALES.get(scale, 1), unit)
    except ValueError, ZeroDivisionError:
        if "^" in body:  # such as 2^0.5, which is an expression
            return None
        unpadded = re.sub(r"(?<![\d.,:])0+(?=\d)", "", body)  # 01:30 is 1:30, and 2024-01-05 is 2024-1-5
        return Quantity("-" * is_negative + unpadded + scale, unit)


def expand_scale_words(text: str) -> str:
    """Replace each number that has scale words by its value: "1.5 million" by 1500000, 1億2千万 by 120000000."""
    return _SCALED_NUMBER.sub(_evaluate_scaled_number, text)


def _evaluate_scaled_number(match: re.Match[str]) -> str:
    if match["unscaled"]:
        return match[0]
    terms: list[tuple[int, Fraction]] = []  # scale and value; a scale word multiplies all terms of a smaller scale
    try:
        for number, word in _SCALED_NUMBER_TOKEN.findall(match[0]):
            if number:
                terms.append((1, _parse_number(_rewrite_latex_numbers(number).lower())))
                continue
            scale = get_scale(word)
            factor = sum((value for term_scale, value in terms if term_scale <= scale), Fraction())
            terms = [term for term in terms if term[0] > scale] + [(scale, factor * scale)]
        return str(sum(value for _, value in terms))
    except ValueError, ZeroDivisionError:
        return match[0]


def _rewrite_latex_numbers(text: str) -> str:
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text


def _parse_number(body: str) -> Fraction:
    """Return the exact value of `body`, or raise ValueError. Exponents are bounded to keep scoring fast."""
    if mixed := re.fullmatch(r"(\d+) (\d+/\d+)", body):
        return _parse_number(mixed[1]) + _parse_number(mixed[2])
    if ratio := re.fullmatch(r"([^/]+)/(-?)([^/]+)", body):
        return _parse_number(ratio[1]) / _parse_number(ratio[3]) * (-1 if ratio[2] else 1)
    if power := re.fullmatch(r"([^e^]{1,40})([e^])([+-]?\d{1,3})", body):
        base, exponent = _parse_number(power[1]), int(power[3])
        return base * Fraction(10) ** exponent if power[2] == "e" else base**exponent
    if _POINT_DECIMAL.fullmatch(body):
        return Fraction(Decimal(re.sub("[, ]", "", body)))
    if _COMMA_DECIMAL.fullmatch(body):
        return Fraction(Decimal(re.sub("[. ]", "", body).replace(",", ".")))
    raise ValueError(body)
