"""Block-wise core selection, merging and checkpoint I/O, compared with float64 reference implementations."""

import json
import math
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from cpift.checkpoint import manifest as manifest_module
from cpift.checkpoint import safetensors_io as checkpoint_module
from cpift.checkpoint.manifest import Block, Manifest, TensorInfo
from cpift.checkpoint.safetensors_io import Checkpoint, write_checkpoint
from cpift.config.merge_job import MergeOptions
from cpift.cores.clustering import cluster_tasks, group_tasks_by_stage
from cpift.cores.overlap import compute_overlaps
from cpift.cores.selection import CoreMask, Delta, compute_core_size
from cpift.errors import UserError
from cpift.merging.base import MergeInputs
from cpift.merging.dare import Dare
from cpift.merging.scale_search import ScaleSearchCache
from cpift.merging.slerp import Slerp
from cpift.merging.task_arithmetic import TaskArithmetic
from cpift.merging.ties import Ties
from cpift.utils.parquet import open_table
from running import ENVIRONMENT, load_weights

DTYPES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}


class MergeFixture:
    """An origin and its probes on disk, with each model's values as one float64 vector."""

    def __init__(self, directory, origin, *probes):
        self.directory = Path(directory)
        self.manifest = Manifest({n: TensorInfo(n, list(t.shape), DTYPES[t.dtype]) for n, t in origin.items()})
        self.origin, self.origin_values = self._save_checkpoint("origin", origin)
        saved = {f"t{i}": self._save_checkpoint(f"t{i}", probe) for i, probe in enumerate(probes)}
        self.probes, self.probe_values = ({task: pair[side] for task, pair in saved.items()} for side in (0, 1))
        self.names = np.concatenate([[name] * origin[name].numel() for name in sorted(origin)])
        self.indices = np.concatenate([np.arange(origin[name].numel()) for name in sorted(origin)])

    def _save_checkpoint(self, name, tensors):
        (self.directory / name).mkdir()
        (self.directory / name / "config.json").write_text("{}")
        save_file(tensors, self.directory / name / "model.safetensors")
        return Checkpoint(self.directory / name, self.manifest), flatten_tensors(tensors)

    def compute_delta(self, task):
        return (self.probe_values[task] - self.origin_values).astype(np.float32).astype(np.float64)

    def select_core(self, task, size, threads=2):
        delta, path = Delta(self.manifest, self.origin, self.probes[task], threads), self.directory / f"{task}.parquet"
        self.table = pd.DataFrame(delta.write_core(path, delta.select_largest(size)))
        return CoreMask(path, self.manifest)

    def compute_reference_core(self, task, size):
        magnitudes = np.abs(self.compute_delta(task))
        mask = np.zeros(len(magnitudes), bool)
        mask[np.argsort(-magnitudes, kind="stable")[:size]] = True
        return mask & (magnitudes > 0)

    def build_fusion(self, size, task_weights=None):
        cores = {task: self.select_core(task, size) for task in self.probes}
        return Slerp(self.build_merge_inputs(cores), MergeOptions(weights=task_weights or {}))

    def build_merge_inputs(self, cores=None):
        return MergeInputs(self.manifest, self.origin, self.probes, cores or {}, threads=2)

    def compute_reference_fusion(self, size, omega, task_weights=None):
        masks = {task: self.compute_reference_core(task, size) for task in self.probe_values}
        core_counts, fused = sum(masks.values()), self.origin_values.copy()
        for name in set(self.names):
            is_non_core = (self.names == name) & (core_counts == 0)
            for task, t in self.probe_values.items():
                task_fraction = (
                    task_weights[task] / sum(task_weights.values()) if task_weights else 1 / len(self.probe_values)
                )
                fused[is_non_core] += task_fraction * (
                    slerp(self.origin_values[is_non_core], t[is_non_core], omega) - self.origin_values[is_non_core]
                )
        transplanted = sum(np.where(masks[task], t, 0) for task, t in self.probe_values.items()) / np.maximum(
            core_counts, 1
        )
        return np.where(core_counts > 0, transplanted, fused), core_counts

    def merge_all_blocks(self, method, omega):
        return np.concatenate([method.merge_block(block, omega) for block in self.manifest.iter_blocks()])


def flatten_tensors(tensors):
    return np.concatenate([tensors[name].double().flatten().numpy() for name in sorted(tensors)])


def slerp(b, t, omega):
    norms = np.linalg.norm(b) * np.linalg.norm(t)
    angle = math.acos(np.clip(b @ t / norms, -1, 1)) if norms else 0
    if math.sin(angle) < 1e-4:
        return (1 - omega) * b + omega * t
    return (math.sin((1 - omega) * angle) * b + math.sin(omega * angle) * t) / math.sin(angle)


@st.composite
def generate_cases(draw):
    """Generate origin and probe tensors, a block size and a core size. Coarse deltas produce ties and zeros."""
    generator = np.random.default_rng(draw(st.integers(0, 2**32)))
    shapes = draw(st.lists(st.lists(st.integers(1, 12), min_size=1, max_size=2), min_size=1, max_size=4))
    dtypes = st.sampled_from(list(DTYPES))
    dtype, scale = draw(dtypes), draw(st.sampled_from([1e-3, 1, 300]))
    origin = {f"layers.{10 - i}.w": torch.tensor(generator.normal(0, scale, s)).to(dtype) for i, s in enumerate(shapes)}
    probes = []
    for _ in range(draw(st.integers(1, 4))):
        dtype, coarse, step = draw(dtypes), draw(st.booleans()), scale * draw(st.sampled_from([1e-6, 1e-2, 1]))
        change = partial(generator.integers, -2, 3) if coarse else partial(generator.normal, 0, 1)
        probes.append({n: (t.double() + torch.tensor(step * change(t.shape))).to(dtype) for n, t in origin.items()})
    size = draw(st.integers(0, sum(t.numel() for t in origin.values())))
    return (origin, *probes), draw(st.sampled_from([5, 16, 1 << 20])), size


def property_test(**strategies):
    def decorate(check):
        @given(generate_cases(), st.fixed_dictionaries(strategies))
        def test(case, extra):
            tensors, block, size = case
            with tempfile.TemporaryDirectory() as directory, patch.object(manifest_module, "BLOCK_ELEMENTS", block):
                check(MergeFixture(directory, *tensors), size, **extra)

        return test

    return decorate


@property_test()
def test_cores_and_delta_tables_match_the_reference(models, size):
    models.select_core("t0", size)
    actual, mask, delta = (
        pd.read_parquet(models.directory / "t0.parquet"),
        models.compute_reference_core("t0", size),
        models.compute_delta("t0"),
    )
    assert actual["tensor"].tolist() == models.names[mask].tolist()
    assert actual["index"].tolist() == models.indices[mask].tolist()
    assert actual["delta"].tolist() == delta[mask].tolist()
    for row in models.table.itertuples():
        in_tensor = models.names == row.tensor
        magnitudes = np.abs(delta[in_tensor])
        expected = (
            np.linalg.norm(magnitudes),
            magnitudes.mean(),
            magnitudes.max(),
            np.linalg.norm(delta[in_tensor & mask]),
        )
        assert (row.l2, row.mean_abs, row.max_abs, row.core_l2) == pytest.approx(expected, rel=1e-12)
        assert row.core_count == mask[in_tensor].sum()


@property_test(threshold=st.integers(1, 2**31 - 1), cache_size=st.integers(0, 50))
def test_core_is_independent_of_threshold_estimate_and_cache_size(models, size, threshold, cache_size):
    with (
        patch.object(Delta, "_estimate_thresholds", lambda *_: [threshold, 1]),
        patch("cpift.cores.selection._KEPT_CANDIDATES", cache_size),
    ):
        models.select_core("t0", size)
    actual, mask = pd.read_parquet(models.directory / "t0.parquet"), models.compute_reference_core("t0", size)
    assert actual[["tensor", "index"]].values.tolist() == [
        *map(list, zip(models.names[mask], models.indices[mask], strict=True))
    ]


@property_test()
def test_overlaps_match_the_reference(models, size):
    rows = compute_overlaps(
        models.manifest, {task: models.select_core(task, size) for task in models.probe_values}, threads=2
    )
    assert len(rows) == math.comb(len(models.probe_values), 2)
    for row in rows:
        a, b = (models.compute_reference_core(row[side], size) for side in ("task_a", "task_b"))
        assert row["jaccard"] == (a & b).sum() / max(1, (a | b).sum())
        expected = a.mean() * b.mean()
        assert row["chance"] == pytest.approx(expected and expected / (a.mean() + b.mean() - expected))


@property_test(omega=st.floats(0, 4), weighted=st.booleans())
def test_fusion_matches_the_reference(models, size, omega, weighted):
    task_weights = {task: i + 0.5 for i, task in enumerate(models.probe_values)} if weighted else None
    fusion = models.build_fusion(size, task_weights)
    fused, (expected, core_counts) = (
        models.merge_all_blocks(fusion, omega),
        models.compute_reference_fusion(size, omega, task_weights),
    )
    np.testing.assert_allclose(fused, expected, rtol=2e-7, atol=1e-7 * np.abs(models.origin_values).max())
    assert fused[core_counts == 1].tolist() == expected[core_counts == 1].tolist()
    table = pd.DataFrame(fusion.build_table(omega))
    assert (table["transplanted"].sum(), table["contested"].sum()) == (
        core_counts.sum(),
        core_counts[core_counts > 1].sum(),
    )


@property_test(omega=st.floats(0, 3), density=st.sampled_from([0.1, 0.5, 1.0]))
def test_merges_match_the_reference(models, size, omega, density):
    deltas = np.array([models.compute_delta(task) for task in models.probe_values])
    assert_close = partial(np.testing.assert_allclose, rtol=1e-6, atol=1e-5 * np.abs(deltas).max())
    arithmetic = TaskArithmetic(models.build_merge_inputs(), MergeOptions())
    assert_close(models.merge_all_blocks(arithmetic, 1.0), np.mean(list(models.probe_values.values()), axis=0))
    assert_close(models.merge_all_blocks(arithmetic, omega), models.origin_values + omega * deltas.mean(0))

    dare = Dare(models.build_merge_inputs(), MergeOptions(density=density))
    keep_masks = np.array(
        [
            np.concatenate([dare.sample_keep_mask(task, b) for b in models.manifest.iter_blocks()])
            for task in models.probe_values
        ]
    )
    assert_close(
        models.merge_all_blocks(dare, omega), models.origin_values + omega * (deltas * keep_masks).mean(0) / density
    )
    assert abs(keep_masks.mean() - density) <= 2.5 / math.sqrt(keep_masks.size)

    count = int(density * deltas.shape[1] + 1e-9)
    cutoffs = -np.sort(-np.abs(deltas))[:, [count - 1]] if count else np.inf
    trimmed = deltas * (np.abs(deltas) >= cutoffs)
    has_majority_sign = trimmed * trimmed.sum(0) > 0
    expected = models.origin_values + omega * (trimmed * has_majority_sign).sum(0) / np.maximum(
        has_majority_sign.sum(0), 1
    )
    assert_close(
        models.merge_all_blocks(Ties(models.build_merge_inputs(), MergeOptions(density=density)), omega), expected
    )


@property_test(omega=st.floats(0, 4))
def test_scale_search_reads_each_probe_once_and_approximates_the_merge(models, size, omega):
    for create_method in (
        partial(models.build_fusion, size),
        lambda: Dare(models.build_merge_inputs(), MergeOptions(density=0.5)),
    ):
        method, expected = create_method(), models.merge_all_blocks(create_method(), omega)
        with patch.object(Checkpoint, "read_block", autospec=True, side_effect=Checkpoint.read_block) as read:
            cache = ScaleSearchCache(method)
            models.merge_all_blocks(cache, 0.5)
            actual = models.merge_all_blocks(cache, omega)
        assert read.call_count == (1 + len(models.probe_values)) * len(list(models.manifest.iter_blocks()))
        largest = max(np.abs(models.compute_delta(task)).max() for task in models.probe_values)
        has_small_deltas = all(
            np.abs(models.compute_delta(task)).max() < 0.03 * np.abs(models.origin_values).min()
            for task in models.probe_values
        )
        if (
            has_small_deltas or isinstance(method, Dare) or len(models.probe_values) == 1
        ):  # else the tasks' angles differ widely
            rounding = 1e-6 * np.abs(expected).max()
            np.testing.assert_allclose(
                actual, expected, rtol=0.02 * (not has_small_deltas), atol=0.1 * largest + rounding
            )


@property_test()
def test_random_core_has_the_requested_size(models, size):
    delta = Delta(models.manifest, models.origin, models.probes["t0"], 1)
    delta.write_core(models.directory / "random.parquet", delta.select_random(size, seed=1))
    assert len(pd.read_parquet(models.directory / "random.parquet").drop_duplicates(["tensor", "index"])) == size


@pytest.mark.parametrize(
    ("percent", "parameters", "size"), [(0.29, 10_000, 29), (1, 199, 1), (0.07, 10**18, 7 * 10**14)]
)
def test_core_size_is_exact(percent, parameters, size):
    assert compute_core_size(percent, parameters) == size


@pytest.mark.parametrize(("changed", "core"), [([5, 50, 99], [5, 50, 99]), (range(100), range(10))])
def test_core_excludes_unchanged_elements_and_breaks_ties_by_index(tmp_path, changed, core):
    probe = torch.ones(100).index_fill(0, torch.tensor(changed), 2)
    models = MergeFixture(tmp_path, {"w": torch.ones(100)}, {"w": probe})
    assert models.select_core("t0", 10).get_offsets(Block("w", 0, 100)).tolist() == list(core)


def write_sparse_checkpoint(directory, manifest, changes):
    """Write a sparse file of zeros with the elements in `changes` set, and open it."""
    (info,) = manifest.trainable_tensors
    header = json.dumps({"w": {"dtype": "BF16", "shape": info.shape, "data_offsets": [0, 2 * info.numel]}}).encode()
    header += b" " * (-len(header) % 8)
    directory.mkdir()
    with (directory / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(8 + len(header) + 2 * info.numel)
        for index, value in changes.items():
            file.seek(8 + len(header) + 2 * index)
            file.write(np.float32(value).tobytes()[2:])
    return Checkpoint(directory, manifest)


def test_selection_is_exact_past_2_to_the_31_elements(tmp_path):
    manifest = Manifest({"w": TensorInfo("w", [2**31 + 9], "BF16")})
    changes = {3: 1, 2**24 + 1: -4, 2**31 - 1: 2, 2**31 + 3: 8, 2**31 + 8: 2}
    probe = write_sparse_checkpoint(tmp_path / "probe", manifest, changes)
    zeros = np.zeros(manifest_module.BLOCK_ELEMENTS, probe.read_block(Block("w", 0, 1)).dtype)
    origin = write_sparse_checkpoint(tmp_path / "origin", manifest, {})
    # Only the blocks that differ are read from disk, which keeps 8 GB of zeros out of the page cache.
    read = probe.read_block
    origin.read_block = lambda block: zeros[: block.size]
    probe.read_block = lambda block: (
        read(block) if any(block.start <= i < block.stop for i in changes) else origin.read_block(block)
    )
    delta = Delta(manifest, origin, probe, threads=2)
    delta.write_core(tmp_path / "core.parquet", delta.select_largest(3))
    assert pd.read_parquet(tmp_path / "core.parquet")["index"].tolist() == [2**24 + 1, 2**31 - 1, 2**31 + 3]


@pytest.mark.parametrize("dtype", list(DTYPES))
@pytest.mark.parametrize(("backbone_factor", "probe_factor"), [(1, 1), (1, 0), (0, 1), (0, 0), (1, -1)])
def test_identical_zero_and_opposite_vectors_fuse_to_finite_values(tmp_path, dtype, backbone_factor, probe_factor):
    values = torch.linspace(290, 310, 4000).to(dtype)
    models = MergeFixture(tmp_path, {"w": values * backbone_factor}, {"w": values * probe_factor})
    expected = 0.7 * models.origin_values + 0.3 * models.probe_values["t0"]
    np.testing.assert_allclose(models.merge_all_blocks(models.build_fusion(0), 0.3), expected, rtol=1e-6)


@pytest.mark.parametrize("non_finite_value", [math.nan, math.inf])
def test_non_finite_value_raises_an_error_naming_the_tensor(tmp_path, non_finite_value):
    clean = {"a": torch.ones(4), "bad": torch.ones(4)}
    models = MergeFixture(tmp_path, clean, clean | {"bad": torch.tensor([1, non_finite_value, 1, 1])}, clean)
    with pytest.raises(UserError, match=r"bad holds a NaN.*t0"):
        models.select_core("t0", 1)
    with pytest.raises(UserError, match=r"bad holds a NaN.*t0"):
        Slerp(
            models.build_merge_inputs(dict.fromkeys(models.probe_values, models.select_core("t1", 1))), MergeOptions()
        ).build_table(1)


def test_core_table_from_pandas_is_read_and_invalid_rows_are_rejected(tmp_path):
    manifest = Manifest({name: TensorInfo(name, [10], "F32") for name in "ab"})
    path = tmp_path / "core.parquet"
    pd.DataFrame({"tensor": ["a", "a", "b"], "index": [1, 7, 2]}).to_parquet(path)
    assert CoreMask(path, manifest).get_offsets(Block("a", 5, 10)).tolist() == [2]
    for tensor, index in (("c", 0), ("b", 10), ("b", -1)):
        pd.DataFrame({"tensor": ["a", tensor], "index": [1, index]}).to_parquet(path)
        with pytest.raises(UserError, match=rf"{tensor}\[{index}\] is not a trainable parameter"):
            CoreMask(path, manifest)


def test_writer_shards_and_applies_dtype_overrides(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint_module, "_SHARD_BYTES", 50)
    origin = {name: torch.randn(9).bfloat16() for name in "abc"}
    models = MergeFixture(tmp_path, origin, origin | {"b": torch.randn(9).half(), "c": torch.randn(9)})
    dtypes = {"b": "F32", "c": "F32"}
    write_checkpoint(tmp_path / "out", tmp_path / "origin", models.manifest, dtypes, models.probes["t0"].read_block, 2)
    written = load_weights(tmp_path / "out")
    assert [written[name].dtype for name in "abc"] == [torch.bfloat16, torch.float32, torch.float32]
    assert flatten_tensors(written).tolist() == models.probe_values["t0"].tolist()
    assert len({stored.file for stored in Checkpoint(tmp_path / "out", models.manifest).tensors.values()}) > 1


def test_fp16_overflow_raises_an_error(tmp_path):
    models = MergeFixture(tmp_path, {"w": torch.ones(2).half()}, {"w": torch.full([2], 1e5)})
    with pytest.raises(UserError, match="w has a value outside the range of float16"):
        write_checkpoint(tmp_path / "out", tmp_path / "origin", models.manifest, {}, models.probes["t0"].read_block, 1)


def test_truncated_file_is_rejected(tmp_path):
    models = MergeFixture(tmp_path, {"w": torch.ones(8)})
    file = tmp_path / "origin/model.safetensors"
    file.write_bytes(file.read_bytes()[:-4])
    with pytest.raises(UserError, match="truncated"):
        Checkpoint(tmp_path / "origin", models.manifest)


def test_clusters_are_connected_components_in_seeded_or_explicit_order():
    pairs = [("a", "b", 0.1), ("b", "c", 0.5), ("a", "c", 0.0), ("d", "e", 0.0999)]
    rows = [{"task_a": a, "task_b": b, "jaccard": jaccard} for a, b, jaccard in pairs]
    assert group_tasks_by_stage(cluster_tasks("abcde", rows, 0.1, ["e", "b"], 0)) == [["e"], ["a", "b", "c"], ["d"]]
    assert cluster_tasks("abcde", rows, 0.1, [], 3) == cluster_tasks("edcba", rows[::-1], 0.1, [], 3)
    assert len({str(group_tasks_by_stage(cluster_tasks("abcde", rows, 0.1, [], seed))) for seed in range(40)}) == 6


def test_core_table_records_its_format_version(tmp_path):
    MergeFixture(tmp_path, {"w": torch.ones(8)}, {"w": torch.zeros(8)}).select_core("t0", 2)
    assert open_table(tmp_path / "t0.parquet").schema_arrow.metadata[b"cpift.format_version"] == b"1"


def test_weight_steps_import_neither_torch_nor_transformers():
    modules = "cpift.steps.cores, cpift.steps.overlap, cpift.steps.elementwise_merge, cpift.steps.decontaminate, "
    modules += "cpift.merging.slerp, cpift.merging.ties"
    resolve_lazy_imports = f"[getattr(module, name) for module in ({modules}) for name in list(vars(module))]"
    code = f"import sys, {modules}; {resolve_lazy_imports}; print({{'torch', 'transformers'}} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], env=ENVIRONMENT, text=True).strip() == "set()"
