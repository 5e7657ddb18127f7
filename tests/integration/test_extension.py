"""Adding tasks to a finished run."""

import json
from pathlib import Path

import pandas as pd
import pytest

from cpift.config import parse_config
from cpift.errors import UserError
from running import (
    assert_core_kept,
    assert_same_weights,
    build_targets,
    count_calibration_tokens,
    count_sampling_tokens,
    get_mtimes,
    list_dry_run_jobs,
    read_result_table,
    run_snakemake,
)
from tiny import make_project, write_task

pytestmark = [pytest.mark.workflow, pytest.mark.xdist_group("extension")]


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    config = make_project(tmp_path_factory.mktemp("first"))
    return config, build_targets(config)


def build_extension_config(previous_directory, directory, *tasks, **overrides):
    return {
        "extends": str(previous_directory),
        "output": str(directory / "more"),
        "device": "cpu",
        "precision": "fp32",
        "train": {"learning_rate": 0.01, "batch_size": 8, "weight_decay": 0.1},
        "retention": {"examples": 8},
        "tasks": [{"name": task, "train": str(write_task(directory / f"{task}.jsonl", "shout"))} for task in tasks],
        **overrides,
    }


def test_only_the_new_task_is_probed_and_the_earlier_run_is_untouched(first_run, tmp_path):
    (_, previous_directory), output_directory = first_run, tmp_path / "more"
    before, config = (
        get_mtimes(previous_directory),
        build_extension_config(previous_directory, tmp_path, "shout", consolidation={"keep_best": False}),
    )
    run_snakemake(tmp_path, config, output_directory / "final")
    assert get_mtimes(previous_directory) == before
    assert sorted(path.stem for path in (output_directory / "training").iterdir()) == ["consolidation", "probe-shout"]
    assert_same_weights(output_directory / "backbone", previous_directory / "final")
    for task in ("copy", "parity"):
        assert_core_kept(previous_directory, task, previous_directory / "final", output_directory / "final")
    assert not list_dry_run_jobs(tmp_path, config, output_directory / "final")


def test_an_extension_learns_its_task_is_scored_on_all_and_can_be_extended(first_run, tmp_path):
    baselines = ["continued", "continued_replay"]
    output_directory = build_targets(
        build_extension_config(first_run[1], tmp_path, "shout", baselines=baselines, cluster={"threshold": 0})
    )
    loss = pd.read_parquet(output_directory / "scores.parquet").query("metric == 'loss' and split == 'test'")
    loss = loss.pivot(index="task", columns="model", values="value")
    assert loss["final"]["shout"] < loss["backbone"]["shout"]
    assert loss["probe"].dropna().index.tolist() == ["shout"]
    assert set(pd.read_parquet(output_directory / "means.parquet")["model"]) == {
        "base",
        "backbone",
        "fused",
        "final",
        *baselines,
    }
    tokens = {path.stem: pd.read_parquet(path)["tokens"].sum() for path in (output_directory / "training").iterdir()}
    rows = pd.concat(pd.read_parquet(path) for path in output_directory.glob("data/*/train.parquet"))
    sampling_token_count = count_sampling_tokens(output_directory)
    # Calibration uses every row.
    assert count_calibration_tokens(output_directory) == 2 * (rows["input_ids"].map(len).sum() + sampling_token_count)
    token_budget = tokens["probe-shout"] + tokens["consolidation"] + count_calibration_tokens(output_directory)
    token_budget += sampling_token_count
    for name in baselines:
        assert abs(tokens[f"baseline-{name}"] - token_budget) < 25

    (tmp_path / "again").mkdir()
    next_extension = build_extension_config(
        output_directory, tmp_path / "again", "a", "b", core={"percent": [1, 2]}, fusion={"omega": 1}
    )
    next_extension["consolidation"] = {
        "keep_best": False
    }  # Otherwise the backbone, trained on these answers, may be kept.
    last_directory = build_targets(next_extension | {"cluster": {"threshold": 1, "order": ["b"]}}, "final")
    stages = pd.read_parquet(last_directory / "clusters.parquet").set_index("task")["stage"].to_dict()
    assert stages == {"copy": 1, "parity": 1, "shout": 1, "b": 2, "a": 3}
    for task in ("copy", "shout"):
        assert_core_kept(output_directory, task, output_directory / "final", last_directory / "final")


def test_a_copy_of_the_earlier_config_may_repeat_its_model_and_tasks(first_run, tmp_path):
    config, new = first_run[0], build_extension_config(first_run[1], tmp_path, "shout")
    repeated = parse_config(config | new | {"tasks": [*config["tasks"], *new["tasks"]]})
    assert repeated.probe_task_names == ["shout"]
    assert repeated.train_task_names == parse_config(new).train_task_names


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: {"extends": c["output"]}, "not a finished run"),
        (lambda c: {"output": c["extends"] + "/."}, "output: choose a directory outside"),
        (lambda c: {"model": "gpt2"}, "model: the run that this extends has"),
        (lambda c: {"chat_template": "{{ messages }}"}, "chat_template: the run that"),
        (lambda c: {"drop": ["shout", "x"]}, "drop: 'shout' is not a task of the run"),
        (lambda c: {"relearn": ["x"]}, "relearn: 'x' is not a task of the run"),
        (lambda c: {"tasks": [c["tasks"][0] | {"checkpoint": "x"}]}, r"tasks\[0\].checkpoint"),
        (lambda c: {"tasks": [], "fusion": {"omega": 1}}, "need a new or changed task"),
        (lambda c: {"backbone": {"kind": "staged"}}, "backbone.kind: remove it"),
        (lambda c: {"baselines": ["mixed"]}, "mixed cannot go with `extends`"),
        (lambda c: {"extends": None, "model": "m", "baselines": ["continued"]}, "continued needs `extends`"),
    ],
)
def test_invalid_extension_config_is_rejected(first_run, tmp_path, change, message):
    config = build_extension_config(first_run[1], tmp_path, "shout")
    with pytest.raises(UserError, match=message):
        parse_config(config | change(config))


@pytest.mark.parametrize("text", ["", "[]", '{"config": {"lr": 1}}'])
def test_run_json_from_another_tool_is_rejected(tmp_path, text):
    (tmp_path / "run.json").write_text(text)
    with pytest.raises(UserError, match="not a finished run"):
        parse_config(build_extension_config(tmp_path, tmp_path, "shout"))


def test_run_json_without_the_extends_key_can_be_extended(first_run, tmp_path):
    run_metadata = json.loads((first_run[1] / "run.json").read_text())
    del run_metadata["config"]["extends"]
    (tmp_path / "old").mkdir()
    (tmp_path / "old/run.json").write_text(json.dumps(run_metadata))
    assert list(parse_config(build_extension_config(tmp_path / "old", tmp_path, "shout")).inherited_tasks) == [
        "copy",
        "parity",
    ]


def test_inherited_task_with_changed_labels_is_retrained(first_run, tmp_path):
    file, config = Path(first_run[0]["tasks"][0]["train"]), build_extension_config(first_run[1], tmp_path)
    config["consolidation"] = {"keep_best": False}
    assert "list a task to train" in run_snakemake(tmp_path, config, "--dry-run", succeeds=False)
    original = file.read_text()
    file.write_text(original.replace('"completion": "1"', '"completion": "one"'))
    try:
        assert "baseline-continued" in list_dry_run_jobs(tmp_path, config | {"baselines": ["continued"]})
        output_directory = build_targets(config, "final")
    finally:
        file.write_text(original)
    assert sorted(path.stem for path in (output_directory / "training").iterdir()) == ["consolidation", "probe-copy"]
    assert count_training_tokens(output_directory) > count_training_tokens(first_run[1])
    assert_core_kept(first_run[1], "parity", first_run[1] / "final", output_directory / "final")


def count_training_tokens(output_directory):
    return read_result_table(output_directory, "data/copy/train")["input_ids"].map(len).sum()


def test_task_with_changed_keys_is_retrained_and_not_scored_on_previous_training_rows(first_run, tmp_path):
    (copy, _), previous_directory = first_run[0]["tasks"], first_run[1]
    assert parse_config(
        build_extension_config(previous_directory, tmp_path, "shout") | {"relearn": ["copy"]}
    ).probe_task_names == [
        "copy",
        "shout",
    ]
    assert not parse_config(
        build_extension_config(previous_directory, tmp_path) | {"tasks": [copy | {"metric": "f1"}]}
    ).probe_task_names
    output_directory = build_targets(
        build_extension_config(previous_directory, tmp_path) | {"tasks": [copy | {"holdout": 0.4}]},
        "final",
        "data/copy/test.parquet",
    )
    assert (output_directory / "probes/copy").exists()
    training_rows = set(map(tuple, read_result_table(previous_directory, "data/copy/train")["input_ids"]))
    for split in ("validation", "test"):
        assert training_rows.isdisjoint(
            map(tuple, read_result_table(output_directory, f"data/copy/{split}")["input_ids"])
        )


def test_a_dropped_task_is_no_longer_replayed_frozen_or_scored(first_run, tmp_path):
    config = build_extension_config(first_run[1], tmp_path, drop=["copy"], retention=False)
    del config["tasks"]
    output_directory = build_targets(config)
    assert (
        set(read_result_table(output_directory, "scores")["task"])
        == set(read_result_table(output_directory, "clusters")["task"])
        == {"parity"}
    )
    assert_same_weights(output_directory / "final", first_run[1] / "final")
    (tmp_path / "back").mkdir()
    held_out = {"name": "x", "test": first_run[0]["tasks"][0]["train"], "evaluation_only": True}
    next_extension = build_targets(
        build_extension_config(output_directory, tmp_path / "back") | {"tasks": [held_out]}, "data/x/test.parquet"
    )
    assert len(read_result_table(next_extension, "data/x/test")) == 48 - len(
        read_result_table(first_run[1], "data/copy/train")
    )
