"""Task weights and system prompts, label errors, and comparisons with other models, runs and seeds."""

import json

import pytest
from transformers import AutoTokenizer

from cpift.utils.files import read_json
from running import (
    assert_same_weights,
    build_targets,
    filter_training_jobs,
    list_dry_run_jobs,
    parse_job_names,
    read_result_table,
    run_snakemake,
)
from tiny import make_model, make_project, make_tokenizer, write_jsonl

pytestmark = pytest.mark.workflow
SYSTEM_PROMPT = "Be `brief`.\n```"
OTHER_TEMPLATE = "{% for m in messages %}<|turn|>{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"
OTHER_TEMPLATE += "{% if add_generation_prompt %}<|turn|>assistant: {% endif %}"


@pytest.fixture(scope="module")
def weighted_task_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("weighted_task")
    config = make_project(directory, baselines=["mixed", "average"], backbone={"epochs": 8})
    rows = [{"id": f"r{n}", "prompt": f"say {n}", "completion": "no" if n in (17, 40) else "yes"} for n in range(90)]
    task_options = {"weight": 3, "system": SYSTEM_PROMPT, "metric": ["exact_match", "macro_f1"], "holdout": 0.15}
    config["tasks"][0] = {"name": "say", "train": str(write_jsonl(directory / "say.jsonl", rows)), **task_options}
    return config, build_targets(config)


@pytest.mark.xdist_group("weighted_task")
class TestWeightedTaskRun:
    def test_system_prompt_is_used_in_training_scoring_and_model_cards(self, weighted_task_run):
        config, output_directory = weighted_task_run
        tokenizer = AutoTokenizer.from_pretrained(output_directory / "final")
        for split in ("train", "test"):
            assert all(
                tokenizer.decode(ids).startswith(SYSTEM_PROMPT)
                for ids in read_result_table(output_directory, f"data/say/{split}")["input_ids"]
            )
        for model in ("backbone", "fused", "final", "baselines/mixed", "baselines/average"):
            assert f"````text\n{SYSTEM_PROMPT}\n````" in (output_directory / model / "README.md").read_text()
            assert read_json(output_directory / model / "cpift.json")["data_sha256"].keys() == {"say", "parity"}
        plain = config | {
            "output": str(output_directory.parent / "plain"),
            "tasks": [config["tasks"][0] | {"system": None}],
        }
        prompts = (
            read_result_table(r, "data/say/test")["prompt"].tolist()
            for r in (output_directory, build_targets(plain, "data/say/test.parquet"))
        )
        assert next(prompts) == next(prompts)

    def test_the_weight_reaches_training_fusion_and_the_mean(self, weighted_task_run):
        output_directory = weighted_task_run[1]
        assert read_result_table(output_directory, "fusion").groupby("task")["weight"].first().to_dict() == {
            "parity": 0.25,
            "say": 0.75,
        }
        assert read_json(output_directory / "backbone/cpift.json")["settings"]["weight.say"] == 3
        assert "macro_f1" in (output_directory / "summary.txt").read_text()

    def test_predictions_identify_their_source_row_and_label_errors_are_found(self, weighted_task_run):
        output_directory = weighted_task_run[1]
        for row in read_result_table(output_directory, "predictions").query("task == 'say'").itertuples():
            assert (row.file, row.prompt, row.id) == (
                "say.jsonl",
                f"say {int(row.row) - 1}",
                f"r{int(row.row) - 1}",
            )
        held_out = set(read_result_table(output_directory, "predictions")["id"])
        label_errors = read_result_table(output_directory, "disputes").query("task == 'say'")
        assert set(label_errors["id"]) == {"r17", "r40"} - held_out != set()
        assert set(zip(label_errors["reference"], label_errors["prediction"], strict=True)) == {("no", "yes")}

    def test_external_model_scores_match_and_the_next_report_counts_regressions(self, weighted_task_run):
        config, output_directory = weighted_task_run
        (output_directory.parent / "old").symlink_to(
            build_targets(config | {"output": str(output_directory.parent / "copy")}, "backbone") / "backbone"
        )
        compared = config | {"compare": [{"name": "last-month", "model": "old"}]}
        assert not filter_training_jobs(parse_job_names(run_snakemake(output_directory.parent, compared)))
        columns = ["task", "split", "example", "prediction", "loss_sum", "row"]
        backbone_rows, external_rows = (
            read_result_table(output_directory, "predictions").query(f"model == '{m}'")[columns]
            for m in ("backbone", "last-month")
        )
        assert backbone_rows.to_numpy().tolist() == external_rows.to_numpy().tolist()
        assert "Since the previous run" not in (output_directory / "summary.txt").read_text()

        before = (
            read_result_table(output_directory, "predictions")
            .query("model == 'final' and split == 'test'")["score"]
            .to_numpy()
        )
        build_targets(config | {"backbone": {"epochs": 0.2}})
        regression_count = (
            before
            > read_result_table(output_directory, "predictions").query("model == 'final' and split == 'test'")["score"]
        ).sum()
        assert regression_count
        for _ in range(2):  # Rebuilding the report keeps the comparison with the previous run.
            assert f"{regression_count} broken." in (output_directory / "summary.txt").read_text().split("\n\n")[2]
            run_snakemake(output_directory.parent, config | {"backbone": {"epochs": 0.2}}, "--forcerun", "report")


def test_models_are_compared_without_training_using_their_chat_templates(tmp_path):
    make_model(tmp_path / "other", "qwen2", tokenizer=make_tokenizer(template=OTHER_TEMPLATE))
    turns = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "abcd", strict=True)]
    chats = [{"messages": [{"role": "system", "content": str(n)}, *turns]} for n in range(12)]
    config = make_project(tmp_path, compare=[{"name": "other", "model": "other"}])
    assert not filter_training_jobs(list_dry_run_jobs(tmp_path, config, "compare"))
    config["tasks"] = [{"name": "chat", "test": str(write_jsonl(tmp_path / "c.jsonl", chats)), "evaluation_only": True}]
    assert "other against base:" in run_snakemake(tmp_path, config)
    answers = read_result_table(tmp_path / "results", "compared/predictions")
    assert answers.groupby("model")["reference"].sum().to_dict() == {"base": "bd" * 12, "other": "bd" * 12}
    assert len(read_result_table(tmp_path / "results", "compared/comparisons").query("task.isna()")) == 2


@pytest.mark.parametrize(
    "overrides",
    [
        {"baselines": ["mixed"]},
        {
            "backbone": {"kind": "staged"},
            "fusion": {"omega": [0.5, 1]},
            "baselines": ["random_cores", "ties"],
            "lora": True,
        },
    ],
)
def test_additional_seeds_reuse_the_splits_and_do_not_retrain_the_first_seed(tmp_path, overrides):
    config = make_project(tmp_path, seed=5, **overrides)
    single_seed_jobs = list_dry_run_jobs(tmp_path, config)
    two_seed_jobs = list_dry_run_jobs(tmp_path, config := config | {"seed": [5, 8]})
    assert filter_training_jobs(two_seed_jobs) == filter_training_jobs(single_seed_jobs) | {
        f"seeds/8/{job}" for job in filter_training_jobs(single_seed_jobs)
    }
    if "lora" in overrides:
        return
    for task in config["tasks"]:
        task["holdout"] = 0.3
    output_directory = build_targets(config | {"seed": 5})
    assert all(
        job.startswith("seeds/8/") for job in filter_training_jobs(parse_job_names(run_snakemake(tmp_path, config)))
    )
    with pytest.raises(AssertionError):
        assert_same_weights(output_directory / "backbone", output_directory / "seeds/8/backbone")
    answers = [
        read_result_table(directory, "predictions") for directory in (output_directory, output_directory / "seeds/8")
    ]
    assert answers[0]["prompt"].tolist() == answers[1]["prompt"].tolist()
    mean = (
        sum(
            read_result_table(f, "means").query("model == 'mixed' and split == 'test'")["value"].item()
            for f in (output_directory, output_directory / "seeds/8")
        )
        / 2
    )
    summary = (output_directory / "summary.txt").read_text()
    assert "means over the seeds 5 and 8" in summary
    assert next(line for line in summary.splitlines() if line.startswith("mean")).endswith(f"{100 * mean:.1f}")
    assert json.loads((output_directory / "run.json").read_text())["config"]["seed"] == [5, 8]
