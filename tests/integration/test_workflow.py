"""End-to-end tests of the workflow through Snakemake's command line."""

import json
import re
import subprocess
import sys

import pytest
import torch
import yaml
from peft import LoraConfig, get_peft_model
from snakemake.utils import update_config
from transformers import AutoModelForCausalLM

from running import (
    ENVIRONMENT,
    REPOSITORY,
    WARM_ENVIRONMENT,
    build_snakemake_command,
    build_targets,
    get_mtimes,
    list_dry_run_jobs,
    parse_job_names,
    read_result_table,
    run_snakemake,
)
from tiny import make_model, make_project, write_jsonl, write_task

pytestmark = pytest.mark.workflow
NON_ASCII_NAME = "größe 日本"


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    """Run the whole workflow with paths and names that contain shell metacharacters."""
    directory = tmp_path_factory.mktemp("workflow") / "my project"
    directory.mkdir()
    config = make_project(directory, backbone={"kind": "base"}, fusion={"omega": 1}, output="out; $(touch ran) 'x'")
    config["tasks"][1]["name"] = NON_ASCII_NAME
    config["tasks"][0] |= {"prompt": "`touch ran` {prompt} {{x}}", "completion": "{completion}"}
    return directory, config, run_snakemake(directory, config)


@pytest.mark.xdist_group("finished")
class TestFinishedRun:
    def test_output_ends_with_scores_and_model_path(self, finished_run):
        directory, config, output = finished_run
        assert "tokens/s" in output
        assert f"{NON_ASCII_NAME} (exact_match" in output
        assert f"Final model: {config['output']}/final" in output
        assert not list(directory.rglob("ran"))
        root = directory / config["output"]
        assert not [path for path in (root / ".cpift/work").iterdir() if path.is_dir()]
        assert {path.stem for path in (root / "logs").iterdir()} == {path.stem for path in (root / "timings").iterdir()}

    def test_check_prints_rendered_data_and_resource_estimates(self, finished_run):
        output = run_snakemake(*finished_run[:2], "check")
        for expected in (
            "training tokens",
            "Answer:\\n⟦",
            "</s>⟧",
            "  exact_match",
            "time     about",
            "time limit",
            "are free",
        ):
            assert expected in output

    def test_snakemake_report_option_works(self, finished_run):
        directory, config, _ = finished_run
        run_snakemake(directory, config, f"--report={directory / 'snakemake.html'}")
        assert "consolidate" in (directory / "snakemake.html").read_text()

    def test_user_rule_reads_results_and_reruns_when_they_change(self, finished_run):
        directory, config, _ = finished_run
        (directory / "Snakefile").write_text(
            f"include: {str(REPOSITORY / 'Snakefile')!r}\n"
            "rule mine:\n"
            "    input: model=rules.consolidate.output.model.format(branch=''), "
            "table=CONFIG.output_directory / 'overlap.parquet'\n"
            "    output: 'mine.txt'\n"
            "    shell: 'ls {input.model:q}/ {input.table:q} > {output}'\n"
        )

        def run_user_rule(config, *options):
            command = [
                argument
                for argument in build_snakemake_command(directory, config, "mine", *options)
                if "--snakefile" not in argument
            ]
            return subprocess.check_output(
                command, cwd=directory, env=ENVIRONMENT | WARM_ENVIRONMENT, stderr=subprocess.STDOUT, text=True
            )

        run_user_rule(config)
        assert "model.safetensors" in (directory / "mine.txt").read_text()
        assert "Nothing to be done" in run_user_rule(config)
        assert "rule mine:" in run_user_rule(config | {"fusion": {"omega": 2}}, "--dry-run")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"fusion": {"omgea": 1}}, "config: fusion: unknown key 'omgea'; the nearest valid key is 'omega'"),
        (
            {"tasks": [{"name": "a", "train": "absent.jsonl"}]},
            "task 'a': no file at absent.jsonl. Correct the path in the config",
        ),
        ({"model": "./absent"}, "config: model: no file at './absent'. Use the path of a model, or a Hub id"),
    ],
)
def test_invalid_config_fails_dry_run_with_one_line_error(tmp_path, change, message):
    output = run_snakemake(tmp_path, make_project(tmp_path) | change, "--dry-run", succeeds=False)
    assert output.splitlines()[-1] == message
    assert "Traceback" not in output
    assert not (tmp_path / "results").exists()


def test_invalid_data_in_one_task_stops_run_before_training(tmp_path):
    config = make_project(tmp_path, backbone={"kind": "base"})
    config["tasks"][1]["test"] = str(write_task(tmp_path / "held.jsonl", "shout"))
    with (tmp_path / "held.jsonl").open("a") as file:
        file.write('{"prompt": "cut off\n')
    output = run_snakemake(tmp_path, config, "--keep-going", succeeds=False)
    assert "held.jsonl, row 49: not valid JSON" in output[-800:]
    assert "Traceback" not in output
    assert not list(tmp_path.glob("results/logs/pr[oe][bd]*"))


def test_user_config_excludes_demo_defaults_and_parses_config_flags(tmp_path):
    jobs = list_dry_run_jobs(
        tmp_path, make_project(tmp_path), "--config", "train={learning_rate: 3e-5}", "fusion={omega: 2}"
    )
    assert {job for job in jobs if job.startswith(("prepare", "baseline", "omega"))} == {
        "prepare-copy",
        "prepare-parity",
    }


def test_only_rules_that_run_a_model_request_gpus(tmp_path):
    config = make_project(tmp_path, baselines=["mixed", "ties", "random_cores"], resources={"gpus": 2})
    jobs = re.findall(r"rule (\w+):\n(?: .*\n)*? +resources:.* gpu=(\d)", run_snakemake(tmp_path, config, "--dry-run"))
    assert {rule: int(gpus) for rule, gpus in jobs if gpus != "0"} == {
        **dict.fromkeys(("backbone", "probe", "consolidate", "baseline", "ablation"), 2),
        **dict.fromkeys(("fuse", "search_merge", "predict", "dispute", "sample_base", "drift"), 1),
    }


@pytest.mark.parametrize(
    "experiments", [[], ["forgetting"], ["forgetting", "forgetting-reversed"], ["scarce"], ["thresholds"]], ids=str
)
def test_shipped_experiment_configs_build_a_dag(tmp_path, experiments):
    raw_config = {}
    for name in ["paper", *(f"experiments/{experiment}" for experiment in experiments)]:
        update_config(raw_config, yaml.safe_load((REPOSITORY / f"config/{name}.yaml").read_text()))
    jobs = list_dry_run_jobs(tmp_path, raw_config)
    assert sum(job.endswith("backbone") and "predict" not in job for job in jobs) == (
        6 if "thresholds" in experiments else 1
    )
    assert sum(job.startswith("probe-") for job in jobs) == len(raw_config["tasks"])


def test_sweep_with_hub_data_adapter_and_longer_baseline_rows(tmp_path):
    settings = {"backbone": {"kind": "staged"}, "core": {"percent": [0.5, 1]}, "consolidation": {"keep_stages": True}}
    settings["fusion"] = {"method": "slerp"}
    config = make_project(tmp_path, baselines=["random_cores", "mixed"], baseline={"max_length": 64}, **settings)
    config["train"]["max_length"] = 21
    lora = LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    get_peft_model(AutoModelForCausalLM.from_pretrained(tmp_path / "model"), lora).save_pretrained(tmp_path / "lora")
    (tmp_path / "on the hub").mkdir()
    write_jsonl(tmp_path / "on the hub/test.jsonl", [{"prompt": f"c {n}", "completion": "1"} for n in range(12)])
    config["tasks"][0] |= {"checkpoint": "lora", "test": {"hub": "on the hub"}}
    assert parse_job_names(
        run_snakemake(tmp_path, config, env=ENVIRONMENT | WARM_ENVIRONMENT | {"HF_HOME": str(tmp_path / "cache")})
    ) >= {
        "choose",
        "download-copy-test",
        "prepare_held_out-copy-test",
        "prepare_for_baselines-parity",
        "adopt-copy",
        "sweeps/percent-0.5_threshold-0.1/backbone",
        "sweeps/percent-1_threshold-0.1_omega-auto/consolidate",
        ".cpift/ablations/random_cores/fuse",
    }
    root = tmp_path / "results"
    assert (root / "stages/1/model.safetensors").exists()
    assert len(read_result_table(root, "data/copy/test")) == 12
    max_lengths = [
        read_result_table(root, f"{directory}/parity/train")["input_ids"].map(len).max()
        for directory in ("data", ".cpift/for-baselines")
    ]
    assert max_lengths[0] == 21 < max_lengths[1]
    assert "Nothing to be done" in run_snakemake(tmp_path, config)


def test_fusing_user_checkpoints_reads_no_data_and_does_not_modify_them(tmp_path):
    config = make_project(tmp_path, fusion={"omega": 0.5})
    user_checkpoint = make_model(tmp_path / "fine-tuned", dtype=torch.bfloat16)
    config["tasks"] = [{"name": "a", "train": "absent.jsonl", "checkpoint": "fine-tuned"}]
    mtimes_before = get_mtimes(user_checkpoint)
    build_targets(config, "fused")
    assert {path.stem for path in tmp_path.glob("results/logs/*")} == {"import_model", "adopt-a", "cores-a", "fuse"}
    run_snakemake(tmp_path, config, tmp_path / "results/fused", "--delete-all-output")
    assert get_mtimes(user_checkpoint) == mtimes_before


def test_held_out_rows_exclude_other_tasks_training_and_validation_rows(tmp_path):
    config = make_project(tmp_path)
    rows = [json.loads(line) for line in (tmp_path / "copy.jsonl").read_text().splitlines()]
    unique_rows = [{"prompt": f"own {n}", "completion": "1"} for n in range(3)]
    config["tasks"] += [
        {"name": "x", "test": str(write_jsonl(tmp_path / "x.jsonl", rows + unique_rows)), "evaluation_only": True}
    ]
    root = build_targets(config)
    training_examples = {
        tuple(ids)
        for split in ("train", "validation")
        for ids in read_result_table(root, f"data/copy/{split}")["input_ids"]
    }
    assert training_examples.isdisjoint(map(tuple, read_result_table(root, "data/x/test")["input_ids"]))
    assert len(read_result_table(root, "data/x/test")) == len(rows + unique_rows) - len(training_examples)
    assert re.search(
        rf"\b{len(training_examples)}\b.*remov|emov.*\b{len(training_examples)}\b", (root / "summary.txt").read_text()
    )


def test_judge_password_is_sent_to_judge_and_never_written_to_disk(tmp_path, server):
    class ConstantRatings(dict):
        def __missing__(self, answer):
            return ["Rating: 10"]

    server.script = ConstantRatings()
    url = f"http://me:hunter2@127.0.0.1:{server.server_port}/v1?key=hunter2"
    config = make_project(
        tmp_path, tasks=["copy"], evaluation={"judge": {"url": url, "model": "j"}}, fusion={"omega": 1}
    )
    config["tasks"][0]["metric"] = "judge"
    assert "hunter2" not in run_snakemake(tmp_path, config)
    assert {(path, login) for path, login, _ in server.seen} == {
        ("/v1/chat/completions?key=hunter2", "Basic bWU6aHVudGVyMg==")
    }
    assert set(read_result_table(tmp_path / "results", "scores").query("metric == 'judge'")["value"]) == {1}
    files_with_password = [
        file.name for file in tmp_path.rglob("*") if file.is_file() and b"hunter2" in file.read_bytes()
    ]
    assert files_with_password == ["config.json"]


def test_reading_the_snakefile_imports_no_large_library(tmp_path):
    command = build_snakemake_command(tmp_path, make_project(tmp_path), "--dry-run")
    imports = subprocess.run([sys.executable, "-X", "importtime", *command[1:]], capture_output=True, text=True).stderr
    assert "cpift.snakemake_integration.context" in imports
    assert not re.findall(r"\| +(torch|transformers|numba)$", imports, re.M)
