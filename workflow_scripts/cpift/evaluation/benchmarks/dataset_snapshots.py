"""Saves the datasets that benchmarks load on the submit host, and serves them to jobs that have no network.

Tasks call `datasets.load_dataset` from the harness and from their own Python files, so that function is replaced. The
library's cache is not used by jobs, because a compute node may not share it and its content may change between models.
"""

import hashlib
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import datasets


@contextmanager
def save_loaded_datasets(directory: Path) -> Iterator[None]:
    """Save each dataset that `datasets.load_dataset` returns in this context to `directory`."""
    load_dataset = datasets.load_dataset

    def load_and_save(*args: Any, **kwargs: Any) -> Any:
        snapshot, dataset = _get_snapshot_path(directory, args, kwargs), load_dataset(*args, **kwargs)
        if isinstance(dataset, datasets.Dataset | datasets.DatasetDict) and not snapshot.exists():
            dataset.save_to_disk(snapshot)
        return dataset

    with _redirect_downloads(directory, load_and_save):
        yield


@contextmanager
def use_saved_datasets(directory: Path) -> Iterator[None]:
    """Make `datasets.load_dataset` return the datasets that `save_loaded_datasets` wrote to `directory`."""
    load_dataset = datasets.load_dataset

    def load_snapshot(*args: Any, **kwargs: Any) -> Any:
        snapshot = _get_snapshot_path(directory, args, kwargs)
        return datasets.load_from_disk(snapshot) if snapshot.exists() else load_dataset(*args, **kwargs)

    with _redirect_downloads(directory, load_snapshot):
        yield


@contextmanager
def _redirect_downloads(directory: Path, load_dataset: Callable[..., Any]) -> Iterator[None]:
    datasets.disable_caching()  # `Dataset.map` would otherwise write its results into the snapshot.
    # IFEval downloads a sentence tokenizer through NLTK.
    with patch.object(datasets, "load_dataset", load_dataset), patch.dict(os.environ, NLTK_DATA=str(directory)):
        yield


def _get_snapshot_path(directory: Path, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Path:
    call = json.dumps([args, kwargs], sort_keys=True, default=str)
    return directory / hashlib.sha256(call.encode()).hexdigest()[:16]
