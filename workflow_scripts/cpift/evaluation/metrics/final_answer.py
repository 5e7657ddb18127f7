"""Extracts the final answer from a worked solution, as LaTeX."""

import re
import unicodedata

from cpift.evaluation.metrics.quantities import CURRENCY, DIGITS, VARIABLES, expand_scale_words
from cpift.evaluation.metrics.text import MINUS_SIGNS

# (pattern, replacement) pairs, applied in order, that reduce each mathematical construct to one notation.
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        ("[\u2044\u2215]", "/"),
        (r"\{,\}|\u066c|(?<=\d)['’](?=\d{3})", ","),
        ("\u066b", "."),
        (r"(?<![\\\d])\$(?=\S)((?:\\\$|[^$\n])*[^\s\\$])\$(?!\d)", r"\1"),  # $…$ around math, but not two prices
        (r"(?<!\\)\\(?:[,;: ()\[\]]|q?quad)|\$\$", " "),
        (r"\\!|\\(?=[$%])|\\(?:left|right|displaystyle)(?![a-z])|\^\{\\circ\}|\^\\circ|°", ""),
        (r"\b[A-Z]{1,2}(?=\$)", ""),  # the country in US$ or R$
        (r"(?<=[\d}])(?=\\(?:text|mathrm|mbox))", " "),
        (r"\\(?:text(?:bf|it|rm)?|math(?:rm|bf|it)|mbox)\{([^{}]*)\}", r"\1"),
        (r"\\[dtc]frac", r"\\frac"),
        (r"(?<![\\A-Za-z])(sqrt|sin|cos|tan|ln|log|exp)(?=\()", r"\\\1"),
        (r"π|(?<=[\d*])pi\b", r"\\pi "),
        (r"(?:√|\\sqrt) ?(?:\(([^()]*)\)|(\d+(?:\.\d+)?|[A-Za-z]))", r"\\sqrt{\1\2}"),
        (r"∛ ?(\d+|[A-Za-z])", r"\\sqrt[3]{\1}"),
        ("√", r"\\sqrt"),
        ("∞", r"\\infty "),
        ("±", r"\\pm "),
        ("∪", r"\\cup "),
        ("·", r"\\cdot "),
        (r"(?<=[\da-z)])\*\*(?=-?\d)(?!\d[^*\n]*\*\*)", "^"),  # a power, but not Markdown's bold
        (r"\^(?:\(([^()]*)\)|(-?\d+(?:\.\d+)?))", r"^{\1\2}"),
        (r"[ \t]+", " "),
        (r"(?<=\d)( ?(?:[ckm]?m|ft|in|yd|m/s)| [a-z]{3,})\^\{-?\d\}(?! ?[-+=])", r"\1"),  # drop unit exponents (cm²)
        (r"(?<=\d) ?x ?(?=10\^)", "×"),
        (r"(?i)\bnegative (?=\d)", "-"),
        (r"(?i)(?<=\d) ?per ?cent\b", "%"),
    )
]

_COMMAND = r"\\(?!boxed|approx)[A-Za-z]+"
_ATOM = (
    rf"{DIGITS}(?: ?(?:%|{CURRENCY}(?! ?\d)|(?i:[ap]\.?m\b)))?|{CURRENCY} ?-?(?=\.?\d)"
    rf"|\\begin\{{\w+\}}[^$]{{0,2000}}?\\end\{{\w+\}}|{_COMMAND}(?: (?=[\d\\(\[{{]|[A-Za-z]\b))?"
    rf"|(?<=[\d}})]) (?={_COMMAND}|[xyz](?: ?[+^]| -|$))|(?<=\d){VARIABLES}"
    r"|(?<![A-Za-z])(?:[xyz]{2,3}|[A-Za-z])(?![A-Za-z'’])"
    r"|(?<=[\w})])_(?:\d+|\{\w+\})"
)
_OPERATOR = r" ?(?:[-+*/×÷^≤≥]|[<>]=?) ?-?"


def _build_group_pattern(depth: int) -> str:
    """Return a pattern for math in brackets nested up to `depth` levels. Bracket types may differ, as in [1, 5)."""
    nested = f"|{_build_group_pattern(depth - 1)}" if depth > 1 else ""
    return rf"(?:[(\[]|\\?\{{)(?:{_ATOM}|[-+*/×^=!,; ]{nested})++(?:[)\]]|\\?\}})"


_TERM = rf"(?:{_ATOM}|{_build_group_pattern(4)})++"
_EXPRESSION = re.compile(rf"(?:(?<![A-Za-z\d)%-])-)?{_TERM}(?:{_OPERATOR}{_TERM})*+")
_SEPARATOR = re.compile(r"[,;] (?:and |or )?|、| (?:and|or) ")
_EQUALS = re.compile(r" ?(?:=|≈|\\approx) ?")
_HAS_VALUE = re.compile(r"(?<![_\d])(?<!_\{)\d|\\(?:pi|infty|frac|sqrt)")
_HASHES = re.compile(r"####(?! *\d+\. +[^\W\d])[\s*:]*")  # GSM8K's marker, but not a numbered Markdown heading
_BOX = re.compile(r"\\boxed ?\{(?! ?\})")


def extract_final_answer(text: str) -> str | None:
    """Return the expression after `####`, or else the last `\\boxed{}`'s content, or else the last expression."""
    text = normalize_notation(text)
    for mark in _HASHES.finditer(text):
        if answer := _read_marked_answer(text, mark.end()):
            return answer
    if boxes := list(_BOX.finditer(text)):
        return _read_box(text, boxes[-1].end())
    return _find_last_answer(text)


def normalize_notation(text: str) -> str:
    """Return `text` with ASCII digits, LaTeX for mathematical symbols, and scale words expanded to numbers."""
    # Unicode's normal form alone would turn 1½ into 11/2, and 10² into 102.
    text = re.sub(r"(?<=\d)(?=[¼-¾⅐-⅞])", " ", text)
    text = re.sub("⁻?[⁰¹²³⁴-⁹]+", r"^\g<0>", text)
    text = unicodedata.normalize("NFKC", text).translate(MINUS_SIGNS)
    text = re.sub(r"[^\D0-9]", lambda digit: str(int(digit[0])), text)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return expand_scale_words(text).strip()


def _read_box(text: str, start: int) -> str:
    """Return the text from `start` to the brace that closes the box, or to the end if the box is cut off."""
    depth = 1
    for brace in re.finditer(r"\\.|[{}]", text[start:]):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return text[start : start + brace.start()].strip()
    return text[start:].strip()


def _read_marked_answer(text: str, start: int) -> str | None:
    """Return the expression, equation or list that begins at `start`, or None if no value does."""
    end = index = start
    while expression := _EXPRESSION.match(text, index):
        if index == start or _HAS_VALUE.search(expression[0]):
            end = expression.end()
        if not (connector := _EQUALS.match(text, expression.end()) or _SEPARATOR.match(text, expression.end())):
            break
        index = connector.end()
    answer = text[start:end].strip()
    return answer if _HAS_VALUE.search(answer) else None


def _find_last_answer(text: str) -> str | None:
    """Return the last expression that has a value, or the whole list if that expression ends a list and a sentence."""
    expressions = [match for match in _EXPRESSION.finditer(text) if _HAS_VALUE.search(match[0])]
    if not expressions:
        return None
    last = first = expressions.pop()
    if _read_marked_answer(text, 0) == (whole := text.removesuffix(".")) and _SEPARATOR.search(whole):
        return whole  # such as "x = 1, x = 2"
    if re.match(r"\** ?(?:[.。]|$)", text[last.end() :], re.MULTILINE):
        while expressions and _SEPARATOR.fullmatch(text, expressions[-1].end(), first.start()):
            first = expressions.pop()
    return text[first.start() : last.end()].strip()
