"""Changes that cpift makes to results outside their step: model card updates, and `task` and `job` columns."""

import pyarrow.parquet as pq
import pytest
from huggingface_hub import EvalResult, ModelCard

from cpift.cache.amendment import amend_result_file
from cpift.cache.commit import commit_outputs
from cpift.cache.job_spec import JobSpec
from cpift.cache.metadata import CacheKey, OutputMetadata
from cpift.cache.table_labels import label_output_tables
from cpift.errors import UserError
from cpift.report.card_editing import parse_card, replace_evaluation
from cpift.report.card_evaluation import CardEvaluation, _build_eval_result
from cpift.report.model_card import write_adapter_card
from cpift.utils.parquet import read_rows, write_table

CARD = "---\ntags: [cpift]\nlicense: mit\n---\n\n# Title\n"


def build_job_spec(output_directory, path):
    return JobSpec("job", "rule", 1, {}, {"result": path}, {}, {}, {}, str(output_directory), "invocation")


def commit_staged_result(output_directory, path):
    job_spec = build_job_spec(output_directory, path)
    commit_outputs(job_spec, CacheKey.from_job_spec(job_spec), output_directory / "staging")


def commit_card(output_directory, text):
    (output_directory / "staging/final").mkdir(parents=True)
    (output_directory / "staging/final/README.md").write_text(text)
    commit_staged_result(output_directory, "final")


def add_evaluation(text, value):
    card = parse_card(text)
    replace_evaluation(card, f"score {value}", [_build_eval_result("a", (None, None, "test"), "f1", value, {})], "m")
    return str(card)


@pytest.mark.parametrize("is_edited", [False, True])
def test_amended_file_keeps_the_result_hash_and_is_not_taken_for_an_edit(tmp_path, is_edited):
    commit_card(tmp_path, "first")
    result_hash = OutputMetadata.load_if_exists(tmp_path, "final").hash
    amend_result_file(tmp_path, "final", "README.md", "amended")
    if is_edited:
        (tmp_path / "final/README.md").write_text("edited")
    amend_result_file(tmp_path, "final", "README.md", "amended again")
    assert OutputMetadata.load_if_exists(tmp_path, "final").hash == result_hash
    commit_card(tmp_path, "second")
    expected = {"README.md": "second"} | ({"README.edited-1.md": "amended again"} if is_edited else {})
    assert {file.name: file.read_text() for file in (tmp_path / "final").iterdir()} == expected


def test_updating_a_card_replaces_only_the_generated_parts():
    card = ModelCard(add_evaluation(CARD, 0.25) + "My notes.\n")
    card.data.eval_results.append(EvalResult("text-generation", "mine", "mine", "acc", 0.9))
    text = add_evaluation(str(card), 0.5)
    card = ModelCard(text)
    assert [(result.dataset_name, result.metric_value) for result in card.data.eval_results] == [
        ("a", 0.5),
        ("mine", 0.9),
    ]
    assert card.data.license == "mit"
    assert [line for line in card.text.splitlines() if line and "<!--" not in line] == [
        "# Title",
        "score 0.5",
        "My notes.",
    ]
    assert add_evaluation(text, 0.5) == text


def test_foreign_and_invalid_cards_are_not_rewritten():
    evaluation = CardEvaluation("final", None, {}, {})
    assert evaluation.update_card("mine") == "mine"
    with pytest.raises(UserError, match="its metadata is invalid"):
        evaluation.update_card("---\ntags: [cpift\n---\n")


def test_adapter_card_does_not_claim_the_scores_of_the_full_model(tmp_path):
    (tmp_path / "cpift.json").write_text("{}")
    (tmp_path / "README.md").write_text(add_evaluation(CARD, 0.25))
    (tmp_path / "adapter").mkdir()
    write_adapter_card(tmp_path / "adapter", tmp_path, 4)
    card = ModelCard.load(tmp_path / "adapter/README.md")
    assert card.data.to_dict() == {"tags": ["cpift"], "license": "mit", "library_name": "peft"}
    assert "score 0.25" not in card.text


def test_local_tasks_get_valid_and_distinct_dataset_ids():
    results = [_build_eval_result(name, (None, None, "test"), "f1", 1, {}) for name in ("数学 a", "物理 a")]
    assert {result.dataset_type for result in results} == {"___a"}
    assert len({result.unique_identifier for result in results}) == 2


def stage_and_label_table(directory, path, rows):
    table = directory / "staging" / path
    table.parent.mkdir(parents=True, exist_ok=True)
    write_table(table, rows)
    label_output_tables(build_job_spec(directory, path), directory / "staging")
    return table


@pytest.mark.parametrize(
    ("path", "columns"),
    [
        ("data/training/train.parquet", {"task": "training"}),
        ("seeds/1/sweeps/percent-2/deltas/v1.5 math.parquet", {"task": "v1.5 math"}),
        ("training/probe-math.parquet", {"job": "probe-math"}),
        ("validation/backbone.parquet", {"job": "backbone"}),
        (".cpift/origins/validation/test.parquet", {}),
        ("scores.parquet", {}),
    ],
)
def test_table_gets_the_task_or_job_in_its_path(tmp_path, path, columns):
    rows = [{"input_ids": [1, 2]}, {"input_ids": [3]}]
    table = stage_and_label_table(tmp_path, path, rows)
    assert read_rows(table) == [row | columns for row in rows]
    assert b"cpift.format_version" in pq.read_schema(table).metadata


def test_unchanged_table_of_an_earlier_release_keeps_its_hash(tmp_path):
    path = "data/math/train.parquet"
    (tmp_path / "staging" / path).parent.mkdir(parents=True)
    write_table(tmp_path / "staging" / path, [{"x": 1}])
    commit_staged_result(tmp_path, path)
    assert stage_and_label_table(tmp_path, path, [{"x": 1}]).read_bytes() == (tmp_path / path).read_bytes()
    assert read_rows(stage_and_label_table(tmp_path, path, [{"x": 2}])) == [{"x": 2, "task": "math"}]
