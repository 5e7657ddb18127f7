"""Regular expressions for the words that surround an option letter in multiple-choice answers."""

import unicodedata


def _join_words(spaced: str, unspaced: str) -> str:
    """Return a pattern for any of the `spaced` words as a whole word, or any of the `unspaced` ones anywhere."""
    pattern = rf"(?i:(?<!\w)(?:{'|'.join(spaced.split())})(?!\w)|{'|'.join(unspaced.split())})"
    return unicodedata.normalize("NFKC", pattern)  # answers are NFKC-normalized before matching


# "Answer" or "solution" in languages other than English.
ANSWER = _join_words(
    r"""antwort(?:en)? lösung (?:richtige|korrekte)\s(?:option|wahl) wähle opción\scorrecta bonne\soption
    (?:opção|alternativa)\scorreta antwoord(?:en)? r[ée]ponses? respuestas? respostas?
    rispost[ae] răspuns(?:ul)? svar(?:et)?
    vastaus vastus válasz odpowiedź odpověď odpoveď odgovor atsakymas atbilde cevap cevabı yanıt jawaban(?:nya)? jawapan
    sagot jibu đáp\sán trả\slời ответы? відповідь отговор одговор απάντηση उत्तर जवाब উত্তর பதில் விடை సమాధానం
    (?:ال)?[إا]جابة (?:ال)?جواب پاسخ ה?תשובה""",
    r"答案 正[确確]的?[选選][项項] [选選][择擇]?(?=[\s:*(]*[A-Z]) 正解 答え 解答 回答 정답 답은 답변 คำตอบ",
)
# Words that negate the following option letter, in languages other than English.
NEGATION = _join_words(
    """nicht keine? falsch niet fout pas fausse no não non nu incorrect[ae] errada sbagliata inte ikke ei nem nie není
    nije değil(?:dir)? yanlış bukan salah si sio không sai не неверн\\w* неправильн\\w* δεν नहीं गलत ليست? نیست לא""",
    "不 非 错 錯 誤 ไม่",
)
# Words that negate the preceding option letter.
REJECTION = _join_words(
    r"""falsch ist\snicht fout fausse incorrect[aeo] errada sbagliata değil(?:dir)? yanlış salah sai неверн\w*
    неправильн\w* नहीं गलत نیست""",
    "错 錯 不[对對正] ではな ではあり じゃな 誤 間違 아니 아닙 아닌",
)
# Words that confirm the preceding option letter.
CORRECT = _join_words(
    r"""is\s(?:the\s)?(?:correct|right) because ist\s(?:richtig|korrekt) est\s(?:correcte?|la\sbonne)
    es\s(?:la\s)?(?:respuesta\s)?correct[ao] é\s(?:a\s)?(?:resposta\s)?corret[ao] è\scorrett[ao]""",
    r"が正解 (?:[选選][项項])?[是为為]?正[确確] [가이]\s?정답",
)
# Words which show that a preceding "A" or "I" is an option letter, not the English article or pronoun.
AFTER_LETTER = "is|because|since|as|ist|weil|denn|da|est|parce|es|porque|pois|perché|omdat|karena"
CONJUNCTION = _join_words(
    "and or und oder et ou y o e en of och eller og ja tai sau și i lub oraz"
    " ve veya dan atau và hoặc и или ή και और या أو و",
    "和 与 與 及 或者? と や か または 와 과 및 또는 และ หรือ",
)
