"""Writes tiny local tasks for lm-evaluation-harness."""

import yaml

from tiny import write_jsonl


def write_benchmark_task(directory, name, row_count=12, **options):
    """Define a two-option task `name` in `directory`/tasks, whose data is outside that directory."""
    rows = [
        {"question": f"parity {n} {name}", "choices": ["even", "odd!"], "gold": n % 3 % 2} for n in range(row_count)
    ]
    definition = {
        "task": name,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(write_jsonl(directory / f"{name}-data.jsonl", rows))}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
        "metric_list": [{"metric": "acc"}],
    }
    return write_definition(directory, name, definition | options)


def write_definition(directory, name, definition):
    """Write the task or group `definition`, and return the directory to use as `include_path`."""
    (directory / "tasks").mkdir(exist_ok=True)
    (directory / "tasks" / f"{name}.yaml").write_text(yaml.safe_dump(definition))
    return directory / "tasks"
