"""Words that multiply the number before them, such as "million", "Milliarden" and 万."""

import re

# Regular expressions, by power of ten.
_WORDS = {
    2: "hundred",
    3: "thousands?|tausend|duizend|mille|mila|mil|tusen|tys|tysi[ąę]c[ey]?|ribu|nghìn|тыс|тысяч[аи]?|ألف|آلاف|हज़?ार",
    5: "lakhs?|लाख",
    6: "millions?|millionen|mio|mill[oó]n(?:es)?|milh(?:ão|ões)|milion(?:e|i|y|ów)?|miljoen|miljon(?:er)?|milyon|mln"
    "|juta|triệu|млн|миллион(?:а|ов)?|مليون|ملايين",
    7: "crores?|करोड़",
    9: "billions?|bn|milliard(?:s|en?)?|mrd|bilh(?:ão|ões)|miliard(?:o|i|y|ów)?|miljard(?:er)?|milyar|miliar|mld|tỷ"
    "|млрд|миллиард(?:а|ов)?|مليار(?:ات)?",
    12: "trillions?|billionen|bill[oó]n(?:es)?|trilh(?:ão|ões)|biljoen|triliun|трлн|триллион(?:а|ов)?",
}
# CJK scale characters need no word boundary. Exceptions: 千米 is km, 百分点 percentage point, 만큼 "as much as".
_CHARACTERS = {2: "百(?!分)|백", 3: "千(?![米克瓦卡焦])|천", 4: "[万萬]|만(?!큼)", 8: "[億亿억]", 12: "[兆조]"}
_PATTERNS = [(rf"(?i:{words})(?!\w)", power) for power, words in _WORDS.items()]
_PATTERNS += [(characters, power) for power, characters in _CHARACTERS.items()]

SCALE_WORD = f"(?:{'|'.join(pattern for pattern, _ in _PATTERNS)})"


def get_scale(word: str) -> int:
    """Return the factor of a `word` that matches SCALE_WORD."""
    return next(10**power for pattern, power in _PATTERNS if re.fullmatch(pattern, word))
