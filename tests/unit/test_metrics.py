"""Built-in and custom metrics, and the scale search."""

from dataclasses import replace
from decimal import Decimal
from fractions import Fraction

import pytest
from codebleu import calc_codebleu
from hypothesis import assume, given
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer
from torchmetrics.functional.text import squad

from cpift.config import Judge
from cpift.config.metrics import METRICS, ScoredTask, get_metric_spec
from cpift.errors import UserError
from cpift.evaluation.metrics.text import load_metric
from cpift.evaluation.scoring import check_metrics
from cpift.evaluation.search import search_scale

# Each line lists notations of one quantity, and each line has a different quantity.
QUANTITIES = r"""
1/2 | 0.5 | .50 | 2/4 | ½ | \frac{1}{2} | $\dfrac12$ | 1 / 2 | 0,5 | 5e-1 | 2^-1 | 1⁄2
1/3 | ⅓ | \boxed{\frac{1}{3}} in 2 steps
-1/3 | −⅓ | -\frac{1}{3} | \frac{-1}{3} | 1/-3
1 1/2 | 1½ | 1.5 | 3/2 | 1\frac{1}{2}
11/2 | 5.5
2 | 2. | +2 | 2.00 | **2** | the 2nd | ２ | ٢ | x_1 = 2
5 | 5 cm² | 5 m^2 | 5 \text{ cm}^{2} | - 5 | done...5 | 8 - 3 = 5 | 5 amps | #### 5 of 7
-5 | −5 | –5 | －5 | x=-5 | (-5) | 答案是-5 | negative 5 | -$5 | $-5 | −\$5.00
12:30 | at 12:30. | 12:30 pm
1:30 | 01:30 | 1:30 a.m.
2:05:30
30 | thirty, or 30
1,234.50 | 1234.5 | 1.234,50 | 1 234,5 | 1{,}234.5 | 1'234.5 | €1,234.5 | 1234,50 €
100000 | 1,00,000 | 100 000 | 1e5 | 1E+05 | 10^5 | 10⁵ | 10**5 | 1 \times 10^{5} | $100k | 100 thousand
0.0015 | 1.5e-3 | 1.5 × 10⁻³ | 1.5x10^-3
1,500,000 | 1.5 million | $1.5M | 1.500.000
1.5 billion | £1.5bn
25% | 25 % | 25\% | 25 percent
3,5 | 3.5
2,5 | 2.5
2024-01-05 | 2024-1-5
2023-01-05
1/2/2024
3-5 | 3–5
4-5
1.2.3
2.2.3
1,2,3
3
2√3 | 2\sqrt{3} | 2sqrt(3)
√3
2π | 2\pi
1/0
1e999999999
9007199254740993
9007199254740992
""".strip().splitlines()


@pytest.mark.parametrize(
    ("metric", "prediction", "reference", "score"),
    [
        ("exact_match", " Paris\n", "Paris", 1),
        ("exact_match", "paris", "Paris", 0),
        ("final_number", "3 + 4 = 7, so $1,234.50.", "…\n#### 1234.5", 1),
        ("final_number", "#### 18\nThen 5 more", "2 * 9\n#### 18", 1),
        ("final_number", "It is 10-4", "#### -4", 0),
        ("final_number", "It is -4", "#### -4", 1),
        ("final_number", "half is .5", "0.50", 1),
        ("final_number", "no idea", "none", 0),
        ("final_number", "#### Step 1\n#### 2. Add them\nThat makes 18", "#### 18", 1),
        ("final_number", "50%", "#### 50", 1),
        ("final_number", "50%", "0.5", 1),
        ("final_number", "50%", "0.5%", 0),
        ("final_number", "$5", "€5", 0),
        ("final_number", "$5", "5%", 0),
        ("final_number", "1:30 pm", "1:30 AM", 0),
        ("final_number", "1:30 pm", "13:30", 1),
        ("final_number", "3 pm", "3:00 p.m.", 1),
        ("exact_match", "cafe\u0301\r\nnoir", "café\nnoir", 1),
        ("exact_match", "x²", "x2", 0),
        ("choice", "yes", "no", 0),
        ("choice", "U.S. law", "U.K. law", 0),
        ("choice", "C and A", "A, C", 1),
        ("choice", "A", "A, C", 0),
        ("f1", "", "A", 0),
        ("f1", "the", "A", 0),
        ("f1", "?", "!", 0),
        ("f1", "3.14", "314", 0),
        ("f1", "1/2", "12", 0),
        ("f1", "-5", "5", 0),
        ("f1", "−5", "-5.", 1),
        ("f1", "1,000", "1000", 1),
        ("f1", "C++", "C#", 0),
        ("f1", "“Don’t”", "don't", 1),
        ("f1", "STRASSE", "Straße", 1),
        ("f1", "日本語。", "日本", 0.8),
        ("rouge_l", "काम", "कम", 0),
        ("rouge_l", "cafe\u0301", "café", 1),
        ("f1", "The cat sat, down!", "a cat ran down fast", 2 * (2 / 3) * (2 / 4) / (2 / 3 + 2 / 4)),
        ("f1", "", "cat", 0),
        ("rouge_l", "привет мир", "Привет", 2 / 3),
        ("rouge_l", "日本語", "日本", 0.8),
    ],
)
def test_metric_values(metric, prediction, reference, score):
    assert load_metric(metric)(prediction, reference) == pytest.approx(score)


def test_final_number_matches_only_equal_quantities():
    spellings = [(line, text) for line in QUANTITIES for text in line.split(" | ")]
    metric = load_metric("final_number")
    mismatches = [(a, b) for one, a in spellings for other, b in spellings if metric(a, b) != (one == other)]
    assert mismatches == []


@given(st.decimals(-1e9, 1e9, places=3), st.sampled_from(["{:f}", "{:,f}", "{:e}", "So it costs ${:,f}."]))
def test_final_number_parses_any_format_exactly(number, form):
    metric = load_metric("final_number")
    assert metric(form.format(number), f"#### {Fraction(number)}") == 1
    assert metric(form.format(number), f"#### {Fraction(number + Decimal('0.001'))}") == 0


@pytest.mark.parametrize(
    ("answer", "letter"),
    [
        *((text, "B") for text in ("B", "b", "(b)", "**B**", "Ｂ", "B. because", "B - a dog", "B, since A is not")),
        *((text, "C") for text in ("The answer is (C)", "answer: c", "The correct option is **C**.", "答案是C")),
        ("So \\boxed{\\text{D}}", "D"),
        ("I would pick option D here", "D"),
        ("Option A is wrong, so the answer is B.", "B"),
        ("The answer is A. No, wait: the answer is D", "D"),
        ("A. cat\nB. dog\nC. cow\nAnswer: C", "C"),
        ("A. is too small\nB. is too big\n\nC", "C"),
        ("B\n\nQuestion: And then?\nAnswer: C", "B"),
        ("The answer is A because it purrs", "A"),
        ("A is correct", "A"),
        *((text, "") for text in ("", "A cat cannot", "Answer: I cannot say", "The answer is A cat", "U.S. law")),
        *((text, "") for text in ("A or B", "The answer is A or C", "A. cat\nB. dog", "The answer is not A")),
    ],
)
def test_choice_matches_only_selected_letter(answer, letter):
    assert "".join(option for option in "ABCDIU" if load_metric("choice")(answer, option)) == letter


@pytest.mark.parametrize("name", ["exact_match", "final_number", "choice", "f1", "rouge_l"])
@given(*2 * [st.text() | st.text("AB0129 ./:^e-,#%$√½²", max_size=12)])
def test_reference_scores_one_and_any_text_scores_between_zero_and_one(name, prediction, reference):
    assert load_metric(name)(reference, reference) == 1
    assert 0 <= load_metric(name)(prediction, reference) <= 1


@given(*2 * [st.lists(st.sampled_from(["The", "a", "cat", "Cat,", "don't", "U.S.", "42", "(sat)"]), max_size=6)])
def test_f1_equals_squad_on_english_words(prediction, reference):
    prediction, reference = " ".join(prediction), " ".join([*reference, "cat"])
    expected = squad({"id": "", "prediction_text": prediction}, {"id": "", "answers": {"text": [reference]}})["f1"]
    assert load_metric("f1")(prediction, reference) == pytest.approx(float(expected) / 100, abs=1e-6)


@given(st.text("abAB1 _.,'\n", max_size=30), st.text("abAB1 _.,'\n", max_size=30))
def test_rouge_l_matches_rouge_score_on_ascii(prediction, reference):
    assume(any(map(str.isalnum, reference)))
    expected = RougeScorer(["rougeL"]).score(reference, prediction)["rougeL"].fmeasure
    assert load_metric("rouge_l")(prediction, reference) == expected


def test_codebleu_matches_library_and_executes_no_code(tmp_path):
    reference = "def add(a, b):\n    return a + b"
    for prediction in ("def plus(x, y):\n    return y + x", f"open({str(tmp_path / 'ran')!r}, 'w')", "not ( code"):
        expected = calc_codebleu([reference], [prediction], "python")["codebleu"]
        assert load_metric("codebleu")(prediction, reference) == pytest.approx(expected)
    assert load_metric("codebleu")(reference, reference) == pytest.approx(1)
    assert not (tmp_path / "ran").exists()


def test_codebleu_of_empty_prediction_is_zero():
    assert load_metric("codebleu")("", "The list has three items.") == 0


def test_custom_metric_is_loaded_and_validated(tmp_path):
    (tmp_path / "custom.py").write_text(
        "def ratio(prediction, reference):\n    return len(prediction) / len(reference)"
    )
    metric = load_metric(f"{tmp_path}/custom.py:ratio")
    assert metric("a", "abcd") == 0.25
    for case, message in ((("abcd", "a"), "returned 4.0"), (("a", ""), "ZeroDivisionError")):
        with pytest.raises(UserError, match=message):
            metric(*case)
    with pytest.raises(UserError, match="does not load: KeyError"):
        load_metric(f"{tmp_path}/custom.py:other")


def test_metric_names_are_parsed_or_rejected():
    assert get_metric_spec("auto").needs_generation
    assert get_metric_spec("my:dir/custom.py:f").file == "my:dir/custom.py"
    for name in ("bleu", "custom.py", "custom.py:"):
        with pytest.raises(ValueError, match="use one of auto, exact_match"):
            get_metric_spec(name)


def test_check_metrics_reports_missing_package_file_and_key(tmp_path, monkeypatch, server):
    server.script = {"4": ["Rating: 10"]}
    judge = Judge(url=server.url, model="j", api_key_env="MY_KEY")
    monkeypatch.setenv("MY_KEY", "k")
    tasks = [ScoredTask(name) for name in ("auto", *METRICS)]
    check_metrics(tasks, judge)
    with pytest.raises(UserError, match="needs the package tree_sitter_cobol"):
        check_metrics([replace(task, language="cobol") for task in tasks], judge)
    with pytest.raises(UserError, match="does not load: FileNotFoundError"):
        check_metrics([ScoredTask(f"{tmp_path}/none.py:f")], None)
    monkeypatch.delenv("MY_KEY")
    with pytest.raises(UserError, match="is not set"):
        check_metrics(tasks, judge)


@given(st.floats(0, 1), st.integers(1, 20))
def test_scale_search_ends_within_one_sixteenth_of_range(optimum_fraction, max_scale):
    losses = search_scale(lambda scale: (scale - optimum_fraction * max_scale) ** 2, max_scale)
    assert abs(min(losses, key=losses.get) - optimum_fraction * max_scale) <= max_scale / 16 + 1e-9
