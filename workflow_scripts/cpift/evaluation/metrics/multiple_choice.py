"""The `choice` metric: whether two texts select the same lettered options."""

import re
import unicodedata

from cpift.evaluation.metrics.choice_vocabulary import AFTER_LETTER, ANSWER, CONJUNCTION, CORRECT, NEGATION, REJECTION
from cpift.evaluation.metrics.text import exact_match

# Digits and Latin, Greek and Cyrillic letters. In other scripts, an option's letter can touch the next word.
_WORD_CHARACTER = r"[0-9A-Za-z\u00c0-\u052f\u1e00-\u1eff]"
_CAPITALS = "A-ZА-Д"
# "I think", "A cat" and "В этом" start with a word, not an option; "U.S." is an abbreviation, and "B-52" a name.
_CAPITAL = (
    rf"(?![AIАВ] (?!(?:{AFTER_LETTER})\b|{CONJUNCTION})[a-zа-я])[{_CAPITALS}]"
    rf"(?!{_WORD_CHARACTER}|['’](?!d[iı]r)|[.-]{_WORD_CHARACTER})"
)
# Options written together, such as "ABD". They are in alphabetical order, unlike most words or a ranking ("BDAC").
_ADJACENT_LETTERS = rf"(?=[A-G]{{2}})A?B?C?D?E?F?G?(?!{_WORD_CHARACTER})(?=[^\w\n]*$|[^\x00-\x7f]|[.,)}}])"
_LETTER = rf"(?<!{_WORD_CHARACTER})(?:{_CAPITAL}|{_ADJACENT_LETTERS}|[a-z](?=\)|[^\w\n]*$))"
_BARE_SPACE = r"(?<=\)) ?(?=\()|(?<=[A-H]) (?=[A-H](?: [A-H])*[^\w\n]*$)"  # in "(A) (C)" or "A C"
_SEPARATOR = rf" ?[,;/&+、・·،] ?|,? ?{CONJUNCTION} ?|{_BARE_SPACE}"
_LETTERS = rf"({_LETTER}(?:\)?(?:{_SEPARATOR})\(?{_LETTER})*)"
_CLAUSE_CHARACTER = rf"(?:(?!{NEGATION})[^\n.,;!?。])"
_NOT_REJECTED = rf"(?!{_CLAUSE_CHARACTER}{{0,8}}{REJECTION})"

_ONLY_LETTERS = re.compile(rf"\W*{_LETTERS}(?:です|입니다|번|[选選]?[项項])?\W*")
_EXPLICIT_ANSWER = re.compile(
    rf"(?:(?i:\banswers?|\bsolution(?= is)|\b(?:correct|right|best) (?:option|choice))\W*(?:is|are|would be)?"
    rf"|\\boxed|####)\W*(?:text\{{|(?i:option|choice) \W*)?{_LETTERS}"
    rf"|(?<!不){ANSWER}{_CLAUSE_CHARACTER}{{0,30}}?\W*?(?>{_LETTERS}){_NOT_REJECTED}",
    re.MULTILINE,
)
_LABEL = re.compile(
    rf"^[^\w\n]*(?:[选選][项項](?=.{CORRECT}))?{_LETTERS}(?:[.):,、\]*]| -| ?{CORRECT}|\W*$)", re.MULTILINE
)
# A last line such as "Jibu: C", whose words may be in any language.
_FIELD = re.compile(rf"(?:^|[.。!?]){_CLAUSE_CHARACTER}{{1,40}}:\W*{_LETTERS}(?:\W*|[.)] .*)$")
_OPTION_MENTION = re.compile(rf"(?i:\b(?:option|choice|choose|pick)(?: is)?)\W+{_LETTERS}|\(([A-Z])\)", re.MULTILINE)


def choice(prediction: str, reference: str) -> float:
    """Return 1 if both texts select the same options. Use exact match if `reference` has no option letter."""
    expected = _extract_selected_options(reference)
    return float(_extract_selected_options(prediction) == expected) if expected else exact_match(prediction, reference)


def _extract_selected_options(text: str) -> set[str]:
    """Return the option letters that `text` selects, trying the least ambiguous patterns first.

    An answer that lists several options selects all of them, so hedging does not earn credit.
    """
    text = unicodedata.normalize("NFKC", text).strip()
    lines = text.splitlines() or [""]
    if alone := _ONLY_LETTERS.fullmatch(lines[0]):
        return _split_letters(alone[1])
    if stated := _EXPLICIT_ANSWER.findall(text):
        return _split_letters("".join(stated[-1]))
    if last := _ONLY_LETTERS.fullmatch(lines[-1]) or (not _LABEL.match(lines[-1]) and _FIELD.search(lines[-1])):
        return _split_letters(last[1])
    if labels := _LABEL.findall(text):
        repeats_the_options = [label.upper() for label in labels[:2]] == ["A", "B"]
        return _split_letters(",".join(labels) if repeats_the_options else labels[0])
    return _split_letters(",".join(map("".join, _OPTION_MENTION.findall(text))))


def _split_letters(letter_list: str) -> set[str]:
    """Return the options in a match of _LETTERS, skipping conjunctions, some of which are single letters."""
    options = re.findall(rf"[{_CAPITALS}a-z]", re.sub(rf"(?<= )(?![A-H] ){CONJUNCTION}(?= )", "", letter_list))
    return {option.upper() for option in options}
