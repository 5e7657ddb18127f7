"""Protects the output directory from concurrent runs, and unrelated results and user files from being replaced."""

import os
import re
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import count
from pathlib import Path
from typing import Any, Protocol

from filelock import FileLock, Timeout

from cpift.cache.job_spec import NamedPaths, flatten_paths
from cpift.cache.managed_paths import (
    MANAGED_PATHS_FILE,
    check_path_is_managed,
    is_replaceable,
    list_job_log_paths,
    read_managed_paths,
)
from cpift.cache.metadata import METADATA_DIRECTORY, OutputMetadata
from cpift.config import Config
from cpift.config.extension import load_extended_config
from cpift.errors import UserError
from cpift.migrations import is_legacy_result
from cpift.utils.files import read_json, to_json, write_atomically

_LAST_RUN_FILE = ".cpift/started.json"
_MODEL_DIRECTORY_PATTERNS = ("final", "fused", "backbone", "probes/*", "baselines/*")
_FIRST_JOB_NAMES = "import_model", "import_run"


class PlannedJob(Protocol):
    """The attributes of a job in the DAG that determine which paths it writes."""

    @property
    def name(self) -> str: ...

    @property
    def outputs(self) -> NamedPaths: ...


class OutputDirectoryGuard:
    def __init__(self, config: Config) -> None:
        self._config, self._output_directory = config, config.output_directory
        if self._output_directory.exists() and not self._output_directory.is_dir():
            raise UserError(f"config: output: {self._output_directory} is a file. Set `output` to a directory")
        self._lock = FileLock(self._output_directory / ".cpift/run.lock")
        self._managed_paths, self._last_run_at_startup = (
            read_managed_paths(self._output_directory),
            self._read_last_run(),
        )
        self._source_paths = {
            key: os.path.realpath(os.path.expanduser(path)) for key, path in _get_source_paths(config).items()
        }
        has_run = any(
            (self._output_directory / path).exists() for job in _FIRST_JOB_NAMES for path in list_job_log_paths(job)
        )
        self._has_lost_metadata = has_run and not (
            self._managed_paths and (self._output_directory / METADATA_DIRECTORY).exists()
        )

    def _read_last_run(self) -> dict[str, Any] | None:
        """Return the model and tasks of the last run that started, or None if that file is missing or damaged."""
        try:
            last_run = read_json(self._output_directory / _LAST_RUN_FILE)
        except FileNotFoundError, NotADirectoryError, ValueError:
            return None
        return last_run if isinstance(last_run, dict) and last_run.keys() >= {"model", "tasks"} else None

    def _read_finished_config(self) -> dict[str, Any] | None:
        """Return the model and tasks in `run.json`, or None if cpift did not write a readable one."""
        if OutputMetadata.load_if_exists(self._output_directory, "run.json") or is_legacy_result(
            self._output_directory, "run.json", self._managed_paths
        ):
            with suppress(UserError):
                return load_extended_config(str(self._output_directory))
        return None

    def check_previous_run_is_related(self) -> None:
        """Raise UserError if the directory holds models from a run with another base model or no task in common."""
        config = self._config
        if config.overwrite or not any(
            any(self._output_directory.glob(f"{directory}/config.json")) for directory in _MODEL_DIRECTORY_PATTERNS
        ):
            return
        last_run = self._last_run_at_startup or self._read_finished_config()
        if last_run is None:
            return
        current_run = self._get_model_and_task_sources()
        if _get_casefolded_model_basename(last_run["model"]) != _get_casefolded_model_basename(config.model):
            difference = f"of the model {last_run['model']}"
        elif _get_task_identifiers(last_run["tasks"]).isdisjoint(_get_task_identifiers(current_run["tasks"])):
            difference = f"on other tasks ({', '.join(task['name'] for task in last_run['tasks'])})"
        else:
            return
        raise UserError(
            f"config: output: {self._output_directory} holds the results of a run {difference}. "
            "Choose another `output` or, to replace them, add `--config overwrite=true`"
        )

    def _get_model_and_task_sources(self) -> dict[str, Any]:
        """Return the model and the tasks' names and sources, which identify related runs."""
        return self._config.model_dump(include={"model": True, "tasks": {"__all__": {"name", "train"}}})

    def check_job_paths(self, job: PlannedJob) -> None:
        """Raise UserError if a path that `job` writes overlaps a source path or a file that cpift did not write."""
        for path in (*flatten_paths(job.outputs), *_list_log_paths(job)):
            output_path = os.path.realpath(self._output_directory / path)
            for key, source_path in self._source_paths.items():
                if f"{source_path}/".startswith(f"{output_path}/"):
                    raise UserError(
                        f"config: {key}: the path is inside {output_path}, which this run replaces. "
                        "Choose another `output`"
                    )
                if output_path.startswith(f"{source_path}/") or _matches_glob(source_path, output_path):
                    raise UserError(
                        f"config: {key}: the path includes this run's output {output_path}. Choose another `output`"
                    )
        if self._has_lost_metadata:
            paths = *flatten_paths(job.outputs), *_list_log_paths(job)
            if not self._config.overwrite and (unknown_path := next(filter(self._is_unknown, paths), None)):
                raise UserError(
                    f"config: output: {self._output_directory / '.cpift'} is missing or damaged, so cpift cannot tell "
                    f"whether it wrote {self._output_directory / unknown_path}. Restore that directory, choose another "
                    f"`output`, or add `--config overwrite=true` to move such files to {self._find_backup_directory()} "
                    "and rebuild them"
                )
            return
        for path in flatten_paths(job.outputs):
            check_path_is_managed(self._output_directory, path)
        for path in _list_log_paths(job):
            if path not in self._managed_paths and os.path.lexists(self._output_directory / path):
                raise UserError(
                    f"config: output: {self._output_directory / path} was not made by cpift and would be replaced. "
                    "Move it, or choose another `output`"
                )

    def _is_unknown(self, path: str) -> bool:
        """Return whether `path` exists and no metadata shows that cpift wrote it."""
        return path not in self._managed_paths and not is_replaceable(self._output_directory, path)

    def is_result_used_as_source(self, path: str) -> bool:
        """Return whether the config reads a model or data from the result at `path`."""
        result = os.path.realpath(self._output_directory / path)
        return any(
            Path(source).is_relative_to(result) or Path(result).is_relative_to(source) or _matches_glob(source, result)
            for source in self._source_paths.values()
        )

    def _find_backup_directory(self) -> Path:
        return next(
            path for number in count(1) if not os.path.lexists(path := self._output_directory / f"backup-{number}")
        )

    def back_up_unknown_results(self, result_pattern: str, rules: Iterable[str]) -> Path | None:
        """If `overwrite` is set, move the results and logs without metadata to a new directory, and return it.

        `result_pattern` is a regular expression for the paths of results. Return None if nothing was moved.
        """
        if not (self._has_lost_metadata and self._config.overwrite):
            return None
        job_pattern = rf"(?:.+/)?(?:{'|'.join(rules)})(?:-.+)?"
        pattern = re.compile(rf"{result_pattern}|logs/{job_pattern}\.log|timings/{job_pattern}\.tsv")
        backup = self._find_backup_directory()
        for directory, subdirectories, files in self._output_directory.walk():
            for name in (*subdirectories, *files):
                path = str((directory / name).relative_to(self._output_directory))
                if pattern.fullmatch(path) and self._is_unknown(path) and not self.is_result_used_as_source(path):
                    (backup / path).parent.mkdir(parents=True, exist_ok=True)
                    shutil.move(directory / name, backup / path)
        return backup if backup.exists() else None

    def acquire_lock(self) -> None:
        """Lock the output directory until this process exits. Raise UserError if another run holds the lock."""
        (self._output_directory / ".cpift").mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire(timeout=0)
        except Timeout:
            raise UserError(
                f"another run is writing to {self._output_directory}. Wait for it, or choose another `output`"
            ) from None
        if self._read_last_run() != self._last_run_at_startup:
            raise UserError(f"another run wrote to {self._output_directory} while this one was starting. Run again")

    def record_start(self, invocation: str, jobs: Iterable[PlannedJob]) -> None:
        """Store this run's model and tasks, and add the logs and timing tables of `jobs` to the managed paths."""
        write_atomically(
            self._output_directory / _LAST_RUN_FILE,
            to_json(self._get_model_and_task_sources() | {"invocation": invocation}),
        )
        managed_paths = read_managed_paths(self._output_directory).union(*map(_list_log_paths, jobs))
        write_atomically(self._output_directory / MANAGED_PATHS_FILE, to_json(sorted(managed_paths)))


def _list_log_paths(job: PlannedJob) -> list[str]:
    return list_job_log_paths(job.name)


def _get_source_paths(config: Config) -> dict[str, str]:
    """Return the model, template, benchmark and data paths that `config` reads, by config key."""
    paths = {"model": config.model} | {f"compare[{n}].model": other.model for n, other in enumerate(config.compare)}
    if config.chat_template and os.path.isfile(os.path.expanduser(config.chat_template)):
        paths["chat_template"] = config.chat_template
    if config.benchmarks and config.benchmarks.include_path:
        paths["benchmarks.include_path"] = config.benchmarks.include_path
    for task in config.tasks:
        task_paths = {**task.get_sources(), "checkpoint": task.checkpoint}
        paths |= {
            f"{config.get_task_key(task.name)}.{key}": path for key, path in task_paths.items() if isinstance(path, str)
        }
    return paths


def _matches_glob(pattern: str, path: str) -> bool:
    """Return whether the glob `pattern` matches `path` or one of its parent directories."""
    # In fnmatch, unlike glob, * also matches a slash, so shorten `path` to the depth of `pattern`.
    path_prefix = path if "**" in pattern else "/".join(path.split("/")[: pattern.count("/") + 1])
    return any(character in pattern for character in "*?[") and fnmatchcase(path_prefix, pattern)


def _get_casefolded_model_basename(model: str) -> str:
    """Return the name of `model` without its directory or Hub owner, so that a moved or downloaded model matches."""
    return Path(model).name.casefold()


def _get_task_identifiers(tasks: Iterable[Mapping[str, Any]]) -> set[str]:
    """Return the names and training sources of `tasks`, so that a renamed task still matches by its source."""
    return {to_json([key, task[key]]) for task in tasks for key in ("name", "train") if task[key]}
