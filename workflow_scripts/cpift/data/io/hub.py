"""Downloads a split of a Hugging Face Hub dataset into a directory, whose files are then read like local files."""

import re
import shutil
from pathlib import Path, PurePath

import datasets

from cpift.config import HubSource
from cpift.data.io.discovery import DataFile
from cpift.errors import UserError, summarize_error

# Dataset card options that change how files are parsed. Only `datasets` can read a dataset that sets one.
_PARSER_OPTIONS = ("features", "field", "names", "column_names", "usecols", "skiprows", "escapechar")


def download_split(source: HubSource, directory: Path) -> None:
    """Download the split `source.split`, which must be set, into `directory`.

    For a split expression such as `train[:10%]+test`, plain JSON and CSV files go to one subdirectory per split, and
    `read_source` applies the expression.
    """
    directory.mkdir(parents=True, exist_ok=True)
    try:
        builder = datasets.load_dataset_builder(source.hub, source.config, revision=source.revision)
        # `split` may be an expression, such as `train[:10%]+validation`.
        split_names = [re.split(r"[\[(]", term)[0].strip() for term in str(source.split).split("+")]
        all_files = {str(name): urls for name, urls in (builder.config.data_files or {}).items()}
        files = {name: all_files[name] for name in split_names if name in all_files}
        if all_files and "all" not in split_names and files.keys() != set(split_names):
            raise ValueError(f"the dataset's splits are {', '.join(all_files)}")
        if files and _has_plain_files(builder, [url for urls in files.values() for url in urls]):
            for name, urls in files.items():
                _download_files(list(urls), directory if name == source.split else directory / name)
        else:
            rows = datasets.load_dataset(
                source.hub,
                source.config,
                split=source.split,
                revision=source.revision,
                # Without `data_files`, every split is downloaded. With `data_files`, the dataset card's features are
                # ignored unless they are passed explicitly.
                data_files=files or None,
                features=builder.info.features if files else None,
            )
            rows.to_parquet(directory / "00000.parquet")  # The Parquet metadata preserves the features.
    except Exception as error:  # huggingface_hub and its HTTP library raise many unrelated exception types.
        raise UserError(
            f"split {source.split!r} of dataset {source.hub!r} did not load: {summarize_error(error).rstrip('.')}. "
            "Check the source's `hub`, `config`, `split` and `revision`, and your access to the Hub"
        ) from None


def _has_plain_files(builder: datasets.DatasetBuilder, urls: list[str]) -> bool:
    """Return whether `urls` are JSON or CSV files that can be read directly. `datasets` would convert `007` to 7."""
    has_parser_options = builder.info.features or any(getattr(builder.config, key, None) for key in _PARSER_OPTIONS)
    if builder.name not in ("json", "csv") or has_parser_options:
        return False
    return all(DataFile(Path(url), url).format in ("json", "delimited") for url in urls)


def _download_files(urls: list[str], directory: Path) -> None:
    """Copy `urls` into `directory`, under numbered names that keep their order and suffixes."""
    directory.mkdir(exist_ok=True)
    for index, (url, path) in enumerate(zip(urls, datasets.DownloadManager().download(urls), strict=True)):
        shutil.copyfile(path, directory / f"{index:05}{''.join(PurePath(url).suffixes[-2:])}")
