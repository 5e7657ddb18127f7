"""Read the finished run that `extends` names, and inherit its model and tasks."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cpift.errors import UserError
from cpift.utils.files import read_json

# These keys determine the token ids and tensor names in the extended run's data and cores, so they cannot change.
_MODEL_KEYS = ("model", "revision", "chat_template", "trust_remote_code")
DATA_SNAPSHOT_DIRECTORY = ".cpift/finished-data"
SUPERSEDED_DIRECTORY = ".superseded"  # cannot collide with a task name, which never starts with a dot


def get_snapshot_directory(output_directory: Path) -> Path:
    """Return the directory for a snapshot of the data tables of the run that `run.json` describes."""
    digest = hashlib.sha256((output_directory / "run.json").read_bytes()).hexdigest()
    return output_directory / DATA_SNAPSHOT_DIRECTORY / digest[:16]


def find_finished_data(output_directory: Path) -> Path:
    """Return the directory whose `data/` holds the tables that the last finished run used.

    That is `output_directory`, unless an unfinished later run (such as `check`) has prepared the data again.
    """
    snapshot = get_snapshot_directory(output_directory)
    return snapshot if snapshot.exists() else output_directory


def load_extended_config(run_directory: str) -> dict[str, Any]:
    """Return the model keys and the tasks from the `run.json` in `run_directory`."""
    run_file = Path(run_directory).expanduser() / "run.json"
    try:
        config = read_json(run_file)["config"]
        return {key: config[key] for key in (*_MODEL_KEYS, "tasks")}
    except OSError, ValueError, KeyError, TypeError:
        raise UserError(
            f"config: extends: {run_directory} is not a finished run's output, as {run_file} does not load. "
            "Correct the path, or finish that run"
        ) from None


def inherit_extended_config(raw_config: Mapping[str, Any]) -> dict[str, Any]:
    """Return `raw_config` with the extended run's model keys and tasks added.

    `raw_config` may repeat those values, so that a user can start from a copy of the extended run's config.
    """
    extended_config, listed_tasks = load_extended_config(raw_config["extends"]), raw_config.get("tasks", [])
    for key in _MODEL_KEYS:
        if raw_config.get(key, extended_config[key]) != extended_config[key]:
            raise UserError(f"config: {key}: the run that this extends has {extended_config[key]!r}. Remove the key")
    unlisted_tasks = [
        task for task in extended_config["tasks"] if task["name"] not in map(_get_task_name, listed_tasks)
    ]
    dropped = list(map(str, raw_config["drop"])) if isinstance(raw_config.get("drop"), list) else []
    tasks = [task for task in (*listed_tasks, *unlisted_tasks) if _get_task_name(task) not in dropped]
    return {**raw_config, **{key: extended_config[key] for key in _MODEL_KEYS}, "tasks": tasks}


def _get_task_name(task: object) -> str | None:
    return str(task.get("name")) if isinstance(task, Mapping) else None
