from cpift.config.training_job import get_balanced_tasks
from cpift.steps.decontaminate_probe_validation import DecontaminateProbeValidationConfig
from cpift.steps.import_checkpoint import ImportCheckpointConfig
from cpift.steps.probe import ProbeConfig


rule hold_out_alone:
    """Write a probe's validation table, without its task's training rows. Other tasks do not affect it."""
    input:
        train=rules.prepare.output.train,
        prepared_train=rules.prepare.output.prepared,
        prepared_validation=get_preprocessed_validation,
        job_spec=declare_job_spec("hold_out_alone", DecontaminateProbeValidationConfig.from_config),
    output:
        table=get_result_path(".cpift/held-out/alone/{task}.parquet"),
    log:
        get_log_path("hold_out_alone-{task}"),
    wildcard_constraints:
        task=build_alternation(CONFIG.probe_task_names),
    conda:
        CONDA_ENVIRONMENT
    resources:
        **rule_resources.build_resources(DecontaminateProbeValidationConfig),
        gpu=0,
    params:
        launch=rule_resources.bind_launch_command(DecontaminateProbeValidationConfig),
    shell:
        RUN_STEP


rule probe:
    """Fine-tune the origin model on one task."""
    input:
        base=BASE_MODEL,
        origin=ORIGIN_MODEL,
        train=rules.prepare.output.train,
        validation=get_probe_validation_table,
        balanced_among=get_split_tables("train", get_balanced_tasks(CONFIG)),
        frozen=expand(get_result_path("cores/{task}.parquet"), task=CONFIG.replay_task_names),
        rates=lambda wildcards: get_searched_rates("probe", wildcards.task),
        job_spec=declare_job_spec("probe", ProbeConfig.from_config),
        preflight_marker=depend_on_preflight("probe"),
    output:
        model=directory(get_seed_path("probes/{task}")),
        steps=get_seed_path("training/probe-{task}.parquet"),
        checks=get_seed_path("validation/probe-{task}.parquet"),
    log:
        get_seed_log_path("probe-{task}"),
    wildcard_constraints:
        task=build_alternation(task for task in CONFIG.probe_task_names if task not in CHECKPOINT_TASKS),
    conda:
        CONDA_ENVIRONMENT
    threads: rule_resources.estimate_threads(concurrent_job_count=len(CONFIG.probe_task_names) - len(CHECKPOINT_TASKS))
    resources:
        **rule_resources.build_resources(ProbeConfig),
        gpu=rule_resources.estimate_gpus,
    params:
        launch=rule_resources.bind_launch_command(ProbeConfig),
    shell:
        RUN_STEP


rule adopt:
    """Validate a task's `checkpoint` against the base model, and link to it as that task's probe."""
    input:
        base=BASE_MODEL,
        job_spec=declare_job_spec("adopt", ImportCheckpointConfig.from_config),
    output:
        model=directory(get_result_path(".cpift/checkpoints/{task}")),
    log:
        get_log_path("adopt-{task}"),
    wildcard_constraints:
        task=build_alternation(CHECKPOINT_TASKS),
    priority: 1  # Reject an invalid checkpoint before longer jobs start.
    localrule: True
    conda:
        CONDA_ENVIRONMENT
    resources:
        **rule_resources.build_resources(ImportCheckpointConfig),
        gpu=0,
    params:
        launch=rule_resources.bind_launch_command(ImportCheckpointConfig),
    shell:
        RUN_STEP
