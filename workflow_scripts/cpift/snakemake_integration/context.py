"""The state of one instance of cpift in a Snakemake invocation, and the methods that the rule files call."""

import atexit
import gc
import os
import re
import sys
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import cpift
from cpift.cache.commit import finish_interrupted_commits
from cpift.cache.extension import find_tasks_to_retrain
from cpift.cache.finished_run import check_extended_run_is_finished, remove_unused_snapshot, snapshot_finished_data
from cpift.cache.job_spec import flatten_paths, get_time_limit_marker
from cpift.cache.metadata import list_recorded_results
from cpift.cache.obsolete_outputs import is_valid_optional_result, remove_results
from cpift.cache.output_directory import OutputDirectoryGuard
from cpift.cache.output_links import get_link_directory, sync_result_links
from cpift.config import Config, parse_config
from cpift.config.evaluation_job import JUDGE_URL_VARIABLE
from cpift.errors import UserError, describe_full_disk_error
from cpift.execution.fork_server import enable_fork_servers
from cpift.execution.launcher import ERRORS_FILE
from cpift.resources.gpu_devices import list_visible_gpus
from cpift.resources.hardware import detect_hardware, get_host_memory_bytes
from cpift.resources.workload import Hardware, Workload
from cpift.snakemake_integration import messages
from cpift.snakemake_integration.internals import SnakemakeInternals
from cpift.snakemake_integration.job_graph import Job, JobConfigFactory, JobGraph
from cpift.snakemake_integration.rerun_planner import RerunPlanner
from cpift.snakemake_integration.rule_limits import find_rule_limits
from cpift.snakemake_integration.rule_resources import GROUP_SLOT, TRAINING_JOBS, RuleResources
from cpift.snakemake_integration.signals import install_stop_handlers
from cpift.snakemake_integration.slurm_plugin import ResumingExecutor, patch_slurm_plugins
from cpift.snakemake_integration.submitted_config import SubmittedConfig
from cpift.utils.files import remove_path

COMPARISON_SUMMARY = "compared/summary.txt"


def get_workflow_context(snakemake_config: Mapping[str, Any], workflow: Any, rules: Any) -> WorkflowContext:
    """Return the context of the main workflow or module that Snakemake is reading, and create it on the first call.

    Snakemake reads a module once per `use rule` statement. All reads of one module get the same `rules` object.
    """
    contexts: list[WorkflowContext] = vars(workflow).setdefault("cpift_contexts", [])
    context = next((context for context in contexts if context.internals.rules is rules), None)
    if context is None:
        context = WorkflowContext(snakemake_config, SnakemakeInternals(workflow, rules), contexts)
        contexts.append(context)
    output_directory = context.config.output_directory  # already includes the module's prefix
    context.internals.exempt_from_module_prefix(output_directory, get_link_directory(output_directory))
    return context


class WorkflowContext:
    def __init__(
        self, snakemake_config: Mapping[str, Any], internals: SnakemakeInternals, siblings: Sequence[WorkflowContext]
    ) -> None:
        """Parse the config and register the hooks. `siblings` are the other instances of cpift in this workflow."""
        self.internals, self._start_time = internals, time.time()
        self._has_started, self._should_print_reruns = False, True
        self._result_patterns: set[str] = set()
        patch_slurm_plugins()
        with self.exit_on_user_error():
            self._submitted = SubmittedConfig.load(snakemake_config, internals)
            self._invocation_id = self._submitted.invocation_id if self._submitted else uuid.uuid4().hex[:12]
            self._raw_config = self._submitted.raw_config if self._submitted else self._resolve_config(snakemake_config)
            self.config = parse_config(self._raw_config)
            self._output_directory = self.config.output_directory
            self.job_graph = JobGraph(self.config, internals)
            self.rule_resources = RuleResources(self.config, internals, self.job_graph, lambda: self.hardware)
            self._planner = RerunPlanner(
                self._output_directory, self._invocation_id, internals, self.job_graph, self._check_job_paths
            )
            if internals.is_main_process:
                for sibling in siblings:
                    self._check_compatible_with(sibling)
                if self.config.extends:
                    check_extended_run_is_finished(self.config)
                self._open_output_directory()
                internals.set_resource_limit(GROUP_SLOT, 1)
                internals.add_hooks(self._on_load, self._on_start, self._on_success, self._on_error)
                internals.disable_code_rerun_trigger()
                internals.label_dag_nodes_with_wildcards()

    def _resolve_config(self, snakemake_config: Mapping[str, Any]) -> dict[str, Any]:
        """Return the raw config with the module's prefix applied to `output`, and `relearn` completed."""
        raw_config = dict(snakemake_config)
        output = raw_config.get("output", Config.model_fields["output"].default)
        if self.internals.module_name and isinstance(output, str) and output and not output.startswith("~"):
            raw_config["output"] = self.internals.apply_module_prefix(output)
        if self.internals.is_main_process and raw_config.get("extends"):
            raw_config["relearn"] = find_tasks_to_retrain(raw_config)
        return raw_config

    def _check_compatible_with(self, sibling: WorkflowContext) -> None:
        """Raise UserError if this instance of cpift and `sibling` cannot run in one workflow."""
        name = f"module {sibling.internals.module_name}" if sibling.internals.module_name else "the main workflow"
        if self._output_directory.resolve() == sibling.config.output_directory.resolve():
            raise UserError(
                f"config: output: {name} also writes to {self._output_directory}. "
                "Give each module a different `prefix` or `output`"
            )
        # Jobs read the judge's URL from an environment variable, which all instances share.
        judge, sibling_judge = self.config.evaluation.judge, sibling.config.evaluation.judge
        if judge and sibling_judge and judge.url != sibling_judge.url:
            raise UserError(
                f"config: evaluation.judge.url: {name} has a different URL, and a workflow supports only one. "
                "Use the same URL, or run the modules in separate workflows"
            )

    def _open_output_directory(self) -> None:
        self._guard = OutputDirectoryGuard(self.config)
        self._guard.check_previous_run_is_related()
        finish_interrupted_commits(self._output_directory)
        sync_result_links(self._output_directory, list_recorded_results(self._output_directory))
        atexit.register(self._on_exit_without_start)

    def _check_job_paths(self, job: Job) -> None:
        self._guard.check_job_paths(job)

    @cached_property
    def hardware(self) -> Hardware:
        """The hardware that jobs run on. It needs Snakemake's executor, so it is unavailable while rules are read."""
        if self._submitted:
            return self._submitted.hardware
        rule_limits = find_rule_limits(self.config, self.internals) if self.internals.on_cluster else {}
        return detect_hardware(self.config, self.internals.on_cluster, self.internals.cpu_count, rule_limits)

    @property
    def _message_heading(self) -> list[str]:
        """The lines that say which module a terminal message is about."""
        return [f"Module {self.internals.module_name}:"] if self.internals.module_name else []

    @contextmanager
    def exit_on_user_error(self) -> Iterator[None]:
        """Exit with the message of a UserError or OSError, which Snakemake would otherwise print as a traceback."""
        try:
            yield
        except (UserError, OSError) as error:
            self._should_print_reruns = False
            sys.exit("\n".join([*self._message_heading, describe_full_disk_error(error, Path.cwd()) or str(error)]))

    # Methods for the rule files

    def declare_output(self, pattern: str) -> str:
        """Register `pattern` as a result path, and return the path of its link for a rule's `input` or `output`."""
        self._result_patterns.add(pattern)
        return self.get_link_path(pattern)

    def get_link_path(self, result_path: str) -> str:
        """Return the path of the symlink that represents `result_path` in Snakemake's DAG."""
        return str(get_link_directory(self._output_directory) / result_path)

    def get_log_path(self, job_name: str) -> str:
        return str(self._output_directory / f"logs/{job_name}.log")

    def declare_job_spec(self, rule: str, config_factory: JobConfigFactory) -> Callable[[Any], Any]:
        """Register the job config factory of `rule`, and return an input function that writes each job's spec file."""
        self.internals.register_rule(rule)
        self.job_graph.config_factories[rule] = config_factory
        return self._bind_input_function(rule, self._planner.prepare_spec_input)

    def depend_on_preflight(self, rule: str) -> Callable[[Any], Any]:
        """Return an input function that makes each stale job of `rule` wait for this run's preflight checks."""
        return self._bind_input_function(rule, self._planner.prepare_preflight_input)

    def _bind_input_function(self, rule: str, prepare_input: Callable[[Job], Any]) -> Callable[[Any], Any]:
        def get_input(wildcards: Any) -> Any:
            with self.exit_on_user_error():
                return prepare_input(self.job_graph.find_job(rule, wildcards))

        return get_input

    @property
    def preflight_marker(self) -> str:
        """The file that exists once this run's preflight checks have passed."""
        return str(self._planner.preflight_marker)

    @property
    def output_path_pattern(self) -> str:
        """A regular expression for the paths of all results that the rules have declared."""
        patterns = (re.split(r"\{(\w+)\}", pattern) for pattern in sorted(self._result_patterns))
        wildcards = {"repeat": r"(?:seeds/[^/]+/)?", "branch": r"(?:(?:sweeps|\.cpift/ablations)/[^/]+/)?"}
        return "|".join(
            "".join(wildcards.get(part, "[^/]+") if index % 2 else re.escape(part) for index, part in enumerate(parts))
            for parts in patterns
        ).join(("(?:", ")"))

    def list_stale_workloads(self) -> list[Workload]:
        """Return the workload of each job that must run to build the requested results."""
        paths = self._list_target_paths()
        jobs = dict.fromkeys(job for path in paths for job in self.job_graph.get_transitive_dependencies(path))
        return [self.rule_resources.describe_workload(job) for job in jobs if self._planner.get_rerun_reasons(job)]

    def _list_target_paths(self) -> list[str]:
        """Return the requested results. Any other target, such as a rule name, counts as a request for a whole run."""
        default_path = "report.html" if self.config.train_task_names else COMPARISON_SUMMARY
        paths = (
            COMPARISON_SUMMARY
            if self.internals.declared_names.get(target) == "compare"
            else os.path.relpath(target, self._output_directory)
            for target in self.internals.requested_targets
        )
        result_paths = [path if re.fullmatch(self.output_path_pattern, path) else default_path for path in paths]
        return result_paths or [default_path]

    # Hooks

    def _on_load(self) -> None:
        self.internals.rename_rule_dependencies()
        messages.register_phases(self.internals.get_rule_files(), self.internals.list_commandless_rules())

    def _on_exit_without_start(self) -> None:
        """Print a dry run's rerun reasons, for which Snakemake has no hook, and delete the unused spec files."""
        if self._should_print_reruns and self.internals.is_dry_run:
            messages.print_rerun_reasons(self._planner.get_scheduled_reruns(), self._message_heading)
        remove_path(self._planner.spec_directory)

    def _on_start(self) -> None:
        if not self._planner.required_jobs:  # No target depends on this instance's results.
            return
        self._has_started = True
        with self.exit_on_user_error():
            self._begin_writing_output()
        install_stop_handlers()
        atexit.unregister(self._on_exit_without_start)
        messages.print_rerun_reasons(self._planner.get_scheduled_reruns(), self._message_heading)
        messages.redirect_job_output_to_logs()
        gc.freeze()  # The DAG's objects live until exit, so scanning them for garbage only costs time.
        (self._output_directory / ERRORS_FILE).unlink(missing_ok=True)
        self._export_job_environment()
        self._configure_scheduler()

    def _begin_writing_output(self) -> None:
        """Lock the output directory, preserve the files that this run would replace, and record the run's start."""
        self._guard.acquire_lock()
        if backup := self._guard.back_up_unknown_results(self.output_path_pattern, self.job_graph.config_factories):
            messages.print_backup_notice(backup)
        self._guard.record_start(self._invocation_id, self._planner.required_jobs)
        output_paths = (path for job in self._planner.list_scheduled_jobs() for path in flatten_paths(job.outputs))
        snapshot_finished_data(self._output_directory, output_paths)

    def _export_job_environment(self) -> None:
        source_root = Path(cpift.__file__).parents[1]
        if source_root.name == "workflow_scripts":  # A source checkout need not be installed.
            os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (str(source_root), os.environ.get("PYTHONPATH"))))
        if judge := self.config.evaluation.judge:
            os.environ[JUDGE_URL_VARIABLE] = judge.url

    def _configure_scheduler(self) -> None:
        self.internals.drop_default_rate_limit()
        if max_training_jobs := self.hardware.training_jobs:
            self.internals.set_resource_limit(TRAINING_JOBS, max_training_jobs)
        if self.internals.on_cluster:
            self._snapshot_config_for_jobs()
            ResumingExecutor.install(self.internals.executor, self._consume_time_limit_marker)
            return
        enable_fork_servers()
        self.internals.set_resource_limit("mem_mb", get_host_memory_bytes() >> 20)
        if self.config.device != "cpu" and list_visible_gpus():
            self.internals.set_resource_limit("gpu", len(list_visible_gpus()))

    def _snapshot_config_for_jobs(self) -> None:
        raw_config = dict(self._raw_config)
        if judge := self.config.evaluation.judge:
            raw_config["evaluation"] = raw_config["evaluation"] | {"judge": judge.remove_secrets().model_dump()}
        snapshot = SubmittedConfig(raw_config, self._invocation_id, self.hardware)
        snapshot.pass_to_jobs(self._planner.spec_directory, self.internals)

    def _consume_time_limit_marker(self, workflow_rule_name: str, wildcards: Mapping[str, str]) -> bool:
        """Return whether the job's last attempt saved and stopped before its time limit, and delete that marker."""
        if not (rule := self.internals.declared_names.get(workflow_rule_name)):
            return False
        try:
            get_time_limit_marker(self._output_directory, self.job_graph.find_job(rule, wildcards).name).unlink()
        except FileNotFoundError:
            return False
        return True

    def _on_success(self) -> None:
        if not self._has_started:
            return
        messages.stop_live_view(hide_warnings=True)
        with self.exit_on_user_error():
            messages.print_removed_outputs(self._output_directory, self._remove_obsolete_results())
            remove_unused_snapshot(self._output_directory)
        summary_paths = [self._output_directory / name for name in ("summary.txt", COMPARISON_SUMMARY)]
        messages.print_summaries(summary_paths, modified_since=self._start_time)

    def _remove_obsolete_results(self) -> list[str]:
        """Delete the results that this run supersedes, and return their paths.

        Once the new model is complete, these are the results that no rule outputs under this config. Once the report
        is complete too, they include those that a rule could output but that remain from an earlier run.
        """
        directory = self._output_directory

        def remove_results_except(is_kept: Callable[[str], bool]) -> list[str]:
            return remove_results(
                directory, lambda path: not (is_kept(path) or self._guard.is_result_used_as_source(path))
            )

        if not self._planner.is_up_to_date("final" if (directory / "final").exists() else "fused"):
            return []
        removed_paths = remove_results_except(self.job_graph.has_producer)
        if self._planner.is_up_to_date("report.html"):
            required = {path for job in self._planner.required_jobs for path in flatten_paths(job.outputs)}
            removed_paths += remove_results_except(
                lambda path: path in required or is_valid_optional_result(directory, path)
            )
        return removed_paths

    def _on_error(self) -> None:
        if self._has_started:
            messages.print_errors(self._output_directory, self._message_heading)


def build_alternation(values: Iterable[str]) -> str:
    """Return a regular expression that matches any one of `values` literally, for `wildcard_constraints`."""
    return f"(?:{'|'.join(map(re.escape, values))})" if (values := list(values)) else "(?!)"
