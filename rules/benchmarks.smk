from cpift.config.benchmark_job import list_benchmarked_models
from cpift.steps.benchmark import BenchmarkConfig
from cpift.steps.download_benchmarks import DownloadBenchmarksConfig
from cpift.steps.score_benchmarks import ScoreBenchmarksConfig

BENCHMARKED_MODELS = list_benchmarked_models(CONFIG)

if CONFIG.benchmarks:

    rule download_benchmarks:
        """Validate the benchmarks and download their datasets, so that the rule `benchmark` can run offline."""
        input:
            job_spec=declare_job_spec("download_benchmarks", DownloadBenchmarksConfig.from_section),
        output:
            data=directory(BENCHMARK_DATA),
        log:
            get_log_path("download_benchmarks"),
        localrule: True
        conda:
            CONDA_ENVIRONMENT
        resources:
            **rule_resources.build_resources(DownloadBenchmarksConfig),
            gpu=0,
        params:
            launch=rule_resources.bind_launch_command(DownloadBenchmarksConfig),
        shell:
            RUN_STEP

    rule benchmark:
        """Run lm-evaluation-harness on one model."""
        input:
            base=BASE_MODEL,
            model=get_evaluated_model,
            data=BENCHMARK_DATA,
            job_spec=declare_job_spec("benchmark", BenchmarkConfig.from_config),
            preflight_marker=depend_on_preflight("benchmark"),
        output:
            table=get_result_path(".cpift/benchmarks/{model}.parquet"),
        log:
            get_log_path("benchmark-{model}"),
        wildcard_constraints:
            model=build_alternation(BENCHMARKED_MODELS),
        priority: -1  # Only the report depends on this rule, so training jobs start first.
        conda:
            CONDA_ENVIRONMENT
        threads: rule_resources.estimate_threads(concurrent_job_count=len(BENCHMARKED_MODELS))
        resources:
            **rule_resources.build_resources(BenchmarkConfig),
            gpu=rule_resources.estimate_gpus,
        params:
            launch=rule_resources.bind_launch_command(BenchmarkConfig),
        shell:
            RUN_STEP

    rule score_benchmarks:
        """Combine the models' benchmark results, with paired intervals against the base model."""
        input:
            results=expand(rules.benchmark.output.table, model=BENCHMARKED_MODELS),
            job_spec=declare_job_spec("score_benchmarks", ScoreBenchmarksConfig.from_config),
        output:
            table=BENCHMARK_TABLE,
        log:
            get_log_path("score_benchmarks"),
        localrule: True
        conda:
            CONDA_ENVIRONMENT
        resources:
            **rule_resources.build_resources(ScoreBenchmarksConfig),
            gpu=0,
        params:
            launch=rule_resources.bind_launch_command(ScoreBenchmarksConfig),
        shell:
            RUN_STEP
