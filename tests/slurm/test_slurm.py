"""The workflow on a real, local Slurm cluster with mock GPUs."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import astuple

import pandas as pd
import pytest
import yaml

from cpift.resources.hardware import find_partition_limits
from cpift.resources.slurm_limits import Destination
from running import (
    ENVIRONMENT,
    REPOSITORY,
    WARM_ENVIRONMENT,
    assert_same_weights,
    build_snakemake_command,
    build_targets,
    run_snakemake,
    wait_until,
)
from slurm_cluster import GPU_MODEL, get_skip_reason, start_cluster
from tiny import make_project

pytestmark = [pytest.mark.workflow, pytest.mark.xdist_group("slurm")]
FAST_POLLING_OPTIONS = ["--slurm-init-seconds-before-status-checks=1", "--seconds-between-status-checks=1"]
LONG_TRAINING = {"epochs": 50, "save_every_steps": 10**6}
COLD_BACKBONE = {"COLD_RULE": "backbone"}  # Slurm signals only a job's descendants, so it cannot be forked.


@pytest.fixture(scope="module")
def cluster():
    if reason := get_skip_reason():
        (pytest.fail if os.environ.get("CPIFT_REQUIRE_SLURM") else pytest.skip)(reason)
    with start_cluster() as environment:
        yield environment | WARM_ENVIRONMENT


@pytest.fixture(scope="module")
def uninterrupted_backbone(tmp_path_factory):
    config = make_project(tmp_path_factory.mktemp("local"), tasks=["copy"], backbone=LONG_TRAINING)
    return build_targets(config, "backbone") / "backbone"


@pytest.fixture
def project(tmp_path, monkeypatch):
    shutil.copytree(REPOSITORY / "slurm", tmp_path / "slurm")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def run_slurm_command(cluster, *command):
    return subprocess.check_output(command, env=cluster, text=True)


def pause_job(cluster, job_id):
    """Send SIGSTOP, and wait until Slurm has recorded it. A late record would mask the job's final state."""
    run_slurm_command(cluster, "scancel", "--signal=STOP", job_id)
    wait_until(lambda: "STOPPED" in run_slurm_command(cluster, "squeue", f"--jobs={job_id}", "--format=%T"))


def list_slurm_jobs(cluster, directory):
    """Return the `scontrol` fields of each job that was submitted from `directory`."""
    lines = run_slurm_command(cluster, "scontrol", "--oneliner", "show", "jobs").splitlines()
    jobs = [dict(re.findall(r"(\S+?)=(\S*)", line)) for line in lines if f"WorkDir={directory} " in line]
    return [job | {"rule": job["Comment"].split("_")[1]} for job in jobs]


def test_rules_request_gpus_separately_and_jobs_use_submitted_config(cluster, project):
    resources = {"gpus": 1, "gpu_model": GPU_MODEL, "gpu_partition": "accelerated"}
    config = make_project(project, resources=resources, backbone={"kind": "mixed"}, consolidation={"keep_best": False})
    config["tasks"][1]["name"] = "größe 2"
    config["evaluation"] = {"judge": {"url": "http://me:hunter2@localhost/v1", "model": "unused"}}
    command = build_snakemake_command(
        project, config, "--profile", "slurm", *FAST_POLLING_OPTIONS, "--set-resources", "backbone:gpu=2"
    )
    offline = cluster | {"HF_HOME": str(project / "empty cache")}
    with (project / "log").open("w") as log, subprocess.Popen(command, env=offline, stdout=log, stderr=log) as run:
        wait_until(lambda: run.poll() is not None or list_slurm_jobs(cluster, project))
        (project / "config.json").write_text("{ half an edit")
    assert run.returncode == 0, (project / "log").read_text()[-6000:]
    assert "Final model:" in (project / "log").read_text()

    jobs = list_slurm_jobs(cluster, project)
    assert {job["JobState"] for job in jobs} == {"COMPLETED"}
    requests = {(job["rule"], job.get("TresPerJob", "").rpartition("gpu:")[2], job["Partition"]) for job in jobs}
    assert requests == {
        ("backbone", f"{GPU_MODEL}:2", "accelerated"),
        *(
            (rule, f"{GPU_MODEL}:1", "accelerated")
            for rule in ("probe", "fuse", "consolidate", "scoring", "dispute", "drift", "sample")
        ),
        *((rule, "", "main") for rule in ("data", "cores")),
    }
    assert len(jobs) == len(requests) + 1  # `probe` is the only rule with two Slurm jobs.
    first, second = (job for job in jobs if job["rule"] == "probe")
    assert second["SubmitTime"] <= first["EndTime"]
    local = build_targets(config | {"output": str(project / "local"), "resources": {}, "evaluation": {}}, "backbone")
    assert_same_weights(project / "results/backbone", local / "backbone", 2e-4)
    assert not [file for file in project.rglob("*") if file.is_file() and b"hunter2" in file.read_bytes()]
    assert json.loads((project / "results/run.json").read_text())["config"]["train"]["batch_size"] == 8


def test_a_training_job_runs_on_two_nodes(cluster, project):
    config = make_project(project, tasks=["copy"], resources={"gpus": 1, "nodes": 2, "gpu_model": GPU_MODEL})
    run_snakemake(
        project, config, project / "results/backbone", "--profile", "slurm", *FAST_POLLING_OPTIONS, env=cluster
    )
    (job,) = (job for job in list_slurm_jobs(cluster, project) if job["rule"] == "backbone")
    assert (job["NodeList"], job["TresPerNode"].rpartition("gpu:")[2], job["JobState"]) == (
        "a,b",
        f"{GPU_MODEL}:1",
        "COMPLETED",
    )
    assert "2 ranks" in (project / "results/logs/backbone.log").read_text()
    local = build_targets(config | {"output": str(project / "local"), "resources": {}, "evaluation": {}}, "backbone")
    assert_same_weights(project / "results/backbone", local / "backbone", 5e-5)


@pytest.mark.parametrize("gres", ["tmpspace:10G", "lscratch:100"])
def test_non_gpu_gres_is_granted_and_starts_no_extra_ranks(cluster, project, gres):
    config = make_project(project, tasks=["copy"], resources={"gpus": 1})
    root = build_targets(config, ".cpift/held-out/test.json")
    options = "--profile", "slurm", *FAST_POLLING_OPTIONS, "--set-resources", f"backbone:gres={gres}"
    run_snakemake(project, config, root / "backbone", *options, env=cluster)
    (job,) = list_slurm_jobs(cluster, project)
    assert (gres.partition(":")[0] in job["TresPerNode"], job["TresPerJob"][-5:]) == (True, "gpu:1")
    assert "1 rank " in (root / "logs/backbone.log").read_text()


def test_purged_job_that_saved_before_its_deadline_resumes_without_retries(cluster, project, uninterrupted_backbone):
    config = make_project(project, tasks=["copy"], backbone=LONG_TRAINING)
    root, options = build_targets(config, ".cpift/held-out/test.json"), ["--profile", "slurm", *FAST_POLLING_OPTIONS]
    # This mock squeue reports 20 seconds remaining to the first submission, as near the end of a long job.
    # The mock also omits finished jobs, as if MinJobAge had passed; Slurm itself purges only once a minute.
    (project / "squeue").write_text(
        f'#!/bin/sh\ncase "$*" in *%L*) mkdir {project}/asked 2>/dev/null && echo 0:20 && exit;; esac\n'
        f'exec {shutil.which("squeue", path=cluster["PATH"])} "$@" | sed /COMPLETED/d\\;/FAILED/d\n'
    )
    (project / "squeue").chmod(0o755)
    options += ["--retries=0", "--set-resources", "backbone:cpus_per_task=1"]
    run_snakemake(project, config, root / "backbone", *options, env=cluster | {"PATH": f"{project}:{cluster['PATH']}"})
    assert [job["JobState"] for job in list_slurm_jobs(cluster, project)] == ["FAILED", "COMPLETED"]
    assert pd.read_parquet(root / "training/backbone.parquet")["attempt"].tolist()[:3] == [1, 2, 2]
    assert_same_weights(root / "backbone", uninterrupted_backbone)


def test_job_deadline_and_partition_limits_are_read_from_slurm(cluster, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", cluster["SLURM_CONF"])
    monkeypatch.setenv("SINFO_PARTITION", "urgent")
    expected_limits = {
        "": ("main", 24 * 60, 2, 8, 32000 << 20, 2),
        "short": ("short", 10, 1, 2, 16000 << 20, 2),
        "short,debug": ("short,debug", 9, 2, 8, 32000 << 20, 2),
        "mistyped": ("mistyped", 24 * 60, 0, None, None, None),
    }
    for partition, expected in expected_limits.items():
        assert astuple(find_partition_limits(Destination(partition), GPU_MODEL, uses_gpus=True)) == expected
    assert find_partition_limits(Destination(), "h100", uses_gpus=True).node_gpus == 0
    code = "import time; from cpift.resources.slurm import get_job_deadline as get; print(get() - time.time())"
    remaining_seconds = subprocess.check_output(
        ["srun", "--time=90", "--mem=500", sys.executable, "-c", code], env=ENVIRONMENT | cluster
    )
    assert 89 * 60 < float(remaining_seconds) <= 90 * 60


def test_a_job_that_hits_its_time_limit_resumes(cluster, project, uninterrupted_backbone):
    config = make_project(project, tasks=["copy"], backbone=LONG_TRAINING)
    command = build_snakemake_command(
        project, config, str(project / "results/backbone"), "--profile", "slurm", *FAST_POLLING_OPTIONS
    )
    command += [
        "--set-resources",
        "backbone:cpus_per_task=1",
    ]  # matches the uninterrupted run's thread count and rounding
    log = project / "results/logs/backbone.log"
    with (
        (project / "log").open("w") as output,
        subprocess.Popen(command, env=cluster | COLD_BACKBONE, stdout=output, stderr=output) as run,
    ):
        wait_until(lambda: run.poll() is not None or (log.exists() and "step 1/" in log.read_text()), 300)
        (job,) = (job for job in list_slurm_jobs(cluster, project) if job["rule"] == "backbone")
        # Slurm checks time limits only twice a minute. Pause the job, so that it need not train until that check.
        pause_job(cluster, job["JobId"])
        run_slurm_command(cluster, "scontrol", "update", f"JobId={job['JobId']}", "EndTime=now")
    assert run.returncode == 0, (project / "log").read_text()[-6000:]
    first, second = (job for job in list_slurm_jobs(cluster, project) if job["rule"] == "backbone")
    assert (first["JobState"], second["JobState"]) == ("TIMEOUT", "COMPLETED")
    assert second["TimeLimit"] > job["TimeLimit"]
    assert set(pd.read_parquet(project / "results/training/backbone.parquet")["attempt"]) >= {1, 2}
    assert_same_weights(project / "results/backbone", uninterrupted_backbone)


def test_a_preempted_job_resumes_and_no_request_exceeds_its_partitions_time_limit(
    cluster, project, uninterrupted_backbone
):
    resources = {"gpus": 1, "gpu_partition": "debug"}
    config = make_project(project, tasks=["copy"], resources=resources, backbone=LONG_TRAINING)
    options = "--profile", "slurm", *FAST_POLLING_OPTIONS, "--retries=0", "--default-resources", "slurm_partition=short"
    overrides = "--set-resources", "backbone:cpus_per_task=1", "prepare:runtime=600"
    command = build_snakemake_command(project, config, project / "results/backbone", *options, *overrides)
    log = project / "results/logs/backbone.log"
    with (
        (project / "log").open("w") as output,
        subprocess.Popen(command, env=cluster | COLD_BACKBONE, stdout=output, stderr=output) as run,
    ):
        try:
            wait_until(lambda: run.poll() is not None or (log.exists() and "step 1/" in log.read_text()), 300)
            (job,) = (job for job in list_slurm_jobs(cluster, project) if job["rule"] == "backbone")
            pause_job(cluster, job["JobId"])  # prevents the job from finishing before its preemption
            run_slurm_command(cluster, "srun", "--partition=urgent", "--nodes=2", "--exclusive", "--chdir=/", "true")
            run.wait(300)
        finally:
            run.kill()
    assert run.returncode == 0, (project / "log").read_text()[-6000:]
    assert [(job["Partition"], job["TimeLimit"], job["JobState"]) for job in list_slurm_jobs(cluster, project)] == [
        ("short", "00:10:00", "COMPLETED"),
        ("debug", "00:09:00", "PREEMPTED"),
        ("debug", "00:09:00", "COMPLETED"),
    ]
    assert set(pd.read_parquet(project / "results/training/backbone.parquet")["attempt"]) == {1, 2}
    assert_same_weights(project / "results/backbone", uninterrupted_backbone)


def test_prefixed_module_runs_on_the_cluster_with_the_submitted_config(cluster, project):
    config = make_project(project, tasks=["copy"], output="results", resources={"gpus": 1})
    (project / "module.json").write_text(json.dumps(config))
    (project / "Snakefile").write_text(
        "import json\n"
        f"module cpift:\n    snakefile: {str(REPOSITORY / 'Snakefile')!r}\n"
        "    config: json.load(open('module.json'))\n    prefix: 'tuned'\n"
        "use rule * from cpift as cpift_*\n"
    )
    command = [sys.executable, "-m", "snakemake", "tuned/results/backbone", "--cores=2", "--profile=slurm"]
    command += [*FAST_POLLING_OPTIONS, "--set-resources", "cpift_backbone:runtime=7"]
    with (project / "log").open("w") as log, subprocess.Popen(command, env=cluster, stdout=log, stderr=log) as run:
        wait_until(lambda: run.poll() is not None or list_slurm_jobs(cluster, project))
        (project / "module.json").write_text("{}")
    assert run.returncode == 0, (project / "log").read_text()[-6000:]
    (job,) = (job for job in list_slurm_jobs(cluster, project) if "cpift_backbone" in job["Comment"])
    assert (job["TresPerJob"][-5:], job["TimeLimit"], job["JobState"]) == ("gpu:1", "00:07:00", "COMPLETED")
    assert (project / "tuned/results/backbone/model.safetensors").exists()


def test_plain_snakemake_submits_jobs_after_init(cluster, tmp_path):
    options = {"cwd": tmp_path, "env": ENVIRONMENT | cluster, "check": True}
    subprocess.run([sys.executable, "-m", "cpift.cli", "init", "."], **options)
    (tmp_path / "config/config.yaml").write_text(yaml.safe_dump(make_project(tmp_path, tasks=["copy"])))
    target = tmp_path / "results/data/copy/train.parquet"
    command = [sys.executable, "-m", "snakemake", target, "--cores", "2", "--profile", "slurm", *FAST_POLLING_OPTIONS]
    subprocess.run(command, **options)
    assert [job["JobState"] for job in list_slurm_jobs(cluster, tmp_path)] == ["COMPLETED"]
    assert target.exists()
