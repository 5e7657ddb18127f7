from cpift.config.baselines import BASELINES, Ablation, TrainedBaseline
from cpift.config.methods import MergeMethodSpec
from cpift.steps.baseline import BaselineConfig
from cpift.steps.consolidate import ConsolidateConfig
from cpift.steps.elementwise_merge import ElementwiseMergeConfig
from cpift.steps.preprocess import PreprocessConfig
from cpift.steps.random_cores import RandomCoresConfig
from cpift.steps.search_scale import SearchScaleConfig


rule prepare_for_baselines:
    """Tokenize a task's training rows at `baseline.max_length`, if that exceeds CPI-FT's length limits."""
    input:
        base=BASE_MODEL,
        download=lambda wildcards: get_download(wildcards.task, "train"),
        job_spec=declare_job_spec("prepare_for_baselines", bind_hardware(PreprocessConfig.for_baselines)),
    output:
        train=get_result_path(".cpift/for-baselines/{task}/train.parquet"),
        prepared=directory(get_result_path(".cpift/for-baselines/{task}/prepared")),
    log:
        get_log_path("prepare_for_baselines-{task}"),
    wildcard_constraints:
        task=build_alternation(CONFIG.probe_task_names),
    conda:
        CONDA_ENVIRONMENT
    threads: rule_resources.estimate_threads(concurrent_job_count=len(CONFIG.probe_task_names))
    resources:
        **rule_resources.build_resources(PreprocessConfig),
        gpu=0,
    params:
        launch=rule_resources.bind_launch_command(PreprocessConfig),
    shell:
        RUN_STEP


rule baseline:
    """Train a baseline on the same number of tokens as all of CPI-FT's phases together."""
    input:
        base=BASE_MODEL,
        start=ORIGIN_MODEL if CONFIG.extends else BASE_MODEL,
        train=get_baseline_train_tables,
        budget_from=TRAIN_TABLES,
        validation=VALIDATION_TABLES,
        samples=lambda wildcards: BASE_SAMPLES if BASELINES[wildcards.name].replays_samples else RETAINED_SAMPLES,
        rates=get_searched_rates("baseline"),
        job_spec=declare_job_spec("baseline", BaselineConfig.from_config),
        preflight_marker=depend_on_preflight("baseline"),
    output:
        model=directory(get_seed_path("baselines/{name}")),
        steps=get_seed_path("training/baseline-{name}.parquet"),
        checks=get_seed_path("validation/baseline-{name}.parquet"),
    log:
        get_seed_log_path("baseline-{name}"),
    wildcard_constraints:
        name=build_alternation(CONFIG.get_baselines(TrainedBaseline)),
    conda:
        CONDA_ENVIRONMENT
    threads: rule_resources.estimate_threads()
    resources:
        **rule_resources.build_resources(BaselineConfig),
        gpu=rule_resources.estimate_gpus,
    params:
        launch=rule_resources.bind_launch_command(BaselineConfig),
    shell:
        RUN_STEP


rule search_merge:
    """Search for the scale of a merge baseline that has the lowest validation error."""
    input:
        base=BASE_MODEL,
        backbone=ORIGIN_MODEL,
        probes=get_all_probes,
        validation=VALIDATION_TABLES,
        job_spec=declare_job_spec("search_merge", SearchScaleConfig.for_baseline),
        preflight_marker=depend_on_preflight("search_merge"),
    output:
        table=get_seed_path("validation/scale-{name}.parquet"),
    log:
        get_seed_log_path("search_merge-{name}"),
    wildcard_constraints:
        name=build_alternation(CONFIG.get_baselines(MergeMethodSpec)),
    conda:
        CONDA_ENVIRONMENT
    threads: rule_resources.estimate_threads(concurrent_job_count=len(CONFIG.get_baselines(MergeMethodSpec)))
    resources:
        **rule_resources.build_resources(SearchScaleConfig),
        gpu=rule_resources.estimate_gpus,
    params:
        launch=rule_resources.bind_launch_command(SearchScaleConfig),
    shell:
        RUN_STEP


rule merge:
    """Merge the probes with a baseline method, such as TIES or DARE."""
    input:
        base=BASE_MODEL,
        backbone=ORIGIN_MODEL,
        probes=get_all_probes,
        chosen_in=get_merge_scale_table,
        job_spec=declare_job_spec("merge", ElementwiseMergeConfig.for_baseline),
    output:
        model=directory(get_seed_path("baselines/{name}")),
    log:
        get_seed_log_path("merge-{name}"),
    wildcard_constraints:
        name=build_alternation(CONFIG.get_baselines(MergeMethodSpec)),
    conda:
        CONDA_ENVIRONMENT
    threads: rule_resources.estimate_threads(concurrent_job_count=len(CONFIG.get_baselines(MergeMethodSpec)))
    resources:
        **rule_resources.build_resources(ElementwiseMergeConfig),
        gpu=0,
    params:
        launch=rule_resources.bind_launch_command(ElementwiseMergeConfig),
    shell:
        RUN_STEP


rule random_cores:
    """Sample a random core of the same size as a task's core, for the `random_cores` ablation."""
    input:
        base=BASE_MODEL,
        origin=ORIGIN_MODEL,
        probe=get_task_probe,
        true_core=get_seed_path("cores/{task}.parquet"),
        job_spec=declare_job_spec("random_cores", RandomCoresConfig.from_config),
    output:
        core=get_seed_path("{branch}cores/{task}.parquet"),
    log:
        get_seed_log_path("{branch}random_cores-{task}"),
    wildcard_constraints:
        branch=build_alternation(VARIANTS.list_ablation_prefixes("cores")),
        task=build_alternation(CONFIG.probe_task_names),
    conda:
        CONDA_ENVIRONMENT
    threads: rule_resources.estimate_threads(concurrent_job_count=len(CONFIG.probe_task_names))
    resources:
        **rule_resources.build_resources(RandomCoresConfig),
        gpu=0,
    params:
        launch=rule_resources.bind_launch_command(RandomCoresConfig),
    shell:
        RUN_STEP


rule ablation:
    """Consolidate an ablated variant of CPI-FT. The phases that the ablation does not affect are reused."""
    input:
        base=BASE_MODEL,
        fused=get_variant_fused,
        backbone=get_variant_backbone,
        train=TRAIN_TABLES,
        validation=VALIDATION_TABLES,
        summary=TRAINING_SUMMARIES,
        cores=get_variant_cores,
        clusters=get_variant_clusters,
        samples=RETAINED_SAMPLES,
        rates=get_searched_rates("consolidation"),
        job_spec=declare_job_spec("ablation", ConsolidateConfig.for_ablation),
        preflight_marker=depend_on_preflight("ablation"),
    output:
        model=directory(get_seed_path("baselines/{name}")),
        steps=get_seed_path("training/baseline-{name}.parquet"),
        checks=get_seed_path("validation/baseline-{name}.parquet"),
    log:
        get_seed_log_path("ablation-{name}"),
    wildcard_constraints:
        name=build_alternation(CONFIG.get_baselines(Ablation)),
    conda:
        CONDA_ENVIRONMENT
    threads: rule_resources.estimate_threads(concurrent_job_count=len(CONFIG.get_baselines(Ablation)))
    resources:
        **rule_resources.build_resources(ConsolidateConfig),
        gpu=rule_resources.estimate_gpus,
    params:
        launch=rule_resources.bind_launch_command(ConsolidateConfig),
    shell:
        RUN_STEP
