"""The sets of tasks that scores are measured on, as configs."""

from pathlib import Path
from typing import Any

from bench import SHORT_TASKS, make_short_task

SUITES = ("imbalanced", "balanced", "paper", "lengths")
ADDED_TASK = "banking77_intent"

# Long answers are scored by token accuracy, as a 135M model gets next to none of them right.
_PAPER_TASKS: dict[str, dict[str, Any]] = {
    "gsm8k": {"train": "gsm8k/train.jsonl", "test": "gsm8k/test.jsonl"},
    "codealpaca": {"train": "codealpaca/code_alpaca_2k.json"},
    "logiqa": {
        "train": "logiqa2/dev.jsonl",
        "test": "logiqa2/test.jsonl",
        "prompt": "{text}\n{question}\n{options}",
        "choices": {"options": "options", "answer": "answer"},
        "metric": "choice",
    },
    "alpaca": {"train": "alpaca/alpaca_random_4k.json"},
    "ultrachat": {"train": "ultrachat/ultrachat_small.jsonl"},
}


def build_suite_config(suite: str, data: Path) -> dict[str, Any]:
    def make_short_answer_task(name: str, rows: int) -> dict[str, Any]:
        return make_short_task(data, name, rows) | {"metric": "exact_match"}

    def make_long_answer_task(name: str, rows: int) -> dict[str, Any]:
        task = _PAPER_TASKS[name]
        files = {split: f"{data}/paper/{task[split]}" for split in ("train", "test") if split in task}
        return {"name": name, "metric": "token_accuracy", **task, **files, "max_examples": rows}

    if suite == "imbalanced":
        rows = {"cogs_logic": 1440, "scan_actions": 1440, "banking77_intent": 160, "clinc_finance_intent": 160}
        return {"tasks": [make_short_answer_task(*task) for task in rows.items()]}
    if suite == "balanced":
        return {
            "tasks": [make_short_answer_task(name, 512) for name in SHORT_TASKS],
            "evaluation": {"max_validation_examples": 100},
        }
    if suite == "paper":
        return {
            "tasks": [make_long_answer_task(name, 64) for name in _PAPER_TASKS],
            "train": {"batch_size": 8},
            "evaluation": {"max_validation_examples": 16, "max_test_examples": 80},
        }
    assert suite == "lengths"
    return {
        "tasks": [
            make_long_answer_task("gsm8k", 160),
            make_long_answer_task("alpaca", 256),
            make_short_answer_task("restaurant8k_slots", 384),
            make_short_answer_task("clinc_finance_intent", 384),
        ],
        "evaluation": {"max_validation_examples": 40, "max_test_examples": 250},
    }
