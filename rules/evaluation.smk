from cpift.config.evaluation_job import get_tasks_by_model
from cpift.steps.find_label_errors import FindLabelErrorsConfig
from cpift.steps.measure_drift import MeasureDriftConfig
from cpift.steps.predict import PredictConfig
from cpift.steps.report import ReportConfig
from cpift.steps.score import ScoreConfig

TASKS_BY_MODEL = get_tasks_by_model(CONFIG)
LATER_SEED_PREFIXES = [prefix for prefix in CONFIG.seeds_by_prefix if prefix]


rule predict:
    """Compute one model's losses and generated answers on the held-out data."""
    input:
        base=BASE_MODEL,
        model=get_evaluated_model,
        origin=get_adapter_origin,
        validation=lambda wildcards: get_split_tables("validation", TASKS_BY_MODEL[wildcards.model]),
        test=lambda wildcards: get_split_tables("test", TASKS_BY_MODEL[wildcards.model]),
        summary=lambda wildcards: expand(
            get_result_path("data/{task}/summary.json"), task=TASKS_BY_MODEL[wildcards.model]
        ),
        job_spec=declare_job_spec("predict", PredictConfig.from_config),
        preflight_marker=depend_on_preflight("predict"),
    output:
        table=get_seed_path(".cpift/outputs/{model}.parquet"),
    log:
        get_seed_log_path("predict-{model}"),
    wildcard_constraints:
        model=build_alternation(model for model in TASKS_BY_MODEL if model not in EXTERNAL_MODEL_NAMES),
    priority: -1  # Only scoring depends on this rule, so training jobs start first.
    group:
        rule_resources.assign_group("predict", "scoring")
    conda:
        CONDA_ENVIRONMENT
    threads: rule_resources.estimate_threads(concurrent_job_count=len(TASKS_BY_MODEL))
    resources:
        **rule_resources.build_resources(PredictConfig),
        gpu=rule_resources.estimate_gpus,
    params:
        launch=rule_resources.bind_launch_command(PredictConfig),
    shell:
        RUN_STEP


rule score:
    """Compute the metrics and their confidence intervals. Runs locally, because a judge needs the network."""
    input:
        answers=get_prediction_tables(TASKS_BY_MODEL),
        validation_origins=get_provenance_tables("validation"),
        test_origins=get_provenance_tables("test"),
        summary=DATA_SUMMARIES,
        job_spec=declare_job_spec("score", ScoreConfig.from_config),
    output:
        scores=get_seed_path("scores.parquet"),
        means=get_seed_path("means.parquet"),
        comparisons=get_seed_path("comparisons.parquet"),
        predictions=get_seed_path("predictions.parquet"),
    log:
        get_seed_log_path("score"),
    localrule: True
    conda:
        CONDA_ENVIRONMENT
    resources:
        **rule_resources.build_resources(ScoreConfig),
        gpu=0,
    params:
        launch=rule_resources.bind_launch_command(ScoreConfig),
    shell:
        RUN_STEP


rule drift:
    """Measure each model's KL divergence from the base model, and collect answers to a few general prompts."""
    input:
        base=BASE_MODEL,
        origin=ORIGIN_MODEL,
        models=lambda wildcards: [
            get_model_directory(model, wildcards) for model in MeasureDriftConfig.from_config(CONFIG).models
        ],
        compared=EXTERNAL_MODELS,
        samples=BASE_SAMPLES,
        job_spec=declare_job_spec("drift", MeasureDriftConfig.from_config),
        preflight_marker=depend_on_preflight("drift"),
    output:
        table=get_seed_path("drift.parquet"),
        answers=get_seed_path("general_answers.parquet"),
    log:
        get_seed_log_path("drift"),
    priority: -1  # Only the report depends on this rule, so training jobs start first.
    conda:
        CONDA_ENVIRONMENT
    threads: rule_resources.estimate_threads()
    resources:
        **rule_resources.build_resources(MeasureDriftConfig),
        gpu=rule_resources.estimate_gpus,
    params:
        launch=rule_resources.bind_launch_command(MeasureDriftConfig),
    shell:
        RUN_STEP


rule dispute:
    """Use the final model to rank the training rows by how likely their labels are to be wrong."""
    input:
        base=BASE_MODEL,
        model=get_result_path("final"),
        train=get_split_tables("train", CONFIG.probe_task_names),
        prepared=[get_preprocessed_source(task, "train") for task in CONFIG.probe_task_names],
        job_spec=declare_job_spec("dispute", FindLabelErrorsConfig.from_config),
        preflight_marker=depend_on_preflight("dispute"),
    output:
        table=get_result_path("disputes.parquet"),
    log:
        get_log_path("dispute"),
    conda:
        CONDA_ENVIRONMENT
    threads: rule_resources.estimate_threads()
    resources:
        **rule_resources.build_resources(FindLabelErrorsConfig),
        gpu=rule_resources.estimate_gpus,
    params:
        launch=rule_resources.bind_launch_command(FindLabelErrorsConfig),
    shell:
        RUN_STEP


rule report:
    """Write the HTML report, the text summary with the recommendation, and the run's metadata."""
    input:
        base=BASE_MODEL,
        final=get_result_path("final"),
        summary=DATA_SUMMARIES,
        scores=[format_path(table, None) for table in rules.score.output],
        repeats=[table.format(repeat=prefix) for prefix in LATER_SEED_PREFIXES for table in rules.score.output[:3]],
        disputes=rules.dispute.output.table,
        drift=[table.format(repeat=prefix) for prefix in CONFIG.seeds_by_prefix for table in rules.drift.output],
        evidence=get_report_tables,
        benchmarks=BENCHMARK_TABLE,
        job_spec=declare_job_spec("report", ReportConfig.from_config),
    output:
        page=get_result_path("report.html"),
        verdict=get_result_path("summary.txt"),
        record=get_result_path("run.json"),
        history=get_result_path(".cpift/history.parquet"),
    log:
        get_log_path("report"),
    localrule: True
    conda:
        CONDA_ENVIRONMENT
    resources:
        **rule_resources.build_resources(ReportConfig),
        gpu=0,
    params:
        launch=rule_resources.bind_launch_command(ReportConfig),
    shell:
        RUN_STEP
