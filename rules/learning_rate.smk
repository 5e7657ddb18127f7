from cpift.config.rate_search import MIXTURE_SEARCH, count_trials, list_searched_tasks
from cpift.steps.rate_trial import RateTrialConfig
from cpift.steps.select_rate import SelectRateConfig

# The wildcard `task` names a search: one task's, for its independent probe, or that of all tasks together.
SEARCHES = build_alternation([MIXTURE_SEARCH, *CONFIG.probe_task_names])


rule rate_trial:
    """Train at one learning rate of a search."""
    input:
        base=BASE_MODEL,
        origin=get_result_path("backbone") if CONFIG.extends else BASE_MODEL,
        train=lambda wildcards: get_split_tables("train", list_searched_tasks(CONFIG, wildcards.task)),
        validation=get_trial_validation_tables,
        job_spec=declare_job_spec("rate_trial", RateTrialConfig.from_config),
        preflight_marker=depend_on_preflight("rate_trial"),
    output:
        result=get_result_path(".cpift/rate-trials/{task}/{index}.parquet"),
    log:
        get_log_path("rate_trial-{task}-{index}"),
    wildcard_constraints:
        task=SEARCHES,
        index=build_alternation(map(str, range(count_trials(CONFIG)))),
    conda:
        CONDA_ENVIRONMENT
    threads: rule_resources.estimate_threads(concurrent_job_count=count_trials(CONFIG))
    resources:
        **rule_resources.build_resources(RateTrialConfig),
        gpu=rule_resources.estimate_gpus,
    params:
        launch=rule_resources.bind_launch_command(RateTrialConfig),
    shell:
        RUN_STEP


rule select_rate:
    """Select a learning rate from the trials of one search."""
    input:
        trials=lambda wildcards: expand(
            rules.rate_trial.output.result, task=wildcards.task, index=range(count_trials(CONFIG))
        ),
        job_spec=declare_job_spec("select_rate", SelectRateConfig.from_config),
    output:
        table=get_result_path("learning_rates/{task}.parquet"),
        rate=get_result_path(".cpift/rates/{task}.json"),
    log:
        get_log_path("select_rate-{task}"),
    wildcard_constraints:
        task=SEARCHES,
    localrule: True
    conda:
        CONDA_ENVIRONMENT
    resources:
        **rule_resources.build_resources(SelectRateConfig),
        gpu=0,
    params:
        launch=rule_resources.bind_launch_command(SelectRateConfig),
    shell:
        RUN_STEP
