"""Downloading Hub datasets, simulated by local directories with the Hub's layout."""

import datasets
import pandas as pd
import pytest
import yaml

from cpift.config import HubSource
from cpift.data.io.hub import download_split
from cpift.data.io.sources import find_task_sources
from cpift.data.source_rows import read_source
from cpift.errors import UserError
from preparing import make_task_data


@pytest.fixture(autouse=True)
def isolate_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


def read_answers(tmp_path, split, **keys):
    task = make_task_data(train={"hub": str(tmp_path / "hub"), "split": split}, **keys)
    source = find_task_sources(task).by_split["train"]
    download_split(source.location, tmp_path / "download")
    entries = read_source(task, source, 0, tmp_path / "download").entries
    return [entry.conversation.messages[-1]["content"] for entry in entries]


@pytest.mark.parametrize(("split", "expected"), [("test", ["no", "yes", "no"]), ("test[1:]", ["yes", "no"])])
def test_only_requested_split_is_downloaded_with_dataset_card_features(tmp_path, monkeypatch, split, expected):
    (hub := tmp_path / "hub").mkdir()
    for name in ("train", "test"):
        pd.DataFrame({"prompt": list("abc"), "completion": [0, 1, 0]}).to_parquet(hub / f"{name}.parquet")
    label = {"name": "completion", "dtype": {"class_label": {"names": {"0": "no", "1": "yes"}}}}
    info = {"features": [{"name": "prompt", "dtype": "string"}, label]}
    info["splits"] = [{"name": name, "num_examples": 3} for name in ("train", "test")]
    files = [{"split": name, "path": f"{name}.parquet"} for name in ("train", "test")]
    card = {"dataset_info": info, "configs": [{"config_name": "default", "data_files": files}]}
    (hub / "README.md").write_text(f"---\n{yaml.safe_dump(card)}---\n")
    requested, download = [], datasets.DownloadManager.download
    monkeypatch.setattr(
        datasets.DownloadManager, "download", lambda self, urls: requested.append(str(urls)) or download(self, urls)
    )
    assert read_answers(tmp_path, split) == expected
    assert "test.parquet" in str(requested)
    assert "train.parquet" not in str(requested)
    assert len(datasets.load_dataset(str(hub))) == 2  # The `datasets` cache still provides every split.


@pytest.mark.parametrize(
    ("split", "expected"),
    [("train[:2]", ["007", "NA"]), ("train[50%:]", ["1.50", "é"]), ("test + train[-1:]", ["01", "é"])],
)
def test_a_slice_of_plain_files_keeps_cells_as_text(tmp_path, split, expected):
    (hub := tmp_path / "hub").mkdir()
    (hub / "train.csv").write_text("prompt,completion\na,007\nb,NA\nc,1.50\nd,é\n", "cp1252")
    (hub / "test.csv").write_text("prompt,completion\ne,01\n")
    assert read_answers(tmp_path, split, encoding="cp1252") == expected


def test_unknown_split_is_rejected_before_download(tmp_path):
    (hub := tmp_path / "hub").mkdir()
    (hub / "train.parquet").write_text("never read")
    with pytest.raises(UserError, match="the dataset's splits are train"):
        download_split(HubSource(hub=str(hub), split="validation"), tmp_path / "download")
