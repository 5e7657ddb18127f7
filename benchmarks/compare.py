"""Times cpift beside TRL, mergekit, lm-evaluation-harness and llama.cpp, and prints the ratios. See docs/speed.md."""

import argparse
from pathlib import Path

from bench import BenchmarkRunner
from features import benchmark_features
from generation import benchmark_generation
from kernel_gains import benchmark_kernels
from merging import benchmark_merging, benchmark_merging_sizes
from preparation import benchmark_dry_run, benchmark_preparation
from training import benchmark_freezing, benchmark_low_rank, benchmark_pipeline, benchmark_training
from whole_runs import benchmark_calibration, benchmark_many_tasks, benchmark_scaling

_DEFAULT_BENCHMARKS = (
    benchmark_many_tasks,
    benchmark_merging,
    benchmark_preparation,
    benchmark_generation,
    benchmark_training,
    benchmark_calibration,
)
_OPTIONAL_BENCHMARKS = (
    benchmark_low_rank,
    benchmark_kernels,
    benchmark_features,
    benchmark_scaling,
    benchmark_pipeline,
    benchmark_freezing,
    benchmark_merging_sizes,
    benchmark_dry_run,
)
_BENCHMARKS = {
    benchmark.__name__.removeprefix("benchmark_"): benchmark
    for benchmark in (*_DEFAULT_BENCHMARKS, *_OPTIONAL_BENCHMARKS)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="for the peers' environments and every run; needs 40 GB")
    parser.add_argument("data", type=Path, help="holds short/ and paper/")
    parser.add_argument("--only", nargs="+", choices=_BENCHMARKS, default=list(_BENCHMARKS)[: len(_DEFAULT_BENCHMARKS)])
    parser.add_argument("--quick", action="store_true", help="on less data, without long answers and slow peers")
    parser.add_argument("--llama-cpp", type=Path, help="its source, with llama-server built for this CPU in build/")
    parser.add_argument(
        "--long-answers", type=int, default=BenchmarkRunner.long_answers, help="they take most time in fp32"
    )
    arguments = parser.parse_args()
    arguments.directory.mkdir(parents=True, exist_ok=True)
    llama_cpp = arguments.llama_cpp and arguments.llama_cpp.absolute()
    runner = BenchmarkRunner(
        arguments.directory.absolute(), arguments.data.absolute(), arguments.quick, llama_cpp, arguments.long_answers
    )
    for name in arguments.only:
        for line in _BENCHMARKS[name](runner):
            ratio = f"{line.ratio:.2f}x" if line.ratio else ""
            print(f"{line.workload:32} {line.cpift_result:26} {line.peer_result:38} {ratio}", flush=True)


if __name__ == "__main__":
    main()
