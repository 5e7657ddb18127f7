"""Access to the attributes of Snakemake's `workflow` object that have no equivalent in the Snakefile language.

These attributes are undocumented, so pyproject.toml allows only the Snakemake release that the tests run on.

A rule has two names. Its *declared name* is the one in rules/*.smk, which job names and cache keys use. Its *workflow
name* is the one that Snakemake uses, and differs after `use rule * from cpift as cpift_*`. Methods take and return
declared names.
"""

import copy
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from snakemake.dag import DAG
from snakemake.iocontainers import Wildcards
from snakemake.persistence import PersistenceBase
from snakemake.settings.types import DeploymentMethod

_DEFAULT_RATE_LIMIT = 100, 1  # 100 jobs per second

Hook = Callable[[], None]


class SnakemakeInternals:
    """Snakemake's state, as seen by one instance of cpift: the main workflow, or one `module` of it."""

    def __init__(self, workflow: Any, rules: Any) -> None:
        self._workflow, self.rules = workflow, rules
        self.module_name = ".".join(_list_module_names(workflow.modifier))  # empty outside a module
        self.declared_names: dict[str, str] = {}  # by workflow name; omits the rules that `use rule` excludes
        self._all_declared_names: list[str] = []

    # Settings of this invocation

    @property
    def is_main_process(self) -> bool:
        """False in a cluster job, where Snakemake reads the Snakefile again to run only that job."""
        return bool(self._workflow.is_main_process)

    @property
    def is_dry_run(self) -> bool:
        return bool(self._workflow.dryrun)

    @property
    def on_cluster(self) -> bool:
        return bool(self._workflow.remote_exec or self._workflow.non_local_exec)

    @property
    def uses_conda(self) -> bool:
        return DeploymentMethod.CONDA in self._workflow.deployment_settings.deployment_method

    @property
    def cpu_count(self) -> int:
        return self._workflow.resource_settings.cores or 1

    @property
    def requested_targets(self) -> list[str]:
        """The paths and workflow names of rules on the command line."""
        return sorted(map(str, self._workflow.dag_settings.targets))

    @property
    def executor(self) -> Any:
        return self._workflow.scheduler._executor

    @property
    def executor_settings(self) -> object:
        return self._workflow.executor_settings

    def get_group_size(self, group: str) -> int:
        """Return the number of unconnected jobs of `group` that `--group-components` puts in one allocation."""
        return int(self._workflow.group_settings.group_components.get(group, 1))

    def is_forced(self, rule: str, output_paths: Iterable[Path]) -> bool:
        """Return whether `--force`, `--forcerun` or `--forceall` selects the job of `rule` that has `output_paths`."""
        settings = self._workflow.dag_settings
        forced = map(os.path.normpath, (*settings.forcerun, *(settings.targets if settings.forcetargets else ())))
        job_targets = {self._get_effective_rule_name(rule), *map(os.path.normpath, output_paths)}
        return settings.forceall or not job_targets.isdisjoint(forced)

    # Setup, while the Snakefile is being read

    def register_rule(self, rule: str) -> None:
        """Record that `rule` runs a cpift step, and look up its workflow name."""
        self._all_declared_names.append(rule)
        if workflow_name := self._workflow.modifier.avail_rulename(rule):
            self.declared_names[workflow_name] = rule

    def apply_module_prefix(self, directory: str) -> str:
        """Return `directory` as modified by the `prefix` or `replace_prefix` of the enclosing modules."""
        modified = self._workflow.modifier.path_modifier.replace_prefix(f"{directory}/")
        return directory if modified == f"{directory}/" else os.path.normpath(modified)

    def exempt_from_module_prefix(self, *directories: Path) -> None:
        """Stop the enclosing modules from adding their prefix to the paths in `directories`."""
        original = self._workflow.modifier.path_modifier
        exempt_prefixes = tuple(f"{directory}/" for directory in directories)

        def replace_prefix(path: str, directive: str | None = None) -> Any:
            return path if path.startswith(exempt_prefixes) else original.replace_prefix(path, directive)

        self._workflow.modifier.path_modifier = copy.copy(original)
        self._workflow.modifier.path_modifier.replace_prefix = replace_prefix

    def add_hooks(self, on_load: Hook, on_start: Hook, on_success: Hook, on_error: Hook) -> None:
        """Call `on_load` once all rules are defined, and each other hook before the user's handler for that event.

        The `onstart`, `onsuccess` and `onerror` directives cannot do this: Snakemake ignores them in a module, and
        keeps only the last of each kind elsewhere.
        """
        workflow, prepare_dag = self._workflow, self._workflow._prepare_dag

        def prepare_dag_with_hooks(*arguments: Any, **options: Any) -> Any:
            workflow._prepare_dag = prepare_dag  # The hooks must be added only once.
            on_load()
            workflow._onstart = _prepend_hook(on_start, workflow._onstart)
            workflow._onsuccess = _prepend_hook(on_success, workflow._onsuccess)
            workflow._onerror = _prepend_hook(on_error, workflow._onerror)
            return prepare_dag(*arguments, **options)

        workflow._prepare_dag = prepare_dag_with_hooks

    def label_dag_nodes_with_wildcards(self) -> None:
        """Make `--dag` show each non-empty wildcard of cpift's jobs. By default it omits those of upstream jobs."""
        get_default_labels = DAG.new_wildcards

        def get_labels(dag: Any, job: Any) -> Any:
            if job.rule.name not in self.declared_names:
                return get_default_labels(dag, job)
            return {(name, value) for name, value in job.wildcards.items() if value}

        DAG.new_wildcards = get_labels

    def disable_code_rerun_trigger(self) -> None:
        """Stop a changed `shell` text from rerunning cpift's jobs. A step's `version` signals changed results."""
        has_code_changed = PersistenceBase._code_changed

        def has_user_code_changed(persistence: Any, job: Any, file: Any = None) -> bool:
            return job.rule.name not in self.declared_names and has_code_changed(persistence, job, file)

        PersistenceBase._code_changed = has_user_code_changed

    # Rules and jobs

    def _get_effective_rule_name(self, rule: str) -> str | None:
        return next((name for name, declared_name in self.declared_names.items() if declared_name == rule), None)

    def rename_rule_dependencies(self) -> None:
        """Make each `rules.NAME.output` input refer to its producer by workflow name.

        In a rule that `use rule ... with:` modifies, Snakemake records the declared name, and then cannot find it.
        """
        for rule in map(self._workflow.get_rule, self.declared_names):
            for path, producer in rule.dependencies.items():
                rule.dependencies[path] = self._get_effective_rule_name(producer) or producer

    def get_rule_files(self) -> dict[str, Path]:
        """Return the file that defines each of cpift's step rules, keyed by the rule's name in the workflow."""
        return {name: Path(str(self._workflow.get_rule(name).snakefile)) for name in self.declared_names}

    def list_commandless_rules(self) -> list[str]:
        """Return the workflow names of all rules that only collect inputs, such as `all`."""
        return [rule.name for rule in self._workflow.rules if rule.norun]

    def list_submitted_rules(self) -> dict[str, set[str]]:
        """Return the rules whose jobs are submitted to the cluster, each with the names of its resources."""
        rules = (
            rule for rule in map(self._workflow.get_rule, self.declared_names) if not self._workflow.is_local(rule)
        )
        return {self.declared_names[rule.name]: set(rule.resources.keys()) for rule in rules}

    def list_overridden_resources(self, rule: str) -> set[str]:
        """Return the names of the resources that `--set-resources` sets for `rule`."""
        overrides = self._workflow.resource_settings._parsed_overwrite_resources
        return set(overrides.get(self._get_effective_rule_name(rule), {}).keys())

    def evaluate_resource(self, rule: str, name: str) -> Any:
        """Return the value of resource `name` on the first attempt, or None if it is unset or varies between jobs."""
        workflow, workflow_name = self._workflow, self._get_effective_rule_name(rule)
        resources = workflow.get_rule(workflow_name).resources
        options = {"input": [], "attempt": 1, "threads": 1, "rulename": workflow_name, "async_run": workflow.async_run}
        try:
            return resources.get(name).evaluate(Wildcards(), **options).value
        except Exception:  # A user's callback that reads a wildcard or an input can raise any error without them.
            return None

    def find_producer(self, path: str) -> tuple[str, dict[str, str]] | None:
        """Return the rule that outputs `path` under the current config, and the job's wildcards; None if none does."""
        for name in self._all_declared_names:
            if (rule := getattr(self.rules, name).rule).is_producer(path):
                return name, rule.get_wildcards(path)
        return None

    def list_scheduled_jobs(self) -> list[tuple[str, dict[str, str]]]:
        """Return the rule and wildcards of each cpift job that Snakemake runs, after `--until` and `--omit-from`."""
        jobs = self._workflow.dag.needrun_jobs(exclude_finished=False) if self._workflow.dag else ()
        return [(rule, job.wildcards_dict) for job in jobs if (rule := self.declared_names.get(job.rule.name))]

    # Scheduling

    def set_resource_limit(self, resource: str, amount: int) -> None:
        """Limit the total use of `resource` to `amount`, unless `--resources` has already set a limit."""
        if resource not in self._workflow.global_resources:
            self._workflow.register_resource(resource, amount)

    def drop_default_rate_limit(self) -> None:
        """Disable Snakemake's default job rate limiter.

        No run reaches the limit, but the limiter starts a timer per finished job, which reschedules all waiting jobs.
        """
        scheduler = self._workflow.scheduler
        if (limiter := scheduler.job_rate_limiter) and (limiter.max_jobs, limiter.timespan) == _DEFAULT_RATE_LIMIT:
            scheduler.job_rate_limiter = None

    def set_submitted_config(self, config_file: Path) -> None:
        """Pass `config_file` to cluster jobs in place of the user's config files."""
        self._workflow.config_settings.configfiles = [config_file.absolute()]

    def export_to_jobs(self, variable: str, value: str) -> None:
        """Set an environment variable in this process and in its cluster jobs."""
        os.environ[variable] = value
        self._workflow.register_envvars(variable)


def _list_module_names(modifier: Any) -> list[str]:
    """Return the names of the modules that enclose the file being read, outermost first."""
    return [*_list_module_names(modifier.parent_modifier), modifier.namespace] if modifier.parent_modifier else []


def _prepend_hook(hook: Hook, handler: Callable[[Any], None]) -> Callable[[Any], None]:
    """Return a Snakemake event handler that calls `hook` and then `handler`."""

    def call_both(log: Any) -> None:
        hook()
        handler(log)

    return call_both
