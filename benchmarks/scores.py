"""Trains and scores the default recipe, the paper's and the baselines, and prints the figures of docs/scores.md."""

import argparse
from pathlib import Path
from typing import Any, NamedTuple

from bench import BenchmarkRunner
from cpift.utils.files import copy_result
from standings import ScoreTable
from suites import ADDED_TASK, SUITES, build_suite_config


class ModelSpec(NamedTuple):
    """A model of a run: its name in `scores.parquet`, and the keys that the run adds to the suite's config."""

    run: str
    label: str
    settings: dict[str, Any]
    reuses_probes: bool = False


_INDEPENDENT = {"backbone": {"kind": "base"}, "retention": False, "train": {"learning_rate": 3e-4}}
_LONG_PROBES = {"epochs": 1.2, "learning_rate": 1.5e-4, "skip_learnt": True, "batch_size": 8}
_PAPER = {
    "backbone": {"kind": "staged"},
    "fusion": {"omega": 0.5},
    "consolidation": {"data": "cluster", "keep_best": False},
}


def _specify_independent_probes(label: str, run: str = "independent", **settings: Any) -> ModelSpec:
    return ModelSpec(run, label, _INDEPENDENT | settings)


def _specify_reused_probes(run: str, label: str = "fused", **settings: Any) -> ModelSpec:
    return _specify_independent_probes(label, run, **settings)._replace(reuses_probes=True)


MODELS = {
    "default": ModelSpec("default", "final", {}),
    **{f"default_{label}": ModelSpec("default", label, {}) for label in ("backbone", "probe", "fused")},
    "no_skipping": ModelSpec("no_skipping", "final", {"backbone": {"skip_learnt": False}}),
    **{name: ModelSpec(name, name, {"baselines": [name]}) for name in ("mixed", "mixed_replay", "mixed_balanced")},
    **{label: _specify_independent_probes(label) for label in ("probe", "fused", "final")},
    **{name: _specify_independent_probes(name, baselines=[name]) for name in ("random_cores", "no_freezing")},
    "mixed_beside_probes": _specify_independent_probes("mixed", "mixed_beside_probes", baselines=["mixed"]),
    "no_cores": _specify_reused_probes("no_cores", core={"percent": 1e-6}),
    "fewer_rows": _specify_reused_probes("fewer_rows", fusion={"examples": 128}),
    "regression": _specify_reused_probes("regression", fusion={"method": "regression"}),
    "slerp": _specify_reused_probes("slerp", fusion={"method": "slerp"}),
    "slerp_final": _specify_reused_probes("slerp", "final", fusion={"method": "slerp"}),
    "lora": ModelSpec("lora", "final", {"lora": True}),
    "lora_adapter": ModelSpec("lora", "adapter", {"lora": True}),
    "lora_mixed": ModelSpec("lora_mixed", "mixed", {"lora": True, "baselines": ["mixed"]}),
    "warm_up": ModelSpec("warm_up", "fused", {"backbone": {"epochs": 0.8}, "probe": _LONG_PROBES}),
    "paper": ModelSpec("paper", "final", _PAPER),
    "earlier": ModelSpec("extension", "backbone", {}),
    "extension": ModelSpec("extension", "final", {}),
    **{name: ModelSpec("extension", name, {"baselines": [name]}) for name in ("continued", "continued_replay")},
}
_OTHER_PAIRS = (
    ("default", "mixed"),
    ("default", "mixed_replay"),
    ("lora", "lora_mixed"),
    ("lora_adapter", "lora"),
    ("fused", "probe"),
    ("fused", "no_cores"),
    ("fused", "mergekit"),
    ("regression", "mergekit"),
)


def add_probe_checkpoints(run: str, tasks: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Give each task the probe of `run` as its checkpoint, so that independent probes are trained once."""
    return [task | {"checkpoint": f"{run}/probes/{task['name']}"} for task in tasks]


def train_and_predict(runner: BenchmarkRunner, suite: str, seed: int, name: str, cores: int) -> None:
    """Build only the model `name` and its predictions. A whole run would also score every phase."""
    model, config = MODELS[name], build_suite_config(suite, runner.data_directory) | {"seed": seed}
    labels = [f"probe-{task['name']}" for task in config["tasks"]] if model.label == "probe" else [model.label]
    checkpoint_tasks = add_probe_checkpoints(f"{suite}-{seed}-independent", config["tasks"])
    if model.reuses_probes:
        config |= {"tasks": checkpoint_tasks}
    if model.run == "extension":
        earlier, others = f"{suite}-{seed}-earlier", [task for task in checkpoint_tasks if task["name"] != ADDED_TASK]
        small_evaluation = config["evaluation"] | {"max_test_examples": 1, "max_new_tokens": 1}
        runner.run_cpift(
            earlier, config | {"tasks": others, "evaluation": small_evaluation}, f"--cores={cores}", fresh=False
        )
        config |= {"extends": earlier, "tasks": [task for task in config["tasks"] if task["name"] == ADDED_TASK]}
    run, targets = f"{suite}-{seed}-{model.run}", [f".cpift/outputs/{label}.parquet" for label in labels]
    runner.run_cpift(run, config | model.settings, *targets, f"--cores={cores}", fresh=False)
    answers_directory = runner.directory / "answers" / suite / name / str(seed)
    answers_directory.mkdir(parents=True, exist_ok=True)
    for target in targets:
        copy_result(runner.directory / run / target, answers_directory / Path(target).name)


def print_scores(runner: BenchmarkRunner, suite: str, split: str) -> None:
    metrics = {task["name"]: task["metric"] for task in build_suite_config(suite, runner.data_directory)["tasks"]}
    score_table = ScoreTable(runner.directory / "answers" / suite, metrics, split)
    measured = [name for name in (*MODELS, "mergekit") if score_table.list_seeds(name)]
    print("tasks:", *metrics)
    print(*map(score_table.format_row, measured), sep="\n")
    pairs = [("extension" if name.startswith(("earlier", "continued")) else "final", name) for name in measured]
    for model, versus in [*pairs, *_OTHER_PAIRS]:
        if model != versus and {model, versus} <= set(measured):
            print(score_table.format_difference(model, versus))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="for the runs, which take up to 5 GB each, and their answers")
    parser.add_argument("data", type=Path, help="holds short/ and paper/")
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=[], help="to train before printing")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--split", choices=("validation", "test"), default="validation", help="the one to print")
    parser.add_argument("--cores", type=int, default=1)
    arguments = parser.parse_args()
    arguments.directory.mkdir(parents=True, exist_ok=True)
    runner = BenchmarkRunner(arguments.directory.absolute(), arguments.data.absolute())
    for seed in arguments.seeds:
        for name in arguments.models:
            train_and_predict(runner, arguments.suite, seed, name, arguments.cores)
    print_scores(runner, arguments.suite, arguments.split)


if __name__ == "__main__":
    main()
