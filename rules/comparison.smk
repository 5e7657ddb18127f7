from cpift.steps.predict_compared import PredictComparedConfig
from cpift.steps.score import ScoreConfig


rule predict_compared:
    """Compute an external model's losses and generated answers on the same held-out rows."""
    input:
        base=rules.import_compared.output.base,
        validation=get_split_tables("validation", CONFIG.all_task_names),
        test=get_split_tables("test", CONFIG.all_task_names),
        validation_origins=get_provenance_tables("validation"),
        test_origins=get_provenance_tables("test"),
        summary=DATA_SUMMARIES,
        job_spec=declare_job_spec("predict_compared", PredictComparedConfig.from_config),
        preflight_marker=depend_on_preflight("predict_compared"),
    output:
        table=get_result_path(".cpift/outputs/{model}.parquet"),
    log:
        get_log_path("predict_compared-{model}"),
    wildcard_constraints:
        model=build_alternation(EXTERNAL_MODEL_NAMES),
    conda:
        CONDA_ENVIRONMENT
    threads: rule_resources.estimate_threads(concurrent_job_count=len(EXTERNAL_MODEL_NAMES))
    resources:
        **rule_resources.build_resources(PredictComparedConfig),
        gpu=rule_resources.estimate_gpus,
    params:
        launch=rule_resources.bind_launch_command(PredictComparedConfig),
    shell:
        RUN_STEP


rule compare:
    """Score only the base model and the external models, without any training."""
    input:
        answers=get_prediction_tables(["base", *EXTERNAL_MODEL_NAMES]),
        validation_origins=get_provenance_tables("validation"),
        test_origins=get_provenance_tables("test"),
        summary=DATA_SUMMARIES,
        job_spec=declare_job_spec("compare", ScoreConfig.for_comparison),
    output:
        scores=get_result_path("compared/scores.parquet"),
        means=get_result_path("compared/means.parquet"),
        comparisons=get_result_path("compared/comparisons.parquet"),
        predictions=get_result_path("compared/predictions.parquet"),
        verdict=get_result_path("compared/summary.txt"),
    log:
        get_log_path("compare"),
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
