from cpift.steps.decontaminate import DecontaminateConfig
from cpift.steps.download import DownloadConfig
from cpift.steps.preflight import PreflightConfig
from cpift.steps.preprocess import PreprocessConfig

MAX_DATA_JOB_COUNT = 3 * len(PREPROCESSED_TASKS) + 2


rule download:
    """Download one split of a Hub dataset, on the submit host."""
    input:
        job_spec=declare_job_spec("download", DownloadConfig.from_config),
    output:
        files=directory(get_result_path(".cpift/downloads/{task}/{split}")),
    log:
        get_log_path("download-{task}-{split}"),
    wildcard_constraints:
        task=build_alternation(PREPROCESSED_TASKS),
    localrule: True
    conda:
        CONDA_ENVIRONMENT
    resources:
        **rule_resources.build_resources(DownloadConfig),
        gpu=0,
    params:
        launch=rule_resources.bind_launch_command(DownloadConfig),
    shell:
        RUN_STEP


rule prepare:
    """Tokenize a task's `train` source, and sample from it each held-out split that has no source."""
    input:
        base=BASE_MODEL,
        download=lambda wildcards: get_download(wildcards.task, "train"),
        job_spec=declare_job_spec("prepare", bind_hardware(PreprocessConfig.from_config)),
    output:
        train=get_result_path("data/{task}/train.parquet"),
        prepared=directory(get_result_path(".cpift/prepared/{task}/train")),
    log:
        get_log_path("prepare-{task}"),
    wildcard_constraints:
        task=build_alternation(PREPROCESSED_TASKS),
    group:
        rule_resources.assign_group("prepare", "data", MAX_DATA_JOB_COUNT)
    conda:
        CONDA_ENVIRONMENT
    threads: rule_resources.estimate_threads(concurrent_job_count=len(PREPROCESSED_TASKS))
    resources:
        **rule_resources.build_resources(PreprocessConfig),
        gpu=0,
    params:
        launch=rule_resources.bind_launch_command(PreprocessConfig),
    shell:
        RUN_STEP


rule prepare_held_out:
    """Tokenize a task's `validation` or `test` source. No training table depends on this rule."""
    input:
        base=BASE_MODEL,
        download=lambda wildcards: get_download(wildcards.task, wildcards.split),
        job_spec=declare_job_spec("prepare_held_out", bind_hardware(PreprocessConfig.from_config)),
    output:
        prepared=directory(get_result_path(".cpift/prepared/{task}/{split}")),
    log:
        get_log_path("prepare_held_out-{task}-{split}"),
    wildcard_constraints:
        task=build_alternation(PREPROCESSED_TASKS),
        split="validation|test",
    group:
        rule_resources.assign_group("prepare_held_out", "data", MAX_DATA_JOB_COUNT)
    conda:
        CONDA_ENVIRONMENT
    threads: rule_resources.estimate_threads(concurrent_job_count=len(PREPROCESSED_TASKS))
    resources:
        **rule_resources.build_resources(PreprocessConfig),
        gpu=0,
    params:
        launch=rule_resources.bind_launch_command(PreprocessConfig),
    shell:
        RUN_STEP


rule hold_out_validation:
    """Write each task's validation table, without the rows that any task trains on."""
    input:
        train=get_split_tables("train", CONFIG.all_task_names),
        prepared=lambda wildcards: get_preprocessed_sources("validation"),
        extended=INHERITED_HELD_OUT,
        job_spec=declare_job_spec(
            "hold_out_validation", lambda config: DecontaminateConfig.from_config(config, "validation")
        ),
    output:
        tables=get_split_tables("validation", CONFIG.all_task_names),
        origins=get_provenance_tables("validation"),
        counts=get_result_path(".cpift/held-out/validation.json"),
        summary=expand(get_result_path(".cpift/held-out/summaries/{task}.json"), task=CONFIG.all_task_names),
    log:
        get_log_path("hold_out_validation"),
    group:
        rule_resources.assign_group("hold_out_validation", "data", MAX_DATA_JOB_COUNT)
    conda:
        CONDA_ENVIRONMENT
    threads: rule_resources.estimate_threads()
    resources:
        **rule_resources.build_resources(DecontaminateConfig),
        gpu=0,
    params:
        launch=rule_resources.bind_launch_command(DecontaminateConfig),
    shell:
        RUN_STEP


rule hold_out_test:
    """Write each task's test table, without the rows that any task trains or validates on."""
    input:
        train=get_split_tables("train", CONFIG.all_task_names),
        prepared=lambda wildcards: get_preprocessed_sources("test"),
        extended=INHERITED_HELD_OUT,
        earlier_counts=rules.hold_out_validation.output.counts,
        job_spec=declare_job_spec("hold_out_test", lambda config: DecontaminateConfig.from_config(config, "test")),
    output:
        tables=get_split_tables("test", CONFIG.all_task_names),
        origins=get_provenance_tables("test"),
        counts=get_result_path(".cpift/held-out/test.json"),
        summary=expand(get_result_path("data/{task}/summary.json"), task=CONFIG.all_task_names),
    log:
        get_log_path("hold_out_test"),
    group:
        rule_resources.assign_group("hold_out_test", "data", MAX_DATA_JOB_COUNT)
    conda:
        CONDA_ENVIRONMENT
    threads: rule_resources.estimate_threads()
    resources:
        **rule_resources.build_resources(DecontaminateConfig),
        gpu=0,
    params:
        launch=rule_resources.bind_launch_command(DecontaminateConfig),
    shell:
        RUN_STEP


TRAIN_TABLES, VALIDATION_TABLES = get_split_tables("train", CONFIG.train_task_names), get_split_tables(
    "validation", CONFIG.train_task_names
)
DATA_SUMMARIES = rules.hold_out_test.output.summary


rule gate:
    """Run the preflight checks on every task, checkpoint and metric. All GPU jobs wait for this rule."""
    input:
        base=BASE_MODEL,
        summary=DATA_SUMMARIES,
        checkpoints=lambda wildcards: [get_probe_model(task) for task in CHECKPOINT_TASKS],
        compared=EXTERNAL_MODELS,
        benchmarks=BENCHMARK_DATA,
        retention_data=RETENTION_DATA,
        job_spec=declare_job_spec(
            "gate",
            lambda config: PreflightConfig.from_config(
                config, context.hardware, context.list_stale_workloads(), describes=False
            ),
        ),
    output:
        preflight_marker=touch(context.preflight_marker),
    log:
        get_log_path("gate"),
    localrule: True
    conda:
        CONDA_ENVIRONMENT
    resources:
        **rule_resources.build_resources(PreflightConfig),
        gpu=0,
    params:
        launch=rule_resources.bind_launch_command(PreflightConfig),
    shell:
        RUN_STEP


rule check:
    """Run the preflight checks, and print the rendered data and the estimated resources."""
    input:
        base=BASE_MODEL,
        summary=DATA_SUMMARIES,
        checkpoints=lambda wildcards: [get_probe_model(task) for task in CHECKPOINT_TASKS],
        compared=EXTERNAL_MODELS,
        benchmarks=BENCHMARK_DATA,
        retention_data=RETENTION_DATA,
        job_spec=declare_job_spec(
            "check",
            lambda config: PreflightConfig.from_config(
                config, context.hardware, context.list_stale_workloads(), describes=True
            ),
        ),
    log:
        get_log_path("check"),
    localrule: True
    conda:
        CONDA_ENVIRONMENT
    resources:
        **rule_resources.build_resources(PreflightConfig),
        gpu=0,
    params:
        launch=rule_resources.bind_launch_command(PreflightConfig),
    shell:
        RUN_STEP
