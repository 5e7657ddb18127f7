"""The `final_number` metric on LaTeX expressions, scale words and degenerate input."""

import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cpift.evaluation.metrics.numeric import final_number

# Answers on the same line are equivalent; answers on different lines are not.
EXPRESSIONS = r"""
2 + \sqrt{5} | 2+√5 | \sqrt5 + 2 | 2 + sqrt(5) | $2+\sqrt{5}$
2 - \sqrt{5} | 2−√5
\sqrt{5}
5 | x=5 | 2 + 3 = 5 | 5 \text{ cm}^2 | 5^\circ | \sqrt{25} | 5 apples | \text{5}
5\sqrt2 | \sqrt{50} | 5 \sqrt{2} \text{ cm}
4x+1 | 1 + 4x | y = 4x + 1
4x-1
4x
4t
4ab | 4ba
4 | 4m | (4)
1
x^2 + 1 | x² + 1 | x**2+1
x^3 + 1
(x+1)(x-1) | x^2-1
\frac{1+\sqrt{5}}{2} | (1+√5)/2 | \dfrac{\sqrt{5}}{2} + \frac{1}{2}
\frac{\pi}{2} | π/2
\frac{1}{3}
0.333333
3, 5, 8 | 8, 5, 3 | 3,5,8 | \{3, 5, 8\}
3, 6, 8
(1,5) | \left( 1, 5 \right)
(5,1)
[1,5)
(1,5]
(-\infty, 3] | (-∞, 3]
\pm 6 | ±6 | 6, -6
6
x = 1, x = 2 | x = 2 or x = 1
3+4i
3-4i
x < 7 | 7 > x
x > 7
\begin{pmatrix}1\\2\end{pmatrix}
\begin{pmatrix}3\\2\end{pmatrix}
""".strip().splitlines()

SCALED_NUMBERS = """
30000 | 3万円 | 答案是3万元 | 3萬 | 3만 원 | 30 mil | 30 тысяч | 30k
300000000 | 3億円 | 3亿 | 3억 | 30 crore | 3 hundred million
35000 | 3万5000 | 3万5千円 | 3.5万 | 3만 5천
120000000 | 1億2千万 | 1亿2000万
3000000000000 | 3万亿 | 3兆円 | 3 Billionen | 3 billones
1500000 | 1,5 Millionen | 1,5 Mio. € | 1,5 млн | 15 lakh | 1 1/2 million | 1 million 500 thousand | 1.5M
1500000000 | 1,5 Milliarden | 1,5 milliard | 1,5 mil millones | 1,5 bilhão | 1.5B
3 | 3千米 | 3 miles | 3 millimetres
""".strip().splitlines()


def find_wrong_pairs(lines, prediction_format="{}", reference_format="{}"):
    """Compare each answer with the first answer of its own line and of the three lines on either side."""
    rows = [line.split(" | ") for line in lines]
    return [
        (answer, other[0])
        for index, row in enumerate(rows)
        for answer in row
        for other in rows[max(0, index - 3) : index + 4]
        if final_number(prediction_format.format(answer), reference_format.format(other[0])) != (row is other)
    ]


def test_only_equivalent_expressions_are_equal():
    assert find_wrong_pairs(EXPRESSIONS, r"So \boxed{{{}}}. Checked in 2 ways.", r"\boxed{{{}}}") == []


@pytest.mark.parametrize("answer_format", ["{}", "2 steps\n#### {}\nThen 9 more", "After 2 steps we get {}."])
def test_unboxed_expression_is_extracted_completely(answer_format):
    rows = [line.split(" | ") for line in EXPRESSIONS]
    if answer_format.startswith("After"):  # in prose, only the last equation is the answer
        rows = [row for row in rows if not row[0].startswith("x = ")]
    pairs = [(answer_format.format(answer), rf"\boxed{{{row[0]}}}") for row in rows for answer in row]
    assert [pair for pair in pairs if not final_number(*pair)] == []


def test_scale_words_are_expanded_in_all_languages():
    assert find_wrong_pairs(SCALED_NUMBERS) == []


@pytest.mark.parametrize(
    ("prediction", "reference", "expected"),
    [
        (r"\boxed{\text{red}} after 3 draws", r"\boxed{\text{blue}} after 3 draws", 0),
        (r"\boxed{\text{Red}}", r"\boxed{red}", 1),
        (r"\boxed{dog}", r"\boxed{god}", 0),
        (r"\boxed{(1,5)}", r"\boxed{\frac{3}{2}}", 0),
        ("17", r"\boxed{12 + 5 = 17}", 1),
        (r"Put it in \boxed{}. It is 17", "17", 1),
        (r"\boxed{x = 5 \text{ million}}", "5", 0),
        (r"\boxed{x = 50\%}", "0.5", 1),
        (r"\boxed{3\text{ hours } 20\text{ minutes}}", r"\boxed{4\text{ hours } 15\text{ minutes}}", 0),
        (r"\boxed{1011_2}", r"\boxed{1011_3}", 0),
        (r"\boxed{1011_{2}}", r"\boxed{1011_2}", 1),
        *((answer, "2", 0) for answer in ("∛2", r"\boxed{2R}", r"\boxed{2mn}", r"\boxed{2k}")),
        *((answer, "18", 1) for answer in ("R$ 18,00", "_18_", "18K")),
        ("3億円", "3万円", 0),
        ("1.5M", "1.5B", 0),
        ("It is 3 or 5.", "5", 0),
        ("If x = 2, y = 5.", "5", 1),
        ("In 2020, 18 people came.", "18", 1),
        ("She earns $18/h", "18", 1),
        ("She earns 9 * 2 = $<<9*2=18>>18 a day.", "18", 1),
        ("It costs $5 to $18.", "18", 1),
        ("An 18-year-old", "18", 1),
        ("It is **18**!", "18", 1),
        ("The total (1,234)", "1234", 1),
        ("$50$", "50%", 1),
    ],
)
def test_final_number_values(prediction, reference, expected):
    assert final_number(prediction, reference) == expected


@given(*4 * [st.integers(-9, 9)])
def test_sums_with_square_root_match_only_with_equal_coefficients(a, b, c, d):
    assert final_number(f"It is {a}{b:+}√5.", rf"\boxed{{{b}\sqrt{{5}}{a:+}}}") == 1
    assert final_number(f"It is {a}{b:+}√5.", rf"\boxed{{{c}{d:+}\sqrt{{5}}}}") == ((a, b) == (c, d))


@pytest.mark.parametrize(
    "unit",
    ["1", "1 ", "1,", "1.", "111,", "111 ", "(", "(1+", "1+", "$1 ", "x=", "1万", "#### ", r"\boxed{", r"\frac{1}"],
)
def test_degenerate_repetition_is_scored_within_two_seconds(unit):
    final_number("x+1", "7")  # imports Math-Verify
    start = time.process_time()
    assert final_number(unit * 2000, "7") == 0
    assert time.process_time() - start < 2


def test_answer_is_never_executed(tmp_path):
    assert final_number(rf"\boxed{{__import__('os').mkdir('{tmp_path}/ran') + 1}}", "x+1") == 0
    assert not (tmp_path / "ran").exists()
