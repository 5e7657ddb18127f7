"""`max_length` follows the data by default, and no limit silently loses more than 5% of a source."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cpift.config import parse_config
from cpift.config.phase_defaults import UNLIMITED_LENGTH
from cpift.data.dataset import read_examples
from cpift.data.lengths import get_required_length
from cpift.data.preprocessed_source import SOURCE_REPORT_FILE
from cpift.errors import UserError
from cpift.resources.constants import GIB
from cpift.resources.estimator import ResourceEstimator
from cpift.resources.length_limits import check_phase_lengths, find_memory_length_limit
from cpift.resources.model_dimensions import ModelDimensions
from cpift.steps import preprocess
from cpift.steps.preprocess import PreprocessConfig
from cpift.steps.probe import ProbeConfig
from cpift.utils.files import read_json
from cpift.utils.job_context import JobContext
from preparing import preprocess_task, write_records
from resources_helpers import CLUSTER, PROBE, TRAINING
from simulated.shapes import create_sparse_base_model
from tiny import import_tiny_model


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return import_tiny_model(tmp_path_factory.mktemp("model"), max_position_embeddings=2048)


def build_rows(long_count, prompt_length=1, answer_length=1):
    """Return 100 rows. The tokenizer has one token per byte."""
    long_rows = [("p" * prompt_length, "a" * answer_length)] * long_count
    pairs = [*long_rows, *[("p", "a")] * (100 - long_count)]
    return [{"prompt": f"{index:02}{prompt}", "completion": answer} for index, (prompt, answer) in enumerate(pairs)]


def run_preprocess(tmp_path, base, rows, split="train", hardware=None, **sections):
    task = {"name": "t", "train": str(write_records(tmp_path / "other.jsonl", build_rows(0)))}
    task[split] = str(write_records(tmp_path / "rows.jsonl", rows))
    job_config = PreprocessConfig.from_config(
        parse_config({"model": "m", "tasks": [task], **sections}), "t", split, hardware
    )
    preprocess.run(job_config, JobContext(tmp_path / "scratch"), base=base, prepared=tmp_path / "prepared")
    report = read_json(tmp_path / "prepared" / SOURCE_REPORT_FILE)
    return {key: sum(counts[key] for counts in report["splits"].values()) for key in ("kept", "too_long", "truncated")}


@pytest.mark.parametrize("split", ["train", "test"])
def test_by_default_long_rows_are_not_truncated(tmp_path, base, split):
    counts = run_preprocess(tmp_path, base, build_rows(80, 1500), split)
    assert counts == {"kept": 100, "too_long": 0, "truncated": 0}
    assert (
        max(len(example.input_ids) for example in read_examples(tmp_path / f"prepared/{split}.parquet", "auto")) == 1513
    )


@pytest.mark.parametrize(
    ("rows", "sections", "expected"),
    [
        (build_rows(5, 3000), {}, {"kept": 95, "too_long": 5, "truncated": 0}),
        (build_rows(5, 1, 3000), {}, {"kept": 100, "too_long": 0, "truncated": 5}),
        (build_rows(50, 1, 300), {"train": {"max_length": 64}}, {"kept": 100, "too_long": 0, "truncated": 50}),
    ],
)
def test_a_few_lost_rows_and_requested_truncation_are_counted(tmp_path, base, rows, sections, expected):
    assert run_preprocess(tmp_path, base, rows, **sections) == expected


@pytest.mark.parametrize("split", ["train", "test"])
@pytest.mark.parametrize(
    ("rows", "sections", "message"),
    [
        (build_rows(6, 3000), {}, "6 of the 100 rows of rows.jsonl would be dropped at 2,048 tokens, the model's"),
        (build_rows(6, 1, 3000), {}, "6 of .* truncated .* set `train.max_length: 2048`"),
        (build_rows(60, 300), {"train": {"max_length": 64}}, "60 of .* dropped .* fit in 313 tokens. Raise `max_l"),
    ],
)
def test_losing_over_five_percent_is_rejected_with_advice(tmp_path, base, split, rows, sections, message):
    with pytest.raises(UserError, match=message):
        run_preprocess(tmp_path, base, rows, split, **sections)


def test_memory_limits_the_automatic_length(tmp_path, base):
    config = parse_config({"model": "m", "tasks": [{"name": "t", "train": {"demo": "dates"}}]})
    hardware, model = replace(CLUSTER, node_gpus=1, gpu_bytes=0), ModelDimensions.load(base)
    job = PreprocessConfig.from_config(config, "t").largest_jobs[-1]
    # The memory of the smallest training plan, for 1,024 tokens.
    required = ResourceEstimator(hardware, model, {}).estimate_gpu_bytes(job, 1)
    hardware = replace(hardware, gpu_bytes=int((required + GIB) / 0.95) + 2)
    with pytest.raises(UserError, match=r"dropped at 1,024 tokens, the maximum that fits in memory.*`lora`"):
        run_preprocess(tmp_path, base, build_rows(20, 1500), hardware=hardware)


@pytest.mark.parametrize(
    ("gpu_gb", "gpu_count", "lora"), [(80, 8, False), (24, 1, True), (12, 1, {"quantize": "4bit"})]
)
def test_the_memory_length_is_the_longest_that_the_estimate_allows(tmp_path, gpu_gb, gpu_count, lora):
    model = ModelDimensions.load(create_sparse_base_model(tmp_path, "Mistral-7B"))
    hardware = replace(CLUSTER, gpu_bytes=gpu_gb * 10**9, node_gpus=gpu_count)
    config = parse_config({"model": "m", "tasks": [{"name": "t", "train": {"demo": "dates"}}], "lora": lora})
    job = PreprocessConfig.from_config(config, "t").largest_jobs[-1]
    length = find_memory_length_limit(hardware, model, [job])
    estimator = ResourceEstimator(hardware, model, {})
    at_limit, over_limit = (
        estimator.estimate_request(replace(job, training=replace(job.training, max_length=tokens))).gpu_bytes
        for tokens in (length, length + 256)
    )
    assert at_limit <= estimator.usable_gpu_bytes < over_limit
    assert find_memory_length_limit(replace(hardware, gpu_bytes=4 * 10**9), model, [job]) == UNLIMITED_LENGTH


def test_host_memory_limits_the_length_on_a_cpu():
    jobs = [replace(PROBE, training=replace(TRAINING, max_length=UNLIMITED_LENGTH))]
    small, large = (
        find_memory_length_limit(replace(CLUSTER, uses_gpus=False, node_bytes=size * 2**30), ModelDimensions(), jobs)
        for size in (8, 16)
    )
    assert 1024 < small < large < UNLIMITED_LENGTH


def test_other_tasks_and_hardware_are_not_in_the_cache_key():
    def get_cache_key_fields(task_names, hardware):
        tasks = [{"name": name, "train": {"demo": "dates"}} for name in task_names]
        config = parse_config({"model": "m", "tasks": tasks, "backbone": {"kind": "base"}})
        return PreprocessConfig.from_config(
            config, "a", hardware=hardware
        ).get_cache_key_fields(), ProbeConfig.from_config(config, "a").get_cache_key_fields()

    assert get_cache_key_fields("a", CLUSTER) == get_cache_key_fields("ab", replace(CLUSTER, gpu_bytes=10**9))


def test_a_phases_max_length_may_not_drop_over_five_percent(tmp_path):
    summaries = {"a": preprocess_task(tmp_path, write_records(tmp_path / "rows.jsonl", build_rows(30, 100))).summary}
    check_phase_lengths([replace(PROBE, training=replace(TRAINING, max_length=112))], summaries)
    with pytest.raises(UserError, match=r"probe a: `max_length: 111` would drop over 5% .* at least 112"):
        check_phase_lengths([replace(PROBE, training=replace(TRAINING, max_length=111))], summaries)
    assert len(read_examples(tmp_path / "t/train.parquet", 112)) == summaries["a"]["splits"]["train"]["kept"]


@given(st.lists(st.integers(1, 50), min_size=1, max_size=100))
def test_the_required_length_is_the_minimum_that_loses_at_most_five_percent(lengths):
    limit = get_required_length(lengths)
    assert 20 * sum(length > limit for length in lengths) <= len(lengths) < 20 * sum(n >= limit for n in lengths)
