"""Resolves which files or Hub dataset provide each split of a task.

The Snakefile imports this module, so it must not import large libraries.
"""

from dataclasses import dataclass, replace
from pathlib import Path

from cpift.config import SPLITS, DemoSource, HubSource, TaskData
from cpift.data.io.discovery import DataFile, discover_data_files, infer_split_from_name
from cpift.errors import UserError

HELD_OUT_SPLITS = SPLITS[1:]


@dataclass(frozen=True)
class SplitSource:
    """The data source of one split. Together with the task's config, it determines the token tables."""

    split: str
    location: tuple[DataFile, ...] | HubSource | DemoSource
    derived_splits: tuple[str, ...] = ()  # The held-out splits that are sampled from this source.
    is_shared_by_eval_splits: bool = False  # If True, validation and test each use half of this source.

    @property
    def output_splits(self) -> tuple[str, ...]:
        """All splits whose rows come from this source."""
        return (self.split, *self.derived_splits)

    @property
    def files(self) -> list[Path]:
        """The paths of the local files to read."""
        return list(dict.fromkeys(file.path for file in self.location)) if isinstance(self.location, tuple) else []


@dataclass(frozen=True)
class TaskSources:
    by_split: dict[str, SplitSource]
    skipped: dict[str, str]  # The reason why each matched file is not read, by file label.


def find_task_sources(task: TaskData) -> TaskSources:
    """Resolve the source of each split of `task`. Raise UserError if training and held-out sources overlap."""
    try:
        return _resolve_sources(task)
    except UserError as error:
        raise UserError(f"task {task.name!r}: {error}") from None


def _resolve_sources(task: TaskData) -> TaskSources:
    configured = task.get_sources()
    files_by_split, skipped = _assign_files_to_splits(
        task, {split: path for split, path in configured.items() if isinstance(path, str)}
    )
    sources = {split: SplitSource(split, tuple(split_files)) for split, split_files in files_by_split.items()}
    for split, location in configured.items():
        if isinstance(location, HubSource):
            sources[split] = SplitSource(split, location.model_copy(update={"split": location.split or split}))
        elif isinstance(location, DemoSource):
            sources[split] = SplitSource(split, location)
    identities = {split: _get_source_identities(source) for split, source in sources.items()}
    if "train" in sources:
        for split in HELD_OUT_SPLITS:
            if identities["train"] & identities.get(split, set()):
                raise UserError(
                    f"{configured.get(split, configured['train'])} is in both `train` and `{split}`. "
                    f"Remove `{split}` from the task, so that its rows are split off `train`"
                )
        sources["train"] = replace(
            sources["train"], derived_splits=tuple(s for s in HELD_OUT_SPLITS if s not in sources)
        )
    if identities.get("test") and identities["test"] == identities.get("validation"):
        sources |= {split: replace(sources[split], is_shared_by_eval_splits=True) for split in HELD_OUT_SPLITS}
    return TaskSources({split: sources[split] for split in SPLITS if split in sources}, skipped)


def _get_source_identities(source: SplitSource) -> set[object]:
    """Return keys that identify the data in `source`, to detect overlap.

    Demo sources have none, as their splits differ.
    """
    if isinstance(source.location, tuple):
        return {data_file.identity for data_file in source.location}
    return {source.location} if isinstance(source.location, HubSource) else set()


def _assign_files_to_splits(
    task: TaskData, patterns: dict[str, str]
) -> tuple[dict[str, list[DataFile]], dict[str, str]]:
    """Return the files of each split, and the reason for each skipped file.

    Each pattern keeps the files whose names do not indicate another split. Each remaining file goes to the split in its
    name, if that split has no configured source.
    """
    matches_by_split: dict[str, list[DataFile]] = {}
    skipped: dict[str, str] = {}
    for split, pattern in patterns.items():
        matches_by_split[split], skipped_files = discover_data_files(pattern)
        skipped |= skipped_files
    files_by_split = {
        split: _select_files_for_split(split, patterns[split], matched_files)
        for split, matched_files in matches_by_split.items()
    }
    if "train" in files_by_split:
        for split in (split for split in HELD_OUT_SPLITS if split in files_by_split):
            files_by_split["train"], files_by_split[split] = _resolve_split_overlap(
                files_by_split["train"], files_by_split[split], split
            )
    assigned_identities = {data_file.identity for split_files in files_by_split.values() for data_file in split_files}
    unconfigured_splits = (
        [] if task.evaluation_only else [split for split in HELD_OUT_SPLITS if split not in task.get_sources()]
    )
    for data_file in (data_file for matched_files in matches_by_split.values() for data_file in matched_files):
        if data_file.identity in assigned_identities:
            continue
        assigned_identities.add(data_file.identity)
        if data_file.inferred_split in unconfigured_splits:
            files_by_split.setdefault(data_file.inferred_split, []).append(data_file)
        else:
            skipped[data_file.label] = f"named for {data_file.inferred_split}, which this task does not take from there"
    assigned_labels = {data_file.label for split_files in files_by_split.values() for data_file in split_files}
    return files_by_split, {label: reason for label, reason in sorted(skipped.items()) if label not in assigned_labels}


def _select_files_for_split(split: str, pattern: str, matched_files: list[DataFile]) -> list[DataFile]:
    """Return the `matched_files` whose names indicate `split` or no split. Raise UserError if none is usable."""
    if split_files := [data_file for data_file in matched_files if data_file.inferred_split in (None, split)]:
        return split_files
    inferred_splits = {data_file.inferred_split for data_file in matched_files}
    # Validation and test files are interchangeable, and a pattern such as `test_*` selects its files explicitly.
    if len(inferred_splits) == 1 and (
        "train" not in (split, *inferred_splits) or inferred_splits == {infer_split_from_name(Path(pattern).name)}
    ):
        return matched_files
    raise UserError(
        f"{pattern} has no {split} file: {matched_files[0].label} "
        f"has the name of a {matched_files[0].inferred_split} file. "
        f"Set `{split}` to the path of a specific file"
        + ("" if split == "train" else f", or remove `{split}` from the task")
    )


def _resolve_split_overlap(
    train: list[DataFile], held_out: list[DataFile], split: str
) -> tuple[list[DataFile], list[DataFile]]:
    """Assign each file that is in both `train` and `held_out` to the split that selects it more specifically.

    Return the new training and held-out lists. Neither is left empty.
    """
    train_identities = {data_file.identity for data_file in train}
    split_files = [
        data_file
        for data_file in held_out
        if data_file.inferred_split == split or data_file.identity not in train_identities
    ] or held_out
    held_out_identities = {data_file.identity for data_file in split_files}
    return [data_file for data_file in train if data_file.identity not in held_out_identities] or train, split_files
