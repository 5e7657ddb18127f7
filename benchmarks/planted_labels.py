"""Corrupts 20 labels in 500 rows of BANKING77, and counts how many are among the 30 top-ranked label errors."""

import argparse
import json
from pathlib import Path
from random import Random

import pandas as pd

from bench import BenchmarkRunner

_ROWS, _PLANTED, _READ = 500, 20, 30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("data", type=Path, help="holds short/")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cores", type=int, default=1)
    arguments = parser.parse_args()
    arguments.directory.mkdir(parents=True, exist_ok=True)
    runner, random, name = (
        BenchmarkRunner(arguments.directory.absolute(), arguments.data),
        Random(arguments.seed),
        f"planted-{arguments.seed}",
    )
    lines = (runner.data_directory / "short/banking77_intent/train.jsonl").read_text(encoding="utf-8").splitlines()
    rows = [json.loads(line) for line in random.sample(lines, _ROWS + 120)]
    labels, planted = sorted({row["completion"] for row in rows}), random.sample(range(_ROWS), _PLANTED)
    for index in planted:
        rows[index]["completion"] = random.choice([label for label in labels if label != rows[index]["completion"]])
    task = {"name": "banking77"}
    for split, part in {"train": rows[:_ROWS], "validation": rows[_ROWS:-20], "test": rows[-20:]}.items():
        task[split] = str(runner.directory / f"{name}-{split}.jsonl")
        Path(task[split]).write_text("".join(json.dumps(row) + "\n" for row in part), encoding="utf-8")
    runner.run_cpift(name, {"tasks": [task]}, "disputes.parquet", f"--cores={arguments.cores}", fresh=False)
    disputed = pd.read_parquet(runner.directory / name / "disputes.parquet")["row"][:_READ] - 1
    print(f"{len(set(disputed) & set(planted))} of the {_PLANTED} are among the {_READ} most disputed")


if __name__ == "__main__":
    main()
