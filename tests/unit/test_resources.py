"""Resource requests, preflight checks, hardware detection and GPU locks."""

import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cpift.config import parse_config
from cpift.errors import UserError
from cpift.models import gpu_check
from cpift.models.runtime import initialize_gpu
from cpift.resources import gpu_support, slurm_limits
from cpift.resources.estimator import ResourceEstimator
from cpift.resources.hardware import detect_hardware, parse_gpu_count
from cpift.resources.memory import TrainingMemoryInputs, plan_training
from cpift.resources.model_dimensions import ModelDimensions
from cpift.resources.preflight import Preflight
from cpift.resources.slurm import parse_duration_seconds
from cpift.resources.slurm_limits import Destination
from cpift.resources.workload import PartitionLimits
from resources_helpers import CLUSTER, PROBE
from simulated.shapes import create_sparse_base_model

LIMITS = PartitionLimits(partition="gpu", minutes=30, node_count=2, node_cpus=64, node_bytes=10**12, node_gpus=4)
SUMMARIES = {"a": {"splits": {"train": {"kept": 10**4, "tokens": 10**7, "supervised_tokens": 10**6, "longest": 2048}}}}


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    return ModelDimensions.load(create_sparse_base_model(tmp_path_factory.mktemp("mistral"), "Mistral-7B"))


def test_each_gpu_has_one_job_at_a_time_and_a_crash_frees_it(two_visible_gpus):
    code = "from cpift.resources.gpu_devices import lock_gpus\n"
    code += "with lock_gpus(1) as gpus: print(*gpus, flush=True); input()"

    def start_job():
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        return subprocess.Popen([sys.executable, "-c", code], env=two_visible_gpus, text=True, **pipes)

    with start_job() as first, start_job() as second:
        locked_gpus = [job.stdout.readline().strip() for job in (first, second)]
        assert sorted(locked_gpus) == ["2", "5"]
        with start_job() as third:
            third.stdin.write("\n")
            third.stdin.flush()
            with pytest.raises(subprocess.TimeoutExpired):
                third.wait(1.5)
            second.kill()
            assert third.stdout.readline().strip() == locked_gpus[1]
        first.communicate("\n")


def build_config(output_directory, **keys):
    return parse_config(
        {"model": "m", "output": str(output_directory), "tasks": [{"name": "a", "train": "a.jsonl"}], **keys}
    )


def build_preflight(output_directory, model, jobs, **hardware):
    return Preflight(
        ResourceEstimator(replace(CLUSTER, **hardware), model, SUMMARIES), jobs, output_directory, len(jobs)
    )


def test_a_job_requests_the_minimum_gpus_and_escalates_up_to_the_node_size(mistral):
    def get_gpu_count(oom_escalation_count=0, **hardware):
        return (
            ResourceEstimator(replace(CLUSTER, **hardware), mistral, SUMMARIES)
            .estimate_request(PROBE, oom_escalation_count=oom_escalation_count)
            .gpus
        )

    assert [get_gpu_count(gpu_bytes=gb * 10**9) for gb in (180, 80, 48, 24)] == [1, 2, 4, 8]
    assert [get_gpu_count(oom_escalation_count, node_gpus=4) for oom_escalation_count in (0, 1, 2)] == [2, 4, 4]
    assert (get_gpu_count(2, node_gpus=3), get_gpu_count(uses_gpus=False), get_gpu_count(2, asked_gpus=2)) == (3, 0, 2)


@given(st.sampled_from([1, 2, 4, 16]), st.integers(1, 64), st.integers(2, 8192), st.integers(10, 200))
def test_oom_retries_shrink_the_plan_to_one_example_with_recomputation(mistral, world_size, batch_size, max_length, gb):
    load = TrainingMemoryInputs(world_size, 2, batch_size, max_length, max_length / 2)
    plans = [plan_training(mistral, load, gb * 10**9, oom_count) for oom_count in range(4)]
    assert [plan.peak_bytes for plan in plans] == sorted((plan.peak_bytes for plan in plans), reverse=True)
    assert plans[-1][:3] == (max_length, True, False)
    assert plans[0].peak_bytes <= gb * 10**9 or plans[0] == plans[-1]


def test_check_prints_each_job_and_the_gpu_hours(mistral, tmp_path):
    text = "\n".join(build_preflight(tmp_path, mistral, [PROBE] * 5).describe_run("m", 1e14))
    request = ResourceEstimator(CLUSTER, mistral, SUMMARIES).estimate_request(PROBE)
    assert f"probe (5 jobs)     2  {request.gpu_bytes / 1e9:.1f} GB  {request.host_bytes / 1e9:.1f} GB" in text
    assert f"GPU-hours on A100s; {5 * 2 * request.minutes / 60:.1f} if every job" in text


def test_a_job_that_cannot_fit_is_rejected_with_suggested_fixes(mistral, tmp_path):
    with pytest.raises(
        UserError, match=r"on each of 4 GPU.*`lora: \{rank: 16\}`.*`resources: \{gpus: 4, nodes: 2\}`.*GPUs of 40 GB"
    ):
        build_preflight(tmp_path, mistral, [PROBE], node_gpus=4, gpu_bytes=32 * 10**9).check_memory()
    for fix in ({"nodes": 2, "gpu_bytes": 32 * 10**9}, {"gpu_bytes": 40 * 10**9}):
        build_preflight(tmp_path, mistral, [PROBE], node_gpus=4, **fix).check_memory()


def test_quantization_is_suggested_if_lora_does_not_fit(mistral, tmp_path):
    with pytest.raises(UserError, match=r"It would fit with `lora: \{rank: 16, quantize: 4bit\}`"):
        build_preflight(tmp_path, mistral, [PROBE], node_gpus=1, gpu_bytes=12 * 10**9).check_memory()


def test_the_disk_must_hold_the_resume_state_of_all_concurrent_training_jobs(mistral, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=500 * 10**9))
    with pytest.raises(UserError, match=r"needs 1,014\.7 GB of disk.*`resources.training_jobs: 2`"):
        build_preflight(tmp_path, mistral, [PROBE] * 5).check_disk()
    build_preflight(tmp_path, mistral, [PROBE] * 5, training_jobs=2).check_disk()
    with pytest.raises(UserError, match=r"needs 753\.8 GB"):
        build_preflight(tmp_path, mistral, [PROBE] * 20, training_jobs=1).check_disk()
    build_preflight(tmp_path, mistral, [replace(PROBE, replaces=True)] * 20, training_jobs=1).check_disk()


def test_local_probes_share_the_gpus_or_the_cpus(tmp_path, two_visible_gpus):
    def estimate_request(cpus, concurrent_job_count, **keys):
        hardware = detect_hardware(build_config(tmp_path, **keys), on_cluster=False, cpus=cpus)
        return ResourceEstimator(hardware, ModelDimensions(10**7, non_layer_parameters=10**6), {}).estimate_request(
            PROBE, concurrent_job_count
        )

    assert (estimate_request(2, 4).gpus, estimate_request(2, 4).cpus) == (1, 1)
    assert estimate_request(16, 1, device="cpu").cpus == 16
    assert 4 <= estimate_request(16, 4, device="cpu").cpus <= 8


def test_a_mig_instance_reports_its_memory_and_limits_jobs_to_one_gpu(tmp_path, two_visible_gpus, monkeypatch):
    listing = "  MIG 1g.10gb     Device  0: (UUID: MIG-a)\n  MIG 3g.40gb     Device  1: (UUID: MIG-b)"
    (tmp_path / "nvidia-smi").write_text(f'#!/bin/sh\n[ "$1" = -L ] && echo "{listing}" || echo "0, GPU-0, 81559"\n')
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    local = detect_hardware(build_config(tmp_path), False, 2)
    limits = {"probe": replace(LIMITS, node_gpus=parse_gpu_count("gpu:a100_2g.20gb:3(S:0)", "a100_2g.20gb"))}
    cluster = detect_hardware(build_config(tmp_path, resources={"gpu_model": "a100_2g.20gb"}), True, 2, limits)
    assert [(hardware.node_gpus, hardware.gpu_bytes / 1e9, hardware.asked_gpus) for hardware in (local, cluster)] == [
        (2, 10, 1),
        (3, 20, 1),
    ]
    assert local.assumed_fields == cluster.assumed_fields == []


def test_hardware_that_was_not_detected_is_marked_as_assumed(mistral, tmp_path):
    def describe_hardware(rule_limits, **resources):
        hardware = detect_hardware(build_config(tmp_path, resources=resources), True, 2, rule_limits)
        return list(build_preflight(tmp_path, mistral, [PROBE], **vars(hardware)).describe_run("m", 1e14))[1]

    assert "8 GPU(s) (assumed: Slurm did not list any) of 80.0 GB (assumed: set `resources.gpu_" in describe_hardware(
        {}
    )
    assert "4 GPU(s) of 80.0 GB (assumed" in describe_hardware({"probe": LIMITS})
    assert describe_hardware({"probe": LIMITS}, gpu_model="nvidia_a100-pcie-40gb").endswith("4 GPU(s) of 40.0 GB")


@pytest.mark.parametrize(
    ("limit", "message"),
    [
        ({"node_gpus": 0}, r"needs 2 GPU\(s\) on a node, and Slurm's partition gpu offers 0 .*gpu_partition"),
        ({"node_count": 0}, r"needs 1 node\(s\), and Slurm's partition gpu offers 0"),
        ({"node_bytes": 10**9}, r"offers 1\.0 GB of memory on a node"),
    ],
)
def test_a_job_that_exceeds_its_partition_is_rejected(mistral, tmp_path, limit, message):
    build_preflight(tmp_path, mistral, [PROBE], rule_limits={"probe": LIMITS}).check_memory()
    with pytest.raises(UserError, match=message):
        build_preflight(tmp_path, mistral, [PROBE], rule_limits={"probe": replace(LIMITS, **limit)}).check_memory()


def test_check_shows_the_requested_time_limit_and_the_submission_count(mistral, tmp_path):
    minutes = ResourceEstimator(CLUSTER, mistral, SUMMARIES).estimate_request(PROBE).minutes
    text = "\n".join(build_preflight(tmp_path, mistral, [PROBE], rule_limits={"probe": LIMITS}).describe_run("m", 1e14))
    assert f"{-(-minutes // 30)} × 0:30" in text


@pytest.mark.parametrize(
    ("destination", "expected_minutes"),
    [
        (Destination(), 120),  # the association's default QOS
        (Destination(qos="open"), 180),  # the association's MaxWall
        (Destination(account="other"), 240),  # the partition's MaxTime
        (Destination("debug"), 20),  # the partition's QOS precedes the job's
        (Destination("debug", qos="over"), 45),
        (Destination(qos="week"), 7 * 24 * 60),
        (Destination("gpu,debug"), 20),
    ],
)
def test_the_time_limit_follows_slurms_precedence(monkeypatch, destination, expected_minutes):
    outputs = {
        "partitions": [
            "PartitionName=gpu Default=YES QoS=N/A MaxTime=04:00:00",
            "PartitionName=debug Default=NO QoS=brief MaxTime=UNLIMITED",
        ],
        "config": ["ClusterName             = cpift"],
        "qos": [
            *("normal||", "open||", "standard|02:00:00|", "brief|00:20:00|", "over|00:45:00|OverPartQOS"),
            "week|7-00:00:00|PartitionTimeLimit",
        ],
        "user": ["me|lab"],
        "associations": ["lab||standard|open,over,standard,week|03:00:00", "other|||normal|"],
    }
    monkeypatch.setattr(slurm_limits, "_query_cluster", lambda *words: outputs[words[words.index("show") + 1]])
    assert slurm_limits.find_time_limit(destination) == expected_minutes


def test_slurm_gres_strings_and_durations_are_parsed():
    gres_strings = ("", "gpu:4", "gpu:a100:2(S:0,1)", "gpu", "tmpspace:10G", "lscratch:100,gpu:a100:2", "(null)")
    assert list(map(parse_gpu_count, gres_strings)) == [0, 4, 2, 1, 0, 2, 0]
    assert list(map(parse_duration_seconds, ("0:20", "1:00:01", "2-00:00:00"))) == [20, 3601, 172800]
    assert min(map(parse_duration_seconds, ("", "UNLIMITED", "infinite", "NOT_SET"))) == float("inf")


@pytest.mark.parametrize(
    ("nvidia_smi_lines", "fix"),
    [([], "Fix"), (["580.65.06, 9.0"], "Fix"), (["535.104.05, 8.0"], "driver 580"), (["535.1, 7.0"], "Turing")],
)
def test_an_upgrade_is_advised_only_for_an_old_gpu_or_driver(monkeypatch, nvidia_smi_lines, fix):
    monkeypatch.setattr(gpu_support, "query_nvidia_smi", lambda *_: nvidia_smi_lines)
    with pytest.raises(UserError, match=fix):
        initialize_gpu(99)


@pytest.mark.parametrize(
    ("build", "gpu_model", "message"), [(None, None, "without CUDA"), ("13.0", "tesla_v100", "Turing")]
)
def test_a_torch_that_cannot_run_on_the_cluster_is_rejected(monkeypatch, build, gpu_model, message):
    monkeypatch.setattr(gpu_check, "get_gpu_build_version", lambda: build)
    with pytest.raises(UserError, match=message):
        gpu_check.check_gpus_are_usable(True, gpu_model)
    monkeypatch.setattr(gpu_check, "get_gpu_build_version", lambda: "13.0")
    gpu_check.check_gpus_are_usable(True, "a100")
