"""The `choice` metric in languages other than English, and with several selected options."""

import pytest

from cpift.evaluation.metrics.multiple_choice import choice

# Each line has a set of options, and the answers that choose exactly that set.
ANSWERS = """
C | 答案是C选项 | 故选C。 | 答案：Ｃ | 正确答案为(C) | C选项正确 | 答案是C。选项A错误。 | 答案不是A，答案是C | C、巴黎
C | 正解はCです。 | 答えはC | Cです | Cが正解です | 정답은 C입니다. | C가 정답입니다 | คำตอบคือข้อC
C | Antwort: C | Die richtige Antwort ist C. | Die Antwort ist C. Antwort A ist falsch. | C ist richtig
C | Réponse : C | La bonne réponse est la C. | Respuesta: C | A resposta correta é a letra C. | La risposta è C
C | Ответ: C | Правильный ответ — C | الإجابة الصحيحة هي C | सही उत्तर C है। | Đáp án đúng là C | Doğru cevap C
C | Freagra: C | Tá sé fliuch. Freagra: **C** | Erantzuna: C) Paris | Antwort: c
C | 答案是C而不是A | Die Antwort ist C und nicht A | 应选 C | 选项C是正确的 | 正确选项是C | Ich wähle C. | Cevap C'dir.
A | La respuesta es A porque llueve | Antwort: A, weil es regnet
В | Ответ: В | В
ABD | A, B, D | A B D | (A)(B)(D) | 答案：A、B、D | 答案是ABD。 | A，B和D
ABD | 正解はAとBとD | Antwort: A, B und D | A, B y D | Answer: ABD
AC | 答案：A、C | A AND C | A 또는 C | Ответ: A или C | La réponse est A ou C
ABCD | 答案：A、B、C、D
E | Respuesta: E
""".strip().splitlines()
OPTION_SETS = {line.split(" | ")[0] for line in ANSWERS}


@pytest.mark.parametrize("line", ANSWERS, ids=range(len(ANSWERS)))
def test_answer_matches_only_its_selected_options(line):
    expected, *answers = line.split(" | ")
    for answer in answers:
        assert {options for options in OPTION_SETS if choice(answer, options)} == {expected}, answer
        assert choice(expected, answer) == 1, answer


@pytest.mark.parametrize(
    "answer",
    [
        *(
            "Die Antwort ist nicht A",
            "答案不是A",
            "不选A",
            "正解はAではありません",
            "정답은 A가 아닙니다",
            "Cevap A değil",
        ),
        *("A resposta depende", "Ответ: В этом случае нельзя", "Vitamin C hilft", "维生素C很重要", "Falsch: A"),
    ],
)
def test_negated_or_incidental_letter_is_not_selected(answer):
    assert [options for options in OPTION_SETS if choice(answer, options)] == []
