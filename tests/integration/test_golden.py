"""Pins a finished run's results, cache keys and stored field names. An accidental change would retrain users' models.

After an intended change, raise the step's `version` if its results changed, and run these tests with UPDATE_GOLDEN=1.
"""

import json
import math
import os
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from cpift.utils.files import read_json
from cpift.utils.seeding import derive_seed
from running import build_targets, load_weights, read_result_table
from tiny import make_project, write_task

pytestmark = [pytest.mark.workflow, pytest.mark.xdist_group("golden")]


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("golden")
    config = make_project(directory, consolidation={"keep_best": False}, baselines=["mixed"], retention={"examples": 8})
    config["tasks"].append({"name": "shout", "train": str(write_task(directory / "shout.jsonl", "shout", rows=200))})
    return build_targets(config, "scores.parquet", "drift.parquet")


def load_expected(file_name, actual):
    path = Path(__file__).with_name(file_name)
    if os.environ.get("UPDATE_GOLDEN"):
        lines = (f" {json.dumps(key)}: {json.dumps(actual[key], allow_nan=False)}" for key in sorted(actual))
        path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    return read_json(path)


def test_results_change_only_with_a_version(output_directory):
    root = output_directory

    def sum_weights(model, subtracted_model=None):
        subtracted = load_weights(root / subtracted_model) if subtracted_model else {}
        return sum(
            (w.double() - subtracted.get(name, 0)).abs().sum().item() for name, w in load_weights(root / model).items()
        )

    def sum_tokens(split):
        return int(
            sum(
                row.input_ids @ (1 + row.loss_mask)
                for row in read_result_table(root, f"data/shout/{split}").itertuples()
            )
        )

    losses = read_result_table(root, "scores").query("metric == 'loss'")
    values = {
        "data/shout/train.parquet": [sum_tokens("train")],
        "data/shout/test.parquet": [sum_tokens("validation"), sum_tokens("test")],
        "backbone": [sum_weights("backbone"), *read_result_table(root, "training/backbone")["loss"][::8]],
        "probes/copy": [
            sum_weights("probes/copy", "backbone"),
            *read_result_table(root, "training/probe-copy")["loss"],
        ],
        "cores/copy.parquet": [float(read_result_table(root, "cores/copy")["delta"].abs().sum())],
        "fusion.parquet": read_result_table(root, "fusion")["distance"].dropna().unique().tolist(),
        "retention": [int(sum(map(sum, read_result_table(root, "retention/train")["input_ids"])))],
        "drift.parquet": read_result_table(root, "drift")["value"][1:].tolist(),
        "fused": [sum_weights("fused")],
        "final": [sum_weights("final", "fused"), *read_result_table(root, "training/consolidation")["loss"]],
        ".cpift/outputs/final.parquet": [losses["value"].sum()],
        "scores.parquet": [losses["ci_low"].sum(), losses.query("task == 'shout'")["ci_high"].sum()],
    }
    assert all(math.isfinite(number) for numbers in values.values() for number in numbers)
    assert min(sum_weights("final", "fused"), sum_weights("final", "backbone")) > 0
    actual = {
        path: {"version": read_json(root / f".cpift/records/{path}.json")["identity"]["version"], "values": numbers}
        for path, numbers in values.items()
    }
    expected = load_expected("golden.json", actual)
    assert actual == {path: e | {"values": pytest.approx(e["values"], rel=1e-3)} for path, e in expected.items()}


def test_cache_keys_are_unchanged(output_directory):
    """Content hashes are omitted, because they depend on the processor's rounding."""
    records = [read_json(path) for path in (output_directory / ".cpift/records").rglob("*.json")]
    actual = {
        record["job"]: record["identity"] | {key: sorted(record["identity"][key]) for key in ("inputs", "user_files")}
        for record in records
    }
    assert actual == load_expected("golden_cache_keys.json", actual)


def test_stored_field_names_are_unchanged(output_directory):
    root = output_directory
    actual = {
        str(path.relative_to(root)): pq.read_schema(path).names
        for path in root.rglob("*.parquet")
        if not any(task in str(path.relative_to(root)) for task in ("parity", "shout"))
    }
    manifest, run = read_json(root / ".cpift/base/cpift-manifest.json"), read_json(root / "final/cpift.json")
    summary = read_json(root / "data/copy/summary.json")
    documents = {"manifest": manifest, "cpift.json": run, "outcome": run["outcome"], "summary": summary}
    documents |= {"counts": summary["splits"]["train"], "record": read_json(root / ".cpift/records/final.json")}
    actual |= {name: sorted(document) for name, document in documents.items()}
    assert actual == load_expected("golden_fields.json", actual)


def test_seed_derivation_is_unchanged():
    assert derive_seed(0, "held out", "task", 3) == 5514010773997531692
