from cpift.steps.cluster import ClusterConfig
from cpift.steps.cores import CoresConfig
from cpift.steps.overlap import OverlapConfig


rule cores:
    """Select a task's core: the parameter elements with the largest change in its probe."""
    input:
        base=BASE_MODEL,
        origin=ORIGIN_MODEL,
        probe=get_task_probe,
        job_spec=declare_job_spec("cores", CoresConfig.from_config),
    output:
        core=get_seed_path("{branch}cores/{task}.parquet"),
        deltas=get_seed_path("{branch}deltas/{task}.parquet"),
    log:
        get_seed_log_path("{branch}cores-{task}"),
    wildcard_constraints:
        branch=build_alternation(VARIANTS.list_sweep_prefixes("cores")),
        task=build_alternation(CONFIG.probe_task_names),
    group:
        rule_resources.assign_group("cores", "cores", len(CONFIG.probe_task_names) + 1)
    conda:
        CONDA_ENVIRONMENT
    threads: rule_resources.estimate_threads(concurrent_job_count=len(CONFIG.probe_task_names))
    resources:
        **rule_resources.build_resources(CoresConfig),
        gpu=0,
    params:
        launch=rule_resources.bind_launch_command(CoresConfig),
    shell:
        RUN_STEP


rule overlap:
    """Compute the Jaccard index of each pair of cores."""
    input:
        base=BASE_MODEL,
        cores=get_variant_cores,
        job_spec=declare_job_spec("overlap", OverlapConfig.from_config),
    output:
        table=get_seed_path("{branch}overlap.parquet"),
    log:
        get_seed_log_path("{branch}overlap"),
    wildcard_constraints:
        branch=build_alternation(VARIANTS.list_sweep_prefixes("cores")),
    group:
        rule_resources.assign_group("overlap", "cores", len(CONFIG.probe_task_names) + 1)
    conda:
        CONDA_ENVIRONMENT
    threads: rule_resources.estimate_threads()
    resources:
        **rule_resources.build_resources(OverlapConfig),
        gpu=0,
    params:
        launch=rule_resources.bind_launch_command(OverlapConfig),
    shell:
        RUN_STEP


rule cluster:
    """Cluster the tasks by core overlap, and order the clusters."""
    input:
        overlap=get_variant_overlap,
        job_spec=declare_job_spec("cluster", ClusterConfig.from_config),
    output:
        table=get_seed_path("{branch}clusters.parquet"),
    log:
        get_seed_log_path("{branch}cluster"),
    wildcard_constraints:
        branch=build_alternation(VARIANTS.list_sweep_prefixes("clusters")),
    localrule: True
    conda:
        CONDA_ENVIRONMENT
    resources:
        **rule_resources.build_resources(ClusterConfig),
        gpu=0,
    params:
        launch=rule_resources.bind_launch_command(ClusterConfig),
    shell:
        RUN_STEP
