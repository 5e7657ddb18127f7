"""Lists the data files that a path or glob matches, and infers each file's split from its name.

The Snakefile imports this module, so it must not import large libraries.
"""

import glob
import io
import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath
from typing import Any

lazy import python_calamine as calamine  # Imported lazily because most runs read no spreadsheet.

from cpift.errors import UserError, summarize_error
from cpift.utils.files import find_files, read_json

FORMAT_BY_SUFFIX = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "delimited"),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), "sheet"),
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".txt": "text",
}
# Skip reasons are part of the decontamination job's cache key, so rewording one reruns that job.
METADATA_FILE_REASON = "not data"
_COMPRESSION_SUFFIX = re.compile(r"\.(gz|bz2|xz|zst)$")
_SPLIT_BY_KEYWORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_METADATA_FILE_PATTERN = re.compile(
    r"(readme|licen[cs]e)(\.|$)|(dataset_infos?|dataset_dict|state)\.json$|~\$", re.IGNORECASE
)


@dataclass(frozen=True)
class DataFile:
    """A data file, a member of a zip archive, or a sheet of a workbook."""

    path: Path
    label: str = field(compare=False)  # The path relative to the source, so that outputs contain no absolute paths.
    member: str | None = None
    sheet: str | None = None
    inferred_split: str | None = field(default=None, compare=False)

    @property
    def format(self) -> str | None:
        return FORMAT_BY_SUFFIX.get(
            PurePath(_COMPRESSION_SUFFIX.sub("", (self.member or self.path.name).lower())).suffix
        )

    @property
    def identity(self) -> tuple[Path, str | None, str | None]:
        """A key that is equal for two references to the same file, archive member or sheet."""
        return self.path.resolve(), self.member, self.sheet

    def open(self) -> Any:
        """Return an unbuffered binary stream of the file or the archive member."""
        if self.member is None:
            return io.FileIO(self.path)
        with zipfile.ZipFile(self.path) as archive:  # The member's stream keeps the archive file open after this block.
            return archive.open(self.member)

    def read_bytes(self) -> bytes:
        with self.open() as file:
            return bytes(file.read())

    def __str__(self) -> str:
        return ": ".join(filter(None, [str(self.path), self.member, self.sheet]))


def infer_split_from_name(name: str) -> str | None:
    """Return the split of the last split keyword in `name`, or None. `unit_test_train.jsonl` gives `train`."""
    words = (re.sub("(set|data)$", "", word.lower()) for word in reversed(_WORD.findall(name)))
    return next((_SPLIT_BY_KEYWORD[word] for word in words if word in _SPLIT_BY_KEYWORD), None)


def discover_data_files(pattern: str) -> tuple[list[DataFile], dict[str, str]]:
    """Return the data files of a file, directory or glob in reading order, and the reason for each skipped file."""
    path, files = Path(pattern).expanduser(), find_files(pattern)
    if not files:
        raise UserError(f"no file at {pattern}. Correct the path in the config")
    skipped: dict[str, str] = {}
    if path.is_file():  # The user selected this file explicitly, so no split is inferred from its name.
        data_files = [DataFile(path, path.name)]
    else:
        root = path if path.exists() else next(parent for parent in path.parents if not glob.has_magic(str(parent)))
        labels = {file: file.relative_to(root).as_posix() for file in files}
        data_files = [
            DataFile(file, label, inferred_split=infer_split_from_name(label)) for file, label in labels.items()
        ]
        data_files = list(_filter_saved_shards(data_files, skipped))
    try:
        data_files = _filter_data_files(
            [member for data_file in data_files for member in _list_archive_members(data_file)], skipped
        )
    except (zipfile.BadZipFile, OSError) as error:
        raise UserError(
            f"{pattern}: an archive cannot be read: {summarize_error(error)}. Check that the zip file is complete and "
            "readable"
        ) from None
    if not data_files:
        raise UserError(
            f"{pattern}: no data file has a supported format. Use one of these, plain or compressed: "
            f"{', '.join(FORMAT_BY_SUFFIX)}"
        )
    return [sheet for data_file in data_files for sheet in _list_visible_sheets(data_file, skipped)], skipped


def _filter_saved_shards(data_files: list[DataFile], skipped: dict[str, str]) -> Iterator[DataFile]:
    """Yield `data_files`, except the cache files and nonstandard splits of a `datasets` `save_to_disk` directory.

    The reason for each omission is added to `skipped`.
    """
    for data_file in data_files:
        directory = data_file.path.parent
        if data_file.format != "arrow" or not (directory / "state.json").exists():
            yield data_file
        elif {"filename": data_file.path.name} not in read_json(directory / "state.json")["_data_files"]:
            skipped[data_file.label] = "not a shard of the saved data set"
        elif (
            "/" in data_file.label
            and (directory.parent / "dataset_dict.json").exists()
            and directory.name not in _SPLIT_BY_KEYWORD
        ):
            skipped[data_file.label] = f"the split {directory.name!r} is read only if its own folder is named"
        else:
            yield data_file


def _list_archive_members(data_file: DataFile) -> list[DataFile]:
    """Return the non-hidden members of a zip archive, or `[data_file]` for any other file."""
    if data_file.path.suffix.lower() != ".zip":
        return [data_file]
    with zipfile.ZipFile(data_file.path) as archive:
        names = sorted(entry.filename for entry in archive.infolist() if not entry.is_dir())
    names = [
        name for name in names if not any(component.startswith((".", "__MACOSX")) for component in PurePath(name).parts)
    ]
    return [_label_nested_file(replace(data_file, member=name), name, len(names)) for name in names]


def _label_nested_file(data_file: DataFile, name: str, sibling_count: int) -> DataFile:
    """Add the member or sheet `name` to the label and infer the split from it, unless it has no siblings."""
    if sibling_count == 1:
        return data_file
    return replace(
        data_file,
        label=f"{data_file.label}/{name}",
        inferred_split=infer_split_from_name(name) or data_file.inferred_split,
    )


def _filter_data_files(data_files: list[DataFile], skipped: dict[str, str]) -> list[DataFile]:
    """Return the files in a supported format, without README and metadata files. Add the others to `skipped`.

    `.txt` files are kept only if there is no file in another supported format.
    """
    supported_files = []
    for data_file in data_files:
        if len(data_files) > 1 and _METADATA_FILE_PATTERN.match(PurePath(data_file.label).name):
            skipped[data_file.label] = METADATA_FILE_REASON
        elif data_file.format is None:
            skipped[data_file.label] = "not a kind of file that is read"
        else:
            supported_files.append(data_file)
    if all(data_file.format == "text" for data_file in supported_files):
        return supported_files
    skipped |= {
        data_file.label: "a text file among files of records"
        for data_file in supported_files
        if data_file.format == "text"
    }
    return [data_file for data_file in supported_files if data_file.format != "text"]


def _list_visible_sheets(data_file: DataFile, skipped: dict[str, str]) -> list[DataFile]:
    """Return the visible sheets of a workbook, or `[data_file]` for any other file. Add hidden sheets to `skipped`."""
    if data_file.format != "sheet":
        return [data_file]
    try:
        sheets = calamine.load_workbook(io.BytesIO(data_file.read_bytes())).sheets_metadata
    except (calamine.CalamineError, OSError) as error:
        raise UserError(
            f"{data_file} cannot be read as a workbook: {summarize_error(error)}. Save it again as .xlsx or CSV"
        ) from None
    visible_names = [sheet.name for sheet in sheets if sheet.visible == calamine.SheetVisibleEnum.Visible]
    skipped |= {
        f"{data_file.label}/{sheet.name}": "a hidden sheet" for sheet in sheets if sheet.name not in visible_names
    }
    return [_label_nested_file(replace(data_file, sheet=name), name, len(visible_names)) for name in visible_names]
