from cpift.steps.import_model import ImportModelConfig
from cpift.steps.import_run import ImportRunConfig

if CONFIG.extends:

    rule import_run:
        """Import the model, data and cores of the run that `extends` names."""
        input:
            job_spec=declare_job_spec("import_run", ImportRunConfig.from_config),
        output:
            base=directory(get_result_path(".cpift/base")),
            backbone=directory(get_result_path("backbone")),
            train=get_split_tables("train", sorted(CONFIG.inherited_tasks)),
            held_out=directory(get_result_path(".cpift/extended")),
            cores=expand(get_result_path("cores/{task}.parquet"), task=CONFIG.replay_task_names),
            deltas=expand(get_result_path("deltas/{task}.parquet"), task=CONFIG.replay_task_names),
        log:
            get_log_path("import_run"),
        localrule: True
        conda:
            CONDA_ENVIRONMENT
        resources:
            **rule_resources.build_resources(ImportRunConfig),
            gpu=0,
        params:
            launch=rule_resources.bind_launch_command(ImportRunConfig),
        shell:
            RUN_STEP

    BASE_MODEL, INHERITED_HELD_OUT = rules.import_run.output.base, rules.import_run.output.held_out

else:

    rule import_model:
        """Download and validate the base model, so that all other jobs can run offline."""
        input:
            job_spec=declare_job_spec("import_model", ImportModelConfig.from_config),
        output:
            base=directory(get_result_path(".cpift/base")),
        log:
            get_log_path("import_model"),
        localrule: True
        conda:
            CONDA_ENVIRONMENT
        resources:
            **rule_resources.build_resources(ImportModelConfig),
            gpu=0,
        params:
            launch=rule_resources.bind_launch_command(ImportModelConfig),
        shell:
            RUN_STEP

    BASE_MODEL, INHERITED_HELD_OUT = rules.import_model.output.base, []


rule import_compared:
    """Download an external model from `compare`, with its tokenizer and chat template."""
    input:
        job_spec=declare_job_spec("import_compared", ImportModelConfig.for_compared_model),
    output:
        base=directory(get_result_path(".cpift/compared/{model}")),
    log:
        get_log_path("import_compared-{model}"),
    wildcard_constraints:
        model=build_alternation(EXTERNAL_MODEL_NAMES),
    localrule: True
    conda:
        CONDA_ENVIRONMENT
    resources:
        **rule_resources.build_resources(ImportModelConfig),
        gpu=0,
    params:
        launch=rule_resources.bind_launch_command(ImportModelConfig),
    shell:
        RUN_STEP


EXTERNAL_MODELS = expand(rules.import_compared.output.base, model=EXTERNAL_MODEL_NAMES)
