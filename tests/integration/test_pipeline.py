"""End-to-end runs of the whole pipeline, and the files that they write."""

import html
import re

import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch
from transformers import AutoModelForCausalLM, pipeline

from cpift.config import baselines
from cpift.utils.files import read_json
from running import (
    assert_core_kept,
    assert_same_weights,
    build_targets,
    count_calibration_tokens,
    count_sampling_tokens,
    load_weights,
    read_result_table,
)
from tiny import make_model, make_project, write_jsonl, write_task

pytestmark = pytest.mark.workflow
BASELINES = [name for name in baselines.BASELINES if name not in baselines.CONTINUED_BASELINES]
MARKUP = "<script>alert(1)</script>"


def assert_pipeline_matches_predictions(root):
    generate = pipeline("text-generation", str(root / "final"), device="cpu")
    for row in (
        read_result_table(root, "predictions").query("model == 'final' and split == 'test'").head(4).itertuples()
    ):
        max_new_tokens = read_json(root / f"data/{row.task}/summary.json")["longest_answer"] * 5 // 4 + 2
        chat = generate([{"role": "user", "content": row.prompt}], max_new_tokens=max_new_tokens)[0]["generated_text"]
        assert chat[-1]["content"].strip() == row.prediction


@pytest.mark.parametrize(
    "family", ["llama", "mistral", "qwen2", "qwen3", "gemma2", "gpt2", "gpt_neox", "mixtral", "mamba"]
)
def test_each_family_runs_end_to_end(tmp_path, family):
    consolidation = {"keep_stages": True, "keep_best": False, "fraction": 0.5, "weight_decay": 0.1}
    settings = {
        "cluster": {"threshold": 1, "order": ["parity"]},
        "consolidation": consolidation,
        "fusion": {"omega": 1},
    }
    root = build_targets(make_project(tmp_path, family, **settings), "scores.parquet")
    loss = (
        read_result_table(root, "scores").query("metric == 'loss' and split == 'test'").groupby("model")["value"].mean()
    )
    assert loss["final"] < loss["backbone"] < loss["base"]
    assert_core_kept(root, "parity", root / "stages/1", root / "stages/2")
    assert load_weights(root / "final").keys() == load_weights(tmp_path / "model").keys()
    assert_pipeline_matches_predictions(root)


@pytest.fixture(scope="module")
def all_baselines_output(tmp_path_factory):
    directory = tmp_path_factory.mktemp("everything")
    settings = {
        "baselines": BASELINES,
        "retention": {"examples": 8},
        "backbone": {"skip_learnt": False},  # hard-example sampling overshoots the planned tokens by part of a row
        "baseline": {"stages": [["parity"], ["copy", "shout"]]},
        "cluster": {"threshold": 1},
    }
    config = make_project(
        directory, tasks=("copy", "parity", "shout"), consolidation={"keep_best": False, "fraction": 0.3}, **settings
    )
    make_model(directory / "model", dtype=torch.bfloat16)
    for task in config["tasks"]:
        write_task(task["train"], task["name"], rows=120)
    evaluation_file = write_jsonl(directory / "outside.jsonl", [{"prompt": MARKUP, "completion": "x"}])
    config["tasks"].append(
        {"name": "außen 日本", "test": str(evaluation_file), "evaluation_only": True, "metric": "rouge_l"}
    )
    return build_targets(config)


@pytest.mark.xdist_group("everything")
class TestRunWithEveryBaseline:
    def test_tables_have_the_documented_columns_and_a_version(self, all_baselines_output):
        for name, columns in {
            "data/copy/train": "input_ids loss_mask",
            "deltas/copy": "tensor layer module numel l2 mean_abs max_abs core_count",
            "cores/copy": "tensor index delta",
            "overlap": "task_a task_b jaccard chance",
            "clusters": "task cluster stage",
            "training/probe-copy": "stage step loss learning_rate tokens seconds attempt",
            "scores": "model task split metric value ci_low ci_high n",
        }.items():
            assert (
                read_result_table(all_baselines_output, name).columns.tolist()[: len(columns.split())]
                == columns.split()
            )
        assert {
            pq.read_schema(path).metadata[b"cpift.format_version"] for path in all_baselines_output.rglob("*.parquet")
        } == {b"1"}

    def test_models_load_in_their_documented_dtypes(self, all_baselines_output):
        expected = dict.fromkeys(("backbone", "probes/copy", "fused"), torch.float32)
        expected |= dict.fromkeys(("final", *(f"baselines/{name}" for name in BASELINES)), torch.bfloat16)
        assert {
            name: AutoModelForCausalLM.from_pretrained(all_baselines_output / name).dtype for name in expected
        } == expected

    def test_trained_baselines_get_the_tokens_of_all_phases(self, all_baselines_output):
        tokens = {
            path.stem: pd.read_parquet(path)["tokens"].sum() for path in (all_baselines_output / "training").iterdir()
        }
        method_token_count = sum(count for name, count in tokens.items() if not name.startswith("baseline"))
        sampling_token_count = count_sampling_tokens(all_baselines_output)
        method_token_count += count_calibration_tokens(all_baselines_output) + sampling_token_count
        tokens["baseline-mixed_replay"] += sampling_token_count
        for name in (name for name in BASELINES if isinstance(baselines.BASELINES[name], baselines.TrainedBaseline)):
            assert 0 <= tokens[f"baseline-{name}"] - method_token_count < 3 * 25
        token_row = (all_baselines_output / "report.html").read_text().partition("training tokens</th>")[2]
        base, _, _, _, final, *_ = re.findall(r">([\d,]+)</td>", token_row)
        assert (base, final) == ("0", f"{method_token_count:,}")

    def test_each_ablation_changes_only_its_component(self, all_baselines_output):
        assert read_result_table(all_baselines_output, "training/consolidation")["stage"].max() == 3
        assert read_result_table(all_baselines_output, "training/baseline-single_stage")["stage"].max() == 1
        true_core, random_core = (
            read_result_table(all_baselines_output, "cores/copy"),
            read_result_table(all_baselines_output, ".cpift/ablations/random_cores/cores/copy"),
        )
        assert len(true_core) == len(random_core) > 5 * len(true_core.merge(random_core))
        frozen_log, unfrozen_log = (
            read_result_table(all_baselines_output, f"training/{name}")
            for name in ("consolidation", "baseline-no_freezing")
        )
        assert (frozen_log["grad_norm"] == unfrozen_log["grad_norm"]).tolist() == (frozen_log["stage"] == 1).tolist()

    def test_every_model_is_scored_and_mean_excludes_untrained_tasks(self, all_baselines_output):
        scores = read_result_table(all_baselines_output, "scores")
        assert scores["model"].unique().tolist()[:1] == ["base"]
        assert set(scores["model"]) == {"base", "backbone", "probe", "fused", "final", *BASELINES}
        assert (scores["ci_low"] <= scores["value"] + 1e-9).all()
        assert (scores["value"] <= scores["ci_high"] + 1e-9).all()
        matches = scores.query("metric == 'exact_match' and split == 'test' and task != 'außen 日本'")
        means = read_result_table(all_baselines_output, "means").query("split == 'test'").set_index("model")["value"]
        assert means.to_dict() == pytest.approx(matches.groupby("model")["value"].mean().to_dict())

    def test_report_is_self_contained_escapes_markup_and_opens_with_recommendation(self, all_baselines_output):
        page, summary = ((all_baselines_output / name).read_text() for name in ("report.html", "summary.txt"))
        assert re.findall("<script[^>]*>", page) == ['<script id="answers" type="application/json">', "<script>"]
        assert "&lt;script&gt;alert(1)" in page
        assert {source[:5] for source in re.findall(r'(?:src|href)="([^"]*)', page)} == {"data:"}
        assert f"<h1>{summary.splitlines()[0]}</h1>" in html.unescape(page)
        assert f"Final model: {all_baselines_output / 'final'}" in summary

    def test_run_metadata_has_config_versions_and_data_hashes(self, all_baselines_output):
        record = read_json(all_baselines_output / "run.json")
        assert record["config"]["core"] == {"percent": [1.0]}
        assert record["packages"]["torch"].split("+")[0] == torch.__version__.split("+")[0]
        assert len(record["data_sha256"]["copy"]["train"]["copy.jsonl"]) == 64
        assert "| copy |" in (all_baselines_output / "final/README.md").read_text()
        assert not any(
            str(all_baselines_output.parent) in (all_baselines_output / "final" / n).read_text()
            for n in ("README.md", "cpift.json")
        )


def test_same_seed_gives_same_weights_for_any_task_order(tmp_path):
    config = make_project(tmp_path, "gpt2", consolidation={"keep_best": False})
    first = build_targets(config, "final")
    reordered = build_targets(config | {"output": str(tmp_path / "again"), "tasks": config["tasks"][::-1]}, "final")
    other_seed = build_targets(config | {"output": str(tmp_path / "other"), "seed": 1}, "final")
    assert_same_weights(first / "final", reordered / "final")
    with pytest.raises(AssertionError):
        assert_same_weights(first / "final", other_seed / "final")


def test_a_staged_backbone_keeps_the_first_clusters_core(tmp_path):
    settings = {
        "backbone": {"kind": "staged"},
        "cluster": {"threshold": 1, "order": ["copy"]},
        "fusion": {"omega": 0.5},
    }
    config = make_project(tmp_path, baselines=["no_freezing"], consolidation={"data": "cluster"}, **settings)
    config["train"] |= {"batch_size": 2, "epochs": 2}  # enough steps for a probe to keep this batch size
    root = build_targets(config)
    # The first stage has only one task, so its training is identical to that task's probe.
    assert_core_kept(root, "copy", root / "probes/copy", root / "backbone")
    with pytest.raises(AssertionError):
        assert_core_kept(root, "copy", root / "probes/copy", root / ".cpift/ablations/no_freezing/backbone")
    assert read_result_table(root, "validation/backbone")["stage"].tolist() == [0, 0, 1, 1, 2, 2]


def test_final_model_falls_back_to_better_backbone_and_reports_it(tmp_path):
    root = build_targets(make_project(tmp_path, fusion={"omega": 300}, consolidation={"learning_rate": 50}))
    assert_same_weights(root / "final", root / "backbone")
    for name in ("summary.txt", "report.html", "final/README.md"):
        assert "The final model is the backbone" in (root / name).read_text()
        assert "rolled back for raising" in (root / name).read_text()


def test_sweep_shares_upstream_results_and_selects_lowest_validation_error(tmp_path):
    sweep = {"core": {"percent": [1, 5]}, "cluster": {"threshold": [0, 1]}, "fusion": {"omega": [0, "auto"]}}
    root = build_targets(make_project(tmp_path, backbone={"kind": "base"}, **sweep))
    assert [len(list(root.glob(f"sweeps/*/{name}"))) for name in ("cores", "clusters.parquet", "fused", "final")] == [
        2,
        4,
        4,
        8,
    ]
    rows = read_result_table(root, "sweep")
    (chosen,) = rows[rows["chosen"]].itertuples()
    assert chosen.error == rows["error"].min()
    assert_same_weights(root / "final", root / chosen.folder)
    assert read_result_table(root, "cores/copy").equals(
        read_result_table(root, f"sweeps/percent-{chosen.percent:g}/cores/copy")
    )


def test_long_answers_are_scored_without_generation_and_test_data_does_not_affect_weights(tmp_path):
    config = make_project(tmp_path, tasks=["copy"])
    write_jsonl(tmp_path / "copy.jsonl", [{"prompt": str(n), "completion": f"long {n} " * 20} for n in range(20)])
    roots = []
    for kind in ("copy", "shout"):
        test = write_jsonl(tmp_path / f"{kind}-test.jsonl", [{"prompt": kind, "completion": kind * 20}])
        roots.append(
            build_targets(
                config | {"output": str(tmp_path / kind), "tasks": [config["tasks"][0] | {"test": str(test)}]},
                "scores.parquet",
            )
        )
    assert set(read_result_table(roots[0], "scores")["metric"]) == {"loss", "token_accuracy"}
    assert_same_weights(roots[0] / "final", roots[1] / "final")


def test_a_sweep_of_calibrated_fusions_has_no_omega(tmp_path):
    root = build_targets(make_project(tmp_path, backbone={"kind": "staged"}, core={"percent": [1, 5]}))
    assert read_result_table(root, "sweep")["omega"].isna().tolist() == [True, True]
    assert not list(root.rglob("omega.parquet"))


def test_an_ablation_in_a_sweep_takes_the_chosen_variants_omega(tmp_path):
    settings = {"fusion": {"omega": [0.3, 0.7]}, "baselines": ["random_cores"], "backbone": {"kind": "base"}}
    root = build_targets(make_project(tmp_path, **settings), "baselines/random_cores")
    (chosen,) = read_result_table(root, "sweep").query("chosen")["omega"]
    assert set(read_result_table(root, ".cpift/ablations/random_cores/fusion")["omega"]) == {chosen}
