"""Loads tasks and evaluates models through the API of lm-evaluation-harness."""

import difflib
import sys
import traceback
from collections.abc import Mapping
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from lm_eval import simple_evaluate
from lm_eval.api.task import Task
from lm_eval.defaults import DEFAULT_MAX_GEN_TOKS
from lm_eval.evaluator_utils import get_sample_size
from lm_eval.tasks import TaskManager

from cpift.config.benchmarks import Benchmarks
from cpift.errors import UserError, summarize_error
from cpift.evaluation.benchmarks.dataset_snapshots import save_loaded_datasets, use_saved_datasets
from cpift.evaluation.benchmarks.results import convert_results
from cpift.utils.parquet import Row

_SAMPLED_DOCUMENT_COUNT = 32  # per task, to validate its prompts and estimate their length
_CHARACTERS_PER_TOKEN = 3


class _RecordingTaskManager(TaskManager):
    """Keeps the tasks and groups that `simple_evaluate` loads, which its result describes only in part."""

    def load(self, task_list: Any) -> Any:
        self.loaded = super().load(task_list)
        return self.loaded


def _create_task_manager(benchmarks: Benchmarks) -> _RecordingTaskManager:
    """Index the user's tasks, and the built-in tasks if any is needed. Indexing those takes several seconds."""
    manager = _RecordingTaskManager(include_path=benchmarks.include_directory, include_defaults=False)
    if all(_is_fully_defined(name, manager) for name in benchmarks.tasks):
        return manager
    return _RecordingTaskManager(include_path=benchmarks.include_directory)


def _is_fully_defined(name: object, manager: TaskManager) -> bool:
    """Return whether `manager` has the task or tag `name`, or the group `name` and all of its members."""
    if name not in manager.all_groups:
        return name in manager.all_tasks
    return all(_is_fully_defined(member, manager) for member in manager.task_index[name].cfg.get("task", ()))


def download_tasks(benchmarks: Benchmarks, data_directory: Path) -> int:
    """Save the tasks' datasets to `data_directory`, and return the estimated number of tokens to evaluate a model.

    Raise UserError if a task is unknown, does not load, or cannot run with these options.
    """
    manager = _create_task_manager(benchmarks)
    if unknown_names := [name for name in benchmarks.tasks if name not in manager.task_index]:
        raise UserError(" ".join(_describe_unknown_task(name, manager) for name in unknown_names))
    token_count, requested_by = 0, dict[str, str]()
    # A worker's stdout is shown to the user, and its stderr is the job's log.
    with redirect_stdout(sys.stderr), save_loaded_datasets(data_directory):
        for name in benchmarks.tasks:
            try:
                tasks = manager.load([name])["tasks"]
                token_count += sum(_estimate_token_count(task, benchmarks) for task in tasks.values())
            except Exception as error:
                traceback.print_exc()
                raise UserError(_describe_load_error(name, error)) from None
            for task_name, task in tasks.items():
                _check_task_is_runnable(task_name, task, benchmarks)
                if requested_by.setdefault(task_name, name) != name:
                    raise UserError(
                        f"benchmarks.tasks: {requested_by[task_name]!r} and {name!r} both contain {task_name!r}. "
                        "Remove one of the two."
                    )
    return token_count


def _describe_unknown_task(name: str, manager: TaskManager) -> str:
    nearest = difflib.get_close_matches(name, manager.all_tasks, n=1)
    remedy = f"The nearest name is {nearest[0]!r}" if nearest else "`lm_eval ls tasks` lists the names"
    return f"benchmarks.tasks: {name!r} is neither in lm-evaluation-harness nor in `include_path`. {remedy}."


def _describe_load_error(name: str, error: Exception) -> str:
    # The harness wraps the error of a task's Python file in an ImportError.
    if isinstance(cause := error.__cause__ or error, ModuleNotFoundError):
        return (
            f"benchmarks.tasks: {name!r} needs a package that is not installed: {summarize_error(cause)}. Install it, "
            "or the benchmark's extra, as in `pip install 'lm-eval[ifeval]'`."
        )
    return (
        f"benchmarks.tasks: {name!r} does not load: {type(error).__name__}: {summarize_error(error)}. Check its "
        "definition and this machine's access to its dataset. The job's log has the traceback."
    )


def _check_task_is_runnable(name: str, task: Task, benchmarks: Benchmarks) -> None:
    if getattr(task, "MULTIMODAL", False):
        raise UserError(f"benchmarks.tasks: {name!r} has images or audio, and only text is supported. Remove it.")
    if getattr(task, "UNSAFE_CODE", False) and not benchmarks.confirm_run_unsafe_code:
        raise UserError(
            f"benchmarks.tasks: {name!r} executes the code that the model generates. "
            "Set `benchmarks.confirm_run_unsafe_code: true` to allow that, or remove it."
        )


def _estimate_token_count(task: Task, benchmarks: Benchmarks) -> int:
    """Build the requests of the first documents of `task`, and extrapolate their length to all evaluated documents."""
    document_count = min(len(task.eval_docs), get_sample_size(task, benchmarks.limit) or len(task.eval_docs))
    sample_size = min(document_count, _SAMPLED_DOCUMENT_COUNT)
    if benchmarks.num_fewshot is not None and task.get_config("num_fewshot") != 0:  # as `simple_evaluate` does
        task.set_config("num_fewshot", benchmarks.num_fewshot)
    task.set_fewshot_seed(0)
    task.build_all_requests(limit=sample_size)
    arguments = [argument for request in task.instances for argument in request.args * request.repeats]
    prompt_tokens = sum(len(text) for text in arguments if isinstance(text, str)) // _CHARACTERS_PER_TOKEN
    generated_tokens = sum(
        options.get("max_gen_toks", DEFAULT_MAX_GEN_TOKS) for options in arguments if isinstance(options, dict)
    )
    return int((prompt_tokens + generated_tokens) * document_count // sample_size)


def evaluate_model(
    model_directory: Path, model_args: Mapping[str, Any], benchmarks: Benchmarks, data_directory: Path
) -> list[Row]:
    """Evaluate a model on the datasets in `data_directory`, and return the rows of MODEL_RESULT_SCHEMA."""
    manager, model_args = _create_task_manager(benchmarks), {**model_args, "pretrained": str(model_directory)}
    with redirect_stdout(sys.stderr), use_saved_datasets(data_directory):
        results = simple_evaluate(
            model="hf",
            device=model_args.pop("device"),
            batch_size=model_args.pop("batch_size"),
            model_args=model_args,
            task_manager=manager,
            bootstrap_iters=0,
            **benchmarks.model_dump(exclude={"include_path", "model_args"}),
        )
        return list(convert_results(results, manager.loaded["tasks"], manager.loaded["groups"]))
