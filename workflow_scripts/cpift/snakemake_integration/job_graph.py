"""The graph of jobs, resolved from the inputs and outputs that the rules declare."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from cpift.cache.job_spec import NamedPaths, flatten_paths
from cpift.cache.output_links import get_link_directory
from cpift.config import Config
from cpift.config.job_config import JobConfig
from cpift.snakemake_integration.internals import SnakemakeInternals

JobConfigFactory = Callable[..., JobConfig]  # takes the run's Config, and the job's wildcards as keywords

_NON_RESULT_FILES = "job_spec", "preflight_marker"  # the inputs and outputs that are not passed to steps
_PREFIX_WILDCARDS = "repeat", "branch"  # the directory prefixes of a seed and of a variant


@dataclass(eq=False)
class Job:
    rule: str
    wildcards: dict[str, str]
    inputs: NamedPaths
    outputs: NamedPaths
    config_factory: Callable[[], JobConfig]

    @cached_property
    def config(self) -> JobConfig:
        return self.config_factory()

    @property
    def _name_parts(self) -> list[str]:
        wildcards = sorted(self.wildcards.items(), reverse=True)
        return [self.rule, *(value for name, value in wildcards if name not in _PREFIX_WILDCARDS)]

    @property
    def name(self) -> str:
        """The identifier in log paths and metadata, such as `probe-math` or `sweeps/percent-1/overlap`."""
        return "".join(self.wildcards.get(name, "") for name in _PREFIX_WILDCARDS) + "-".join(self._name_parts)

    @property
    def title(self) -> str:
        """The name shown in the terminal, such as `probe math` or `overlap (percent-1)`."""
        seed, variant = (Path(self.wildcards.get(name, "")).name for name in _PREFIX_WILDCARDS)
        qualifiers = [f"({qualifier})" for qualifier in (seed and f"seed {seed}", variant) if qualifier]
        return " ".join([*self._name_parts, *qualifiers])


class JobGraph:
    """Resolves jobs on demand. Result paths are relative to the output directory."""

    def __init__(self, config: Config, internals: SnakemakeInternals) -> None:
        self._config, self._internals = config, internals
        self._link_directory = get_link_directory(config.output_directory)
        self.config_factories: dict[str, JobConfigFactory] = {}  # by rule
        self._jobs: dict[tuple[str, frozenset[tuple[str, str]]], Job] = {}
        self._producers: dict[str, Job] = {}

    def find_job(self, rule: str, wildcards: Mapping[str, str]) -> Job:
        values = dict(wildcards.items())
        key = rule, frozenset(values.items())
        if key not in self._jobs:
            proxy = getattr(self._internals.rules, rule)
            inputs, outputs = (self._resolve_paths(files, values) for files in (proxy.input, proxy.output))
            config = self._config.select_seed(values.get("repeat", ""))
            keywords = {name: value for name, value in values.items() if name != "repeat"}
            config_factory = partial(self.config_factories[rule], config, **keywords)
            self._jobs[key] = Job(rule, values, inputs, outputs, config_factory)
        return self._jobs[key]

    def has_producer(self, result_path: str) -> bool:
        """Return whether any rule outputs `result_path` under the current config."""
        return self._internals.find_producer(str(self._link_directory / result_path)) is not None

    def get_producer(self, result_path: str) -> Job:
        """Return the job that outputs `result_path`."""
        if result_path not in self._producers:
            if not (producer := self._internals.find_producer(str(self._link_directory / result_path))):
                raise LookupError(f"no rule outputs {result_path} under this config; request another target")
            self._producers[result_path] = self.find_job(*producer)
        return self._producers[result_path]

    def get_dependencies(self, job: Job) -> list[Job]:
        """Return the jobs that output the inputs of `job`."""
        return list(dict.fromkeys(map(self.get_producer, flatten_paths(job.inputs))))

    def get_transitive_dependencies(self, result_path: str) -> list[Job]:
        """Return the job that outputs `result_path` and all jobs upstream of it, in topological order."""
        visited: dict[Job, None] = {}

        def visit_job(job: Job) -> None:
            if job not in visited:
                for dependency in self.get_dependencies(job):
                    visit_job(dependency)
                visited[job] = None

        visit_job(self.get_producer(result_path))
        return list(visited)

    def _resolve_paths(self, files: Any, wildcards: dict[str, str]) -> NamedPaths:
        """Convert a rule's `input` or `output` to result paths, by calling input functions and filling wildcards."""

        def resolve_entry(entry: Any) -> Any:
            if callable(entry):
                return resolve_entry(entry(SimpleNamespace(**wildcards)))
            if isinstance(entry, str):
                return str(Path(str(entry).format(**wildcards)).relative_to(self._link_directory))
            return list(_flatten_entries(map(resolve_entry, entry)))

        named_paths = {name: resolve_entry(entry) for name, entry in files.items() if name not in _NON_RESULT_FILES}
        return {name: paths for name, paths in named_paths.items() if paths}


def _flatten_entries(entries: Iterator[str | list[str]]) -> Iterator[str]:
    for entry in entries:
        yield from [entry] if isinstance(entry, str) else entry
