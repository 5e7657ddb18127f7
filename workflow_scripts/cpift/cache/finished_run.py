"""Keeps the last finished run extendable while a later run in the same output directory is unfinished."""

from collections.abc import Iterable
from pathlib import Path

from cpift.cache.metadata import find_replaced_inputs
from cpift.config import Config
from cpift.config.extension import DATA_SNAPSHOT_DIRECTORY, find_finished_data, get_snapshot_directory
from cpift.errors import UserError
from cpift.utils.files import link_or_copy, remove_path

_RUN_FILE = "run.json"
_DATA_DIRECTORIES = "data", ".cpift/origins", ".cpift/extended"


def _is_data_path(path: str) -> bool:
    return any(Path(path).is_relative_to(directory) for directory in _DATA_DIRECTORIES)


def snapshot_finished_data(output_directory: Path, pending_outputs: Iterable[str]) -> None:
    """Hard-link the finished run's data tables into a snapshot, if `pending_outputs` will replace any of them."""
    if not ((output_directory / _RUN_FILE).is_file() and any(map(_is_data_path, pending_outputs))):
        return
    snapshot = get_snapshot_directory(output_directory)
    if snapshot.exists() or any(map(_is_data_path, find_replaced_inputs(output_directory, _RUN_FILE))):
        return
    remove_path(snapshot.parent)
    staging_directory = snapshot.with_suffix(".partial")
    staging_directory.mkdir(parents=True)
    for pattern in ("data/*/*.parquet", "data/*/summary.json", ".cpift/origins/*/*", ".cpift/extended/.*/*"):
        for file in output_directory.glob(pattern):
            target = staging_directory / file.relative_to(output_directory)
            target.parent.mkdir(parents=True, exist_ok=True)
            link_or_copy(file, target)
    staging_directory.rename(snapshot)


def remove_unused_snapshot(output_directory: Path) -> None:
    """Remove the snapshot once `run.json` describes the results in `output_directory` again."""
    snapshot_directory = output_directory / DATA_SNAPSHOT_DIRECTORY
    if snapshot_directory.exists() and not find_replaced_inputs(output_directory, _RUN_FILE):
        remove_path(snapshot_directory)


def check_extended_run_is_finished(config: Config) -> None:
    """Raise UserError if a result that `extends` imports was replaced after that run's `run.json` was written."""
    directory = Path(str(config.extends)).expanduser()
    has_snapshot = find_finished_data(directory) != directory
    imported_paths = {".cpift/base", "final"}
    imported_paths |= {f"{kind}/{task}.parquet" for kind in ("cores", "deltas") for task in config.replay_task_names}
    for path in sorted(find_replaced_inputs(directory, _RUN_FILE)):
        if path in imported_paths or (_is_data_path(path) and not has_snapshot):
            raise UserError(
                f"config: extends: {directory / path} was replaced by a run that did not reach its report, so the "
                f"results in {directory} are inconsistent. Finish that run first"
            )
