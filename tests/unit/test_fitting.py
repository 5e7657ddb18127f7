"""Calibrated and regression merging, compared with reference implementations on tiny models of each family."""

import shutil
import weakref
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

import tiny
from cpift.checkpoint.manifest import Manifest
from cpift.checkpoint.safetensors_io import Checkpoint, write_checkpoint
from cpift.cores.selection import CoreMask, Delta, compute_core_size
from cpift.data.dataset import Example
from cpift.errors import JobInterrupted, UserError
from cpift.merging.base import MergeInputs
from cpift.merging.layerwise import base as layerwise
from cpift.merging.layerwise import calibrated, regression
from cpift.models.importing.base_model import import_base_model
from cpift.utils.job_context import JobContext
from cpift.utils.parquet import read_rows
from cpift.utils.seeding import derive_seed
from running import load_weights
from solver_helpers import solve_reference

METHODS = [pytest.param(calibrated, id="calibrated"), pytest.param(regression, id="regression")]


def read_whole_tensor(model, name):
    return model.tensors[name].read_range()


@dataclass(frozen=True)
class MergeCase:
    base: Path
    inputs: MergeInputs
    cores: dict[str, Path]
    examples: dict[str, list[Example]]

    def fuse(self, method, directory, weights=None, job_context=None, precision="auto", for_training=True):
        method_class = calibrated.CalibratedMerge if method is calibrated else regression.RegressionMerge
        merge = method_class(
            self.inputs,
            self.base,
            self.examples,
            weights or {},
            job_context or JobContext(directory / "scratch"),
            precision,
        )
        rows = merge.write_checkpoint(directory / "fused", for_training)
        return Checkpoint(directory / "fused", self.inputs.manifest), rows

    def get_probe(self, task):
        return self.inputs.probes.get(task, self.inputs.backbone)

    def write_average(self, directory):
        def read(block):
            return np.mean([self.get_probe(task).read_block(block) for task in self.cores], axis=0)

        write_checkpoint(directory, self.base, self.inputs.manifest, {}, read, 1)
        return directory


def make_task_examples(task_index, row_count=24, seed=0):
    """Return random examples over four tokens that only the task `task_index` uses."""
    examples = tiny.make_random_examples([5 + row % 7 for row in range(row_count)], derive_seed(task_index, seed))
    return [Example(4 + 4 * task_index + example.input_ids % 4, example.loss_mask) for example in examples]


def make_merge_case(directory, base, tasks=2, dtypes=None):
    """Build a MergeCase whose probes are the base model plus a seeded low-rank delta, as after fine-tuning."""
    manifest = Manifest.load(base)
    origin, names = Checkpoint(base, manifest), [f"task{number}" for number in range(tasks)]
    for task in names:

        def read(block, task=task):
            random, shape = np.random.default_rng(derive_seed(task, block)), manifest.tensors[block.tensor].shape
            change = random.normal(size=(block.size // shape[-1], 2)) @ random.normal(size=(2, shape[-1]))
            return origin.read_block(block).astype(np.float32) + (0.03 if len(shape) > 1 else 0.005) * change.flatten()

        write_checkpoint(directory / task, base, manifest, dtypes or {}, read, 1)
        delta = Delta(manifest, origin, Checkpoint(directory / task, manifest), 1)
        delta.write_core(
            directory / f"{task}.parquet", delta.select_largest(compute_core_size(4, manifest.parameter_count))
        )
    cores = {task: directory / f"{task}.parquet" for task in names}
    probes = {task: Checkpoint(directory / task, manifest) for task in names}
    inputs = MergeInputs(manifest, origin, probes, {task: CoreMask(path, manifest) for task, path in cores.items()})
    return MergeCase(base, inputs, cores, {task: make_task_examples(number) for number, task in enumerate(names)})


@pytest.fixture(scope="module")
def get_case(imported_model, tmp_path_factory):
    return cache(
        lambda family="llama", tasks=2: make_merge_case(tmp_path_factory.mktemp(family), imported_model(family), tasks)
    )


@torch.no_grad()
def run_reference_model(directory, examples, loader=AutoModelForCausalLM):
    """Run the checkpoint in `directory` with transformers, one example at a time."""
    model = loader.from_pretrained(directory, dtype=torch.float32, attn_implementation="eager")
    return [
        model(torch.tensor(example.input_ids[None, :-1]).long(), output_hidden_states=True, use_cache=False)
        for example in examples
    ]


def compute_logit_errors(case, directories, loader=AutoModelForCausalLM):
    """Return the distance from the probe's logits of the task's tokens on held-out answers, as (models, tasks)."""
    errors = []
    for number, task in enumerate(case.cores):
        examples = make_task_examples(number, 8, seed=1)
        probe, *others = (
            torch.cat(
                [
                    output.logits[0, example.loss_mask[1:]]
                    for output, example in zip(run_reference_model(directory, examples, loader), examples, strict=True)
                ]
            )
            for directory in (case.get_probe(task).directory, *directories)
        )
        errors.append([float((logits - probe)[:, 4 + 4 * number :][:, :4].norm()) for logits in others])
    return np.array(errors).T


def assert_cores_transplanted(case, fused, rows):
    tasks_by_element = {}
    for task, path in case.cores.items():
        for row in read_rows(path):
            tasks_by_element.setdefault((row["tensor"], row["index"]), []).append(task)
    assert any(len(tasks) > 1 for tasks in tasks_by_element.values())
    read = cache(read_whole_tensor)
    for (name, index), tasks in tasks_by_element.items():
        values = np.array([read(case.get_probe(task), name)[index] for task in tasks], np.float64)
        actual = read(fused, name)[index]
        assert actual.tobytes() == np.float32(values.sum() / len(tasks)).astype(actual.dtype).tobytes()
    names = [info.name for info in case.inputs.manifest.trainable_tensors]
    assert [(row["tensor"], row["task"]) for row in rows] == [(name, task) for name in names for task in case.cores]
    for row in rows:
        core_elements = [
            tasks for (name, _), tasks in tasks_by_element.items() if name == row["tensor"] and row["task"] in tasks
        ]
        assert (row["transplanted"], row["contested"]) == (
            len(core_elements),
            sum(len(tasks) > 1 for tasks in core_elements),
        )


FAMILIES = ["llama", "qwen3", "gemma2", "gpt_neox", "gpt2", "mixtral", "granite", "bloom", "mamba"]


@pytest.mark.parametrize("family", FAMILIES)
def test_calibrated_merge_keeps_cores_and_is_closer_to_each_probe_than_averaging(get_case, family, tmp_path):
    fused, rows = get_case(family).fuse(calibrated, tmp_path)
    assert_cores_transplanted(get_case(family), fused, rows)
    fused_errors, average_errors = compute_logit_errors(
        get_case(family), [fused.directory, get_case(family).write_average(tmp_path / "average")]
    )
    assert (fused_errors < 0.8 * average_errors).all()


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_regression_merge_matches_reference(get_case, family, tmp_path):
    case, weights = get_case(family), {"task0": 3.0, "task1": 1.0}
    fused, rows = replace(case, examples={}).fuse(regression, tmp_path, weights)
    assert_cores_transplanted(case, fused, rows)
    assert {(row["weight"], row["distance"]) for row in rows} == {(0.75, None), (0.25, None)}
    cores = [row for path in case.cores.values() for row in read_rows(path)]
    matrix_infos = [info for info in case.inputs.manifest.trainable_tensors if info.layer == 1 and len(info.shape) == 2]
    assert len(matrix_infos) >= 4
    for info in matrix_infos:

        def to_matrix(values, info=info):
            return values.reshape(info.shape).T if family == "gpt2" else values.reshape(info.shape)

        frozen_mask = to_matrix(
            np.isin(np.arange(info.numel), [row["index"] for row in cores if row["tensor"] == info.name])
        )
        models = fused, case.inputs.backbone, *case.inputs.probes.values()
        actual, origin, *probes = (
            to_matrix(read_whole_tensor(model, info.name)).astype(np.float64) for model in models
        )
        start = np.where(frozen_mask, actual, 0.75 * probes[0] + 0.25 * probes[1])

        def compute_error(candidate, origin=origin, probes=probes):
            deltas = [(probe - origin) / np.linalg.norm(probe - origin) for probe in probes]
            return sum(w * (((candidate - p) @ d.T) ** 2).sum() for w, p, d in zip((3, 1), probes, deltas, strict=True))

        sample_inputs = [(probe - origin) / np.linalg.norm(probe - origin) for probe in probes]
        residuals = [rows @ (probe - start).T for rows, probe in zip(sample_inputs, probes, strict=True)]
        sample_weights = np.repeat([0.75, 0.25], len(start))
        expected = start + solve_reference(
            np.vstack(sample_inputs), np.vstack(residuals), sample_weights, frozen_mask, regression.RIDGE
        )
        assert compute_error(actual) < compute_error(start)
        if ".experts." not in info.name or ".w2." in info.name:  # w1 and w3 are loaded as one matrix
            assert np.linalg.norm(actual - expected) < 0.1 * np.linalg.norm(start - expected), info.name


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("llama", "q_proj k_proj v_proj | o_proj+1 | gate_proj up_proj | down_proj+1"),
        ("gemma2", "q_proj k_proj v_proj | o_proj | gate_proj up_proj | down_proj"),
        ("gpt_neox", "query_key_value | dense+1 | dense_h_to_4h | dense_4h_to_h+1"),
        ("gpt2", "c_attn | c_proj+1 | c_fc | c_proj+1"),
        ("mixtral", "q_proj k_proj v_proj | o_proj+1 | gate | gate_up_proj* | down_proj*"),
    ],
)
def test_tracing_finds_linear_layers_and_residual_projections(get_case, family, expected, tmp_path, monkeypatch):
    def describe_linear_layer(linear):
        name = linear.name.removesuffix(".weight").rpartition(".")[2]
        return name + f"+{linear.residual_scale:.2g}" * bool(linear.residual_scale) + "*" * (not linear.is_dense)

    traced_groups = []
    monkeypatch.setattr(
        regression.RegressionMerge, "fit_layer", lambda _self, _layer, groups, *_: traced_groups.append(groups)
    )
    get_case(family).fuse(regression, tmp_path)
    *layers, head = (
        " | ".join(" ".join(map(describe_linear_layer, group)) for group in groups) for groups in traced_groups
    )
    assert layers == [expected] * 2
    assert bool(head) == (family in ("gpt_neox", "mixtral"))  # the other families tie the head to the embedding


UNUSUAL_ARCHITECTURES = {
    "scaled branches": ("granite", {"residual_multiplier": 0.25}),
    "shared keys and values": (
        "gemma4_text",
        {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2}
        | {"vocab_size_per_layer_input": tiny.VOCABULARY, "hidden_size_per_layer_input": 4, "global_head_dim": 8},
    ),
    "transposed experts": ("gpt_oss", {"num_local_experts": 3, "num_experts_per_tok": 2}),
    "a shared expert": (
        "qwen2_moe",
        {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8},
    ),
}


@pytest.mark.parametrize("kind", [*UNUSUAL_ARCHITECTURES, "a vision tower"])
def test_calibrated_merge_supports_unusual_architectures(kind, tmp_path):
    base, loader = tmp_path / "base", AutoModelForCausalLM
    if kind in UNUSUAL_ARCHITECTURES:
        tiny.import_tiny_model(tmp_path, UNUSUAL_ARCHITECTURES[kind][0], **UNUSUAL_ARCHITECTURES[kind][1])
    else:
        import_base_model(str(tiny.make_multimodal(tmp_path / "source", "mistral3")), None, None, False, base)
        loader = AutoModelForImageTextToText
    case = make_merge_case(tmp_path, base)
    fused, rows = case.fuse(calibrated, tmp_path)
    assert_cores_transplanted(case, fused, rows)
    fused_errors, average_errors = compute_logit_errors(
        case, [fused.directory, case.write_average(tmp_path / "average")], loader
    )
    assert fused_errors.mean() < 0.85 * average_errors.mean()


@pytest.mark.parametrize("family", ["gemma2", "gpt2", "mixtral"])
def test_reported_distance_matches_full_model_hidden_states(get_case, family, tmp_path):
    case = get_case(family)
    fused, rows = case.fuse(calibrated, tmp_path, precision="fp32")
    for task, examples in case.examples.items():
        fused_states, probe_states = (
            torch.cat([output.hidden_states[1][0] for output in run_reference_model(model.directory, examples)])
            for model in (fused, case.get_probe(task))
        )
        weights = np.concatenate(
            [
                np.where(example.loss_mask[1:], 1, 0.1) * [0.01, *[1] * (len(example.input_ids) - 2)]
                for example in examples
            ]
        )
        expected = (
            np.average(((fused_states - probe_states).norm(dim=1) / probe_states.norm(dim=1)) ** 2, weights=weights)
            ** 0.5
        )
        (actual,) = {row["distance"] for row in rows if row["task"] == task and row["layer"] == 0}
        assert actual == pytest.approx(expected, rel=1e-3)
    assert all((row["distance"] is None) == (row["layer"] is None) for row in rows)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2"])
def test_reusing_activations_and_input_moments_changes_no_weight(get_case, family, tmp_path, monkeypatch):
    def fuse_weights(name):
        return load_weights(get_case(family).fuse(calibrated, tmp_path / name, precision="fp32")[0].directory)

    expected = fuse_weights("default")
    monkeypatch.setattr(calibrated, "CPU_WORKING_BYTES", 0)
    torch.testing.assert_close(fuse_weights("recomputed"), expected, rtol=0, atol=0)
    monkeypatch.setattr(calibrated, "_is_widening", lambda *_: False)
    torch.testing.assert_close(fuse_weights("from outputs"), expected, rtol=0, atol=1e-3)


def test_calibrated_merge_supports_ten_tasks(tmp_path):
    case = make_merge_case(tmp_path, tiny.import_tiny_model(tmp_path, hidden_size=48, intermediate_size=64), tasks=10)
    fused, rows = case.fuse(calibrated, tmp_path)
    assert_cores_transplanted(case, fused, rows)
    fused_errors, average_errors = compute_logit_errors(
        case, [fused.directory, case.write_average(tmp_path / "average")]
    )
    assert fused_errors.mean() < 0.9 * average_errors.mean()


def test_fitting_tied_head_reduces_logit_error(get_case, tmp_path, monkeypatch):
    fitted, _ = get_case().fuse(calibrated, tmp_path / "fitted")
    monkeypatch.setattr(calibrated.CalibratedMerge, "tied_head", None)
    averaged, _ = get_case().fuse(calibrated, tmp_path / "averaged")

    def compute_head_error(model, task):
        probe = AutoModelForCausalLM.from_pretrained(get_case().get_probe(task).directory)
        hidden = torch.cat(
            [o.hidden_states[-1][0, -1:] for o in run_reference_model(probe.name_or_path, get_case().examples[task])]
        )
        head = torch.tensor(read_whole_tensor(model, "model.embed_tokens.weight")).view_as(probe.lm_head.weight)
        return (hidden @ (head - probe.lm_head.weight).T).norm()

    assert all(compute_head_error(fitted, task) < 0.7 * compute_head_error(averaged, task) for task in get_case().cores)


def test_higher_task_weight_reduces_distance_from_its_probe(get_case, tmp_path):
    _, equal_rows = get_case().fuse(calibrated, tmp_path / "equal")
    _, weighted_rows = get_case().fuse(calibrated, tmp_path / "weighted", {"task0": 20.0})
    for before, after in zip(equal_rows, weighted_rows, strict=True):
        if before["layer"] is not None:
            assert (after["distance"] < before["distance"]) == (before["task"] == "task0")


@pytest.mark.parametrize("method", METHODS)
def test_inherited_task_uses_backbone_as_probe(get_case, method, tmp_path):
    inputs = get_case().inputs
    inputs = replace(inputs, backbone=inputs.probes["task0"])
    extended = replace(inputs, probes={"task1": inputs.probes["task1"]})
    fused, rows = replace(get_case(), inputs=extended).fuse(method, tmp_path / "extended")
    expected, expected_rows = replace(get_case(), inputs=inputs).fuse(method, tmp_path / "plain")
    assert (read_weight_bytes(fused), rows) == (read_weight_bytes(expected), expected_rows)


def read_weight_bytes(model):
    return (model.directory / "model.safetensors").read_bytes()


@pytest.mark.parametrize("method", METHODS)
def test_merging_unchanged_probes_returns_base_model(get_case, method, tmp_path):
    unchanged = replace(get_case("mixtral"), inputs=replace(get_case("mixtral").inputs, probes={}))
    fused, _ = unchanged.fuse(method, tmp_path)
    for name in fused.tensors:
        np.testing.assert_array_equal(
            read_whole_tensor(fused, name), read_whole_tensor(unchanged.inputs.backbone, name)
        )


@pytest.mark.parametrize(("for_training", "expected"), [(False, "BF16"), (True, "F32")])
def test_output_is_fp32_only_for_training(for_training, expected, tmp_path):
    case = make_merge_case(tmp_path, tiny.import_tiny_model(tmp_path, dtype=torch.bfloat16))
    fused, rows = case.fuse(calibrated, tmp_path, for_training=for_training)
    assert {stored.dtype for stored in fused.tensors.values()} == {expected}
    assert_cores_transplanted(case, fused, rows)


@pytest.mark.parametrize("method", METHODS)
def test_interrupted_merge_resumes_at_last_layer_with_identical_weights(get_case, method, tmp_path, monkeypatch):
    case = get_case("mixtral")
    expected, expected_rows = case.fuse(method, tmp_path / "uninterrupted")
    save, saved = layerwise.save_file, []

    def interrupt_second_save(weights, path):
        saved.append(path.stem)
        save(weights, path)
        if len(saved) == 2:
            path.write_bytes(path.read_bytes()[:100])
            raise KeyboardInterrupt

    monkeypatch.setattr(layerwise, "save_file", interrupt_second_save)
    with pytest.raises(KeyboardInterrupt):
        case.fuse(method, tmp_path)
    shutil.rmtree(tmp_path / "fused")
    fused, rows = case.fuse(method, tmp_path)
    assert saved == ["layer-0", "layer-1", "layer-1"]
    assert (read_weight_bytes(fused), rows) == (read_weight_bytes(expected), expected_rows)


@pytest.mark.parametrize("method", METHODS)
def test_resident_probes_are_read_once_and_give_identical_weights(get_case, method, tmp_path, monkeypatch):
    case, directories, read_weights = get_case("mixtral"), [], layerwise.LayerWeights.read_weights
    expected, expected_rows = case.fuse(method, tmp_path / "non-resident")

    def record_read(layer_weights, model):
        directories.extend([model.directory] * layer_weights.stored_names[0].startswith("model.layers.1."))
        return read_weights(layer_weights, model)

    monkeypatch.setattr(layerwise.LayerWeights, "read_weights", record_read)
    monkeypatch.setattr(layerwise, "count_resident_probes", lambda *_: 1)
    fused, rows = case.fuse(method, tmp_path)
    assert (read_weight_bytes(fused), rows) == (read_weight_bytes(expected), expected_rows)
    first, *others = (directories.count(probe.directory) for _, probe in sorted(case.inputs.probes.items()))
    assert first == 1 < min(others)


def test_stop_request_takes_effect_after_current_layer(get_case, tmp_path, monkeypatch):
    job_context = JobContext(tmp_path / "scratch")
    monkeypatch.setattr(
        calibrated.CalibratedMerge, "fit_layer", lambda *_: setattr(job_context, "stop_requested", True)
    )
    with pytest.raises(JobInterrupted):
        get_case().fuse(calibrated, tmp_path, job_context=job_context)
    assert [path.name for path in job_context.scratch_directory.iterdir()] == ["layer-0.safetensors"]


class PeakMemoryTracker(TorchDispatchMode):
    """Records the peak total bytes of the live tensors that were created in this context."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not result.is_meta and result.nbytes >= 4096:
            self.live[result.untyped_storage()] = result.untyped_storage().nbytes()
            self.peak = max(self.peak, sum(self.live.values()))
        return result


@pytest.mark.parametrize("method", METHODS)
def test_peak_memory_is_independent_of_layer_count(method, tmp_path):
    peaks = []
    for layer_count in (2, 6):
        directory = tmp_path / str(layer_count)
        case = make_merge_case(
            directory,
            tiny.import_tiny_model(directory, num_hidden_layers=layer_count, hidden_size=64, intermediate_size=96),
        )
        with PeakMemoryTracker() as memory:
            case.fuse(method, directory)
        peaks.append(memory.peak)
    matrix_bytes = 64 * 96 * 4
    assert 3 * matrix_bytes < peaks[1] < peaks[0] + matrix_bytes


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", ["model.layers.1.mlp.up_proj.weight", "model.norm.weight"])
def test_nan_in_probe_raises_error_with_tensor_name(get_case, method, name, tmp_path):
    inputs = get_case().inputs

    def read(block):
        return inputs.probes["task1"].read_block(block) * (np.nan if block.tensor == name else 1)

    write_checkpoint(tmp_path / "corrupt", get_case().base, inputs.manifest, {}, read, 1)
    probes = inputs.probes | {"task1": Checkpoint(tmp_path / "corrupt", inputs.manifest)}
    with pytest.raises(UserError, match=f"{name} holds a NaN .* in .*corrupt"):
        replace(get_case(), inputs=replace(inputs, probes=probes)).fuse(method, tmp_path)
