"""Times the tokenization of chat rows against TRL, and times a dry run."""

import json
from collections.abc import Iterator
from functools import partial
from itertools import cycle
from os import cpu_count

from bench import BenchmarkRunner, ResultRow
from cpift.snakemake_integration.rule_resources import BASE_MODEL
from cpift.utils.files import read_json

_ROWS = 100_000


def benchmark_preparation(runner: BenchmarkRunner) -> Iterator[ResultRow]:
    count = runner.scale_row_count(_ROWS)
    file, records = (
        runner.directory / "chat.jsonl",
        read_json(runner.data_directory / "paper/alpaca/alpaca_random_4k.json"),
    )
    with file.open("w") as rows:
        for number, record in zip(range(count), cycle(records)):
            user_message = {"role": "user", "content": f"{number}. {record['instruction']}\n{record['input']}".strip()}
            assistant_message = {"role": "assistant", "content": record["output"]}
            print(json.dumps({"prompt": [user_message], "completion": [assistant_message]}), file=rows)
    config = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "tasks": [{"name": "chat", "train": str(file)}]}
    runner.run_cpift("preparation", config, BASE_MODEL)
    cpift_result = runner.run_cpift("preparation", config, "data/chat/train.parquet", fresh=False)["seconds"]
    runner.run_cpift("preparation", config, BASE_MODEL)
    single_core_seconds = runner.run_cpift("preparation", config, "data/chat/train.parquet", "--cores=1", fresh=False)[
        "seconds"
    ]
    yield ResultRow(
        f"{count:,} chat rows",
        f"{cpift_result:.1f} s",
        f"on one core: {single_core_seconds:.1f} s",
        single_core_seconds / cpift_result,
    )
    for processes in [cpu_count()] if runner.quick else [None, cpu_count()]:
        request = {
            "model": str(runner.directory / "preparation" / BASE_MODEL),
            "file": str(file),
            "processes": processes,
        }
        measure = partial(runner.run_peer_script, "trl_prepare.py", request, {})
        peer_result, label = (
            runner.measure_cached(f"preparation-{processes}", measure)["work_seconds"],
            processes or "default",
        )
        yield ResultRow(
            f"{count:,} chat rows",
            f"{cpift_result:.1f} s",
            f"TRL, {label} processes: {peer_result:.1f} s",
            peer_result / cpift_result,
        )


def benchmark_dry_run(runner: BenchmarkRunner) -> Iterator[ResultRow]:
    tasks = [task | {"name": f"task{number}"} for number, task in zip(range(50), cycle(runner.make_short_tasks(100)))]
    yield ResultRow(
        "a dry run with 50 tasks", f"{runner.run_cpift('dry', {'tasks': tasks}, '--dry-run')['seconds']:.1f} s"
    )
