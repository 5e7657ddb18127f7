"""The `benchmarks` section of the config, and the user's files that define its tasks."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, Field, JsonValue
lazy import yaml

from cpift.config.section import Count, Positive, Section, Sweep, Text
from cpift.errors import UserError, summarize_error
from cpift.utils.files import find_files


class Benchmarks(Section):
    """The options of lm-evaluation-harness, under its own names."""

    tasks: Annotated[list[Text], Sweep, Field(min_length=1), AfterValidator(lambda names: sorted(set(names)))]
    limit: Count | Annotated[Positive, Field(lt=1)] | None = None
    include_path: Text | None = None
    num_fewshot: Annotated[int, Field(ge=0, strict=True)] | None = None
    apply_chat_template: bool = False
    confirm_run_unsafe_code: bool = False
    model_args: dict[str, JsonValue] = {}

    @property
    def include_directory(self) -> Path | None:
        return Path(self.include_path).expanduser() if self.include_path else None

    def find_task_files(self) -> list[Path]:
        """Return the files in `include_path`, and the local files that its task definitions refer to."""
        if not (directory := self.include_directory):
            return []
        if not directory.is_dir():
            raise UserError(f"config: benchmarks.include_path: no directory at {self.include_path!r}. Correct the path")
        files = {file for file in find_files(directory) if "__pycache__" not in file.parts}
        visited: set[Path] = set()
        for definition in sorted(file for file in files if file.suffix == ".yaml"):
            files.update(_find_referenced_files(definition, visited))
        return sorted(files)


def parse_benchmarks_shorthand(value: object) -> object:
    """Map a name or a list of names to the section with those `tasks`, and `false` or an empty list to None."""
    if value is False or value == []:
        return None
    return {"tasks": value} if isinstance(value, str | list) else value


def _find_referenced_files(definition: Path, visited: set[Path]) -> Iterator[Path]:
    """Yield the data files and included YAML files of the task `definition`, unless it is in `visited`."""
    if definition.resolve() in visited:
        return
    visited.add(definition.resolve())
    try:
        content = yaml.load(definition.read_bytes(), yaml.BaseLoader)  # BaseLoader reads `!function x` as a string.
    except yaml.YAMLError as error:  # The harness would skip the file, and report its task as unknown.
        raise UserError(
            f"config: benchmarks.include_path: {definition} is not valid YAML: {summarize_error(error)}. Correct it"
        ) from None
    for keys, value in _iterate_strings(content):
        if "include" in keys and (included := definition.parent / value).is_file():
            yield included
            yield from _find_referenced_files(included, visited)
        elif value and not {"dataset_path", "data_files", "data_dir"}.isdisjoint(keys):
            yield from find_files(value)


def _iterate_strings(node: Any, keys: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], str]]:
    """Yield each string in the parsed YAML `node`, with the mapping keys that lead to it."""
    if isinstance(node, dict):
        for key, child in node.items():
            yield from _iterate_strings(child, (*keys, key))
    elif isinstance(node, list):
        for child in node:
            yield from _iterate_strings(child, keys)
    elif isinstance(node, str):
        yield keys, node
