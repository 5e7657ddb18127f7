"""Explains why a job must run, by comparing its cache key with the metadata of its existing outputs."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from cpift.cache.job_spec import JobSpec, flatten_paths
from cpift.cache.managed_paths import read_managed_paths
from cpift.cache.metadata import CacheKey, HashedPath, OutputMetadata
from cpift.migrations import is_legacy_result


class RerunReason(NamedTuple):
    text: str
    is_first_run: bool = False  # True if the job has no previous outputs.


def find_rerun_reasons(job_spec: JobSpec, are_dependencies_current: bool) -> list[RerunReason]:
    """Return the reasons to run this job, excluding those of its dependencies. The list is empty if it is current.

    Input hashes are compared only if `are_dependencies_current`, which means that no dependency will run.
    """
    output_directory, paths = Path(job_spec.root), flatten_paths(job_spec.outputs)
    if job_spec.forced:
        return [RerunReason(f"{job_spec.rule} is forced")]
    metadata_by_path = {
        path: metadata for path in paths if (metadata := OutputMetadata.load_if_exists(output_directory, path))
    }
    existing_paths = (path for path in paths if path not in metadata_by_path and (output_directory / path).exists())
    if any(is_legacy_result(output_directory, path, read_managed_paths(output_directory)) for path in existing_paths):
        return [RerunReason("an earlier cpift release wrote the results without a cache key")]
    if not metadata_by_path:
        return [
            RerunReason(
                f"{output_directory / paths[0]} is new" if paths else "it is a requested target", is_first_run=True
            )
        ]

    current = CacheKey.from_job_spec(job_spec)
    messages = [
        text for metadata in metadata_by_path.values() for text in _describe_key_changes(metadata.identity, current)
    ]
    messages = messages or [f"{output_directory / path} is new" for path in paths if path not in metadata_by_path]
    messages = messages or [
        integrity_error
        for path, metadata in metadata_by_path.items()
        if (integrity_error := metadata.find_integrity_error(output_directory / path))
    ]
    if are_dependencies_current and not messages:
        previous_inputs = (metadata.identity.inputs for metadata in metadata_by_path.values())
        messages = [
            text
            for inputs in previous_inputs
            for text in _describe_file_changes(inputs, current.inputs, output_directory)
        ]
    return [RerunReason(text) for text in dict.fromkeys(messages)]


def _describe_key_changes(previous: CacheKey, current: CacheKey) -> Iterator[str]:
    """Yield a message for each change to the rule, its version, the settings or the user's files."""
    if previous.rule != current.rule:
        yield f"the rule {current.rule} replaces {previous.rule}"
        return
    if previous.version != current.version:
        yield f"this release of cpift changes what {current.rule} writes"
    settings = json.loads(json.dumps(current.settings))  # Convert to the types that stored metadata has.
    for key in dict.fromkeys([*settings, *previous.settings]):
        if previous.settings.get(key) != settings.get(key):
            yield _describe_setting_change(key, previous.settings.get(key), settings.get(key))
    if previous.named_user_files != current.named_user_files:
        yield from _describe_file_changes(previous.user_files, current.user_files, Path()) or [
            "the order of its files changed"
        ]


def _describe_setting_change(key: str, previous: Any, current: Any) -> str:
    if (
        isinstance(previous, list)
        and isinstance(current, list)
        and all(isinstance(item, str) for item in previous + current)
    ):
        edits = [f"{item} added" for item in current if item not in previous]
        edits += [f"{item} removed" for item in previous if item not in current]
        if edits:
            return f"{key}: {', '.join(edits)}"
    return f"{key} {_format_truncated_value(previous)} → {_format_truncated_value(current)}"


def _format_truncated_value(value: Any) -> str:
    if value is None:
        return "unset"
    text = json.dumps(value, ensure_ascii=False) if not isinstance(value, float) else f"{value:.10g}"
    text = value if isinstance(value, str) and value.isidentifier() else text
    return text if len(text) <= 60 else f"{text[:59]}…"


def _describe_file_changes(
    previous: Mapping[str, list[HashedPath]], current: Mapping[str, list[HashedPath]], output_directory: Path
) -> list[str]:
    """Return a message for each file that was changed, added or removed."""
    messages = []
    for role in dict.fromkeys([*current, *previous]):
        previous_hashes, current_hashes = (dict(files.get(role, ())) for files in (previous, current))
        messages += [
            f"{output_directory / path} changed"
            for path in current_hashes
            if path in previous_hashes and previous_hashes[path] != current_hashes[path]
        ]
        messages += [
            f"{output_directory / path} is a new input" for path in current_hashes if path not in previous_hashes
        ]
        messages += [
            f"{output_directory / path} is no longer an input" for path in previous_hashes if path not in current_hashes
        ]
    return messages
