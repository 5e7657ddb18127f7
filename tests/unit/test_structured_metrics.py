"""JSON and classification metrics, weighted means, and aggregation over seeds."""

import json
import subprocess
import sys
from itertools import permutations

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torchmetrics.functional.classification import multiclass_f1_score

from cpift.config.metrics import ScoredTask
from cpift.evaluation.metrics.structured import json_f1, json_valid, macro_f1
from cpift.report.seeds import aggregate_over_seeds
from scored import build_score_tables, make_output_rows


@pytest.mark.parametrize(
    ("prediction", "valid", "f1"),
    [
        ('{"tags": ["b", "a"], "n": 1.0, "who": {"name": "Zoe\u0308"}}', 1, 1),
        ('{"n": true, "who": {"name": "Zoë"}, "tags": ["a", "b"]}', 1, 3 / 4),
        ('{"n": "1", "name": "Zoë", "tags": ["a", "a"]}', 1, 1 / 4),
        ('{"n": 1}', 1, 2 / 5),
        ("{}", 1, 0),
        ("1", 0, 0),
        ('{"n": NaN}', 0, 0),
        ('```json\n{"n": 1}\n```', 0, 0),
        ("[" * 100_000, 0, 0),
    ],
    ids=lambda value: str(value)[:30],
)
def test_json_is_parsed_strictly_and_compared_by_field(prediction, valid, f1):
    reference = '{"n": 1, "who": {"name": "Zoë"}, "tags": ["a", "b"]}'
    assert (json_valid(prediction, reference), json_f1(prediction, reference)) == pytest.approx((valid, f1))


leaves = st.none() | st.booleans() | st.integers() | st.text("ab")
documents = st.recursive(leaves, lambda inner: st.lists(inner) | st.dictionaries(st.text("ab"), inner), max_leaves=8)


@given(documents, documents)
def test_json_f1_is_symmetric_and_one_for_equal_documents(first, second):
    first, second = json.dumps(first), json.dumps(second)
    assert 0 <= json_f1(first, second) == json_f1(second, first) <= json_f1(first, first) == 1


@pytest.mark.parametrize(
    ("prediction", "reference", "expected"),
    [
        ([{"name": "a", "age": 2}, {"name": "b", "age": 1}], [{"name": "a", "age": 1}, {"name": "b", "age": 2}], 0.5),
        ([{"name": "b", "age": 2}, {"name": "a", "age": 1}], [{"name": "a", "age": 1}, {"name": "b", "age": 2}], 1),
        ({"pairs": [["a", 2], ["b", 1]]}, {"pairs": [["a", 1], ["b", 2]]}, 0.5),
        ([{"name": "a"}, {"age": 1}], [{"name": "a", "age": 1}], 0.5),
        ([{"name": "a"}, {"name": "a"}], [{"name": "a"}], 2 / 3),
    ],
)
def test_json_records_are_matched_one_to_one(prediction, reference, expected):
    assert json_f1(json.dumps(prediction), json.dumps(reference)) == pytest.approx(expected)


@given(*2 * [st.lists(st.fixed_dictionaries(dict.fromkeys("abc", st.integers(0, 2))), min_size=4, max_size=4)])
def test_json_records_are_matched_optimally(prediction, reference):
    match_counts = (
        sum(len(actual.items() & expected.items()) for actual, expected in zip(order, reference, strict=True))
        for order in permutations(prediction)
    )
    assert json_f1(json.dumps(prediction), json.dumps(reference)) == pytest.approx(max(match_counts) / 12)


def make_label_rows(pairs):
    return [{"reference": f"l{true_label}", "prediction": f" l{answer}"} for true_label, answer in pairs]


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 5)), min_size=1, max_size=40))
def test_macro_f1_matches_torchmetrics_on_reference_labels(pairs):
    true_labels, predicted_labels = torch.tensor(pairs).T
    expected = multiclass_f1_score(predicted_labels, true_labels, 6, average=None)[true_labels.unique()].mean()
    assert macro_f1(make_label_rows(pairs)).score_sums.mean() == pytest.approx(expected.item(), abs=1e-6)


def test_macro_f1_standard_error_matches_bootstrap():
    generator = np.random.default_rng(0)
    true_labels = generator.choice(4, 400, p=[0.6, 0.2, 0.1, 0.1])
    rows = np.array(
        make_label_rows(
            zip(true_labels, np.where(generator.random(400) < 0.7, true_labels, generator.choice(5, 400)), strict=True)
        )
    )
    resampled = [macro_f1(generator.choice(rows, 400)).score_sums.mean() for _ in range(400)]
    assert stats.sem(macro_f1(rows).score_sums) == pytest.approx(np.std(resampled), rel=0.1)


def test_mean_uses_task_weights_and_primary_metric(tmp_path):
    rows = make_output_rows("a", "test", ["right"] * 10) + make_output_rows(
        "b", "test", ["right"] * 2 + ["right or not"] * 8
    )
    tasks = {"a": ScoredTask("exact_match", weight=3), "b": ScoredTask("exact_match", other_metrics=("f1", "macro_f1"))}
    tables = build_score_tables(tmp_path, {"m": rows}, tasks=tasks)
    assert tables["means"]["value"].tolist() == pytest.approx([(3 * 1 + 0.2) / 4])
    others = tables["scores"].query("task == 'b'").set_index("metric")["value"]
    assert others[["f1", "macro_f1"]].tolist() == pytest.approx([0.6, 1 / 3])


def test_score_table_counts_excluded_rows(tmp_path):
    tables = build_score_tables(
        tmp_path, {"a": make_output_rows("t", "test", ["right"] * 20)}, splits={"test": {"kept": 25, "too_long": 75}}
    )
    assert tables["scores"][["n", "left_out"]].drop_duplicates().to_numpy().tolist() == [[20, 80]]


def test_seed_aggregation_imports_scipy_only_when_called():
    code = """
import pandas as pd
from cpift.utils.imports import block_imports
with block_imports("scipy"):
    from cpift.report.seeds import aggregate_over_seeds
row = {"model": ["final"], "split": "test", "value": 0.5, "ci_low": 0.4, "ci_high": 0.6}
assert len(aggregate_over_seeds({"means": pd.DataFrame(row), "seeds/1/means": pd.DataFrame(row)})["means"]) == 1
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_seed_variance_widens_confidence_interval():
    def aggregate_differences(differences):
        keys = {"model": ["final"], "versus": "mixed", "task": None, "split": "test"}
        frames = (pd.DataFrame(keys | {"value": v, "ci_low": v - 0.01, "ci_high": v + 0.01}) for v in differences)
        tables = dict(zip(("comparisons", "seeds/1/comparisons", "seeds/2/comparisons"), frames, strict=True))
        return aggregate_over_seeds(tables)["comparisons"][["value", "ci_low"]].iloc[0].tolist()

    assert aggregate_differences([0.05] * 3) == pytest.approx([0.05, 0.04])
    assert aggregate_differences([0.02, 0.05, 0.08]) == pytest.approx(
        [0.05, 0.05 - np.hypot(0.01, 4.30265273 * 0.03 / 3**0.5)]
    )
