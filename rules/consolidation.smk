from cpift.steps.consolidate import ConsolidateConfig
from cpift.steps.export import ExportConfig
from cpift.steps.select_best_variant import SelectBestVariantConfig

# Data statistics for the model card. They exclude test data, so that editing a test file retrains nothing.
TRAINING_SUMMARIES = expand(get_result_path(".cpift/held-out/summaries/{task}.json"), task=CONFIG.train_task_names)


rule consolidate:
    """Fine-tune the fused model briefly on each cluster, with the earlier clusters' cores frozen."""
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
        job_spec=declare_job_spec("consolidate", ConsolidateConfig.from_config),
        preflight_marker=depend_on_preflight("consolidate"),
    output:
        model=directory(get_seed_path("{branch}final")),
        steps=get_seed_path("{branch}training/consolidation.parquet"),
        checks=get_seed_path("{branch}validation/consolidation.parquet"),
        stages=directory(get_seed_path("{branch}stages")) if CONFIG.consolidation.keep_stages else [],
    log:
        get_seed_log_path("{branch}consolidate"),
    wildcard_constraints:
        branch=build_alternation(VARIANTS.list_sweep_prefixes("final")),
    conda:
        CONDA_ENVIRONMENT
    threads: rule_resources.estimate_threads(concurrent_job_count=len(VARIANTS.all))
    resources:
        **rule_resources.build_resources(ConsolidateConfig),
        gpu=rule_resources.estimate_gpus,
    params:
        launch=rule_resources.bind_launch_command(ConsolidateConfig),
    shell:
        RUN_STEP


rule export:
    """Export the difference between the final model and the base model as a PEFT adapter."""
    input:
        base=BASE_MODEL,
        final=get_seed_path("final"),
        job_spec=declare_job_spec("export", ExportConfig.from_config),
    output:
        adapter=directory(get_seed_path("adapter")),
    log:
        get_seed_log_path("export"),
    conda:
        CONDA_ENVIRONMENT
    threads: rule_resources.estimate_threads()
    resources:
        **rule_resources.build_resources(ExportConfig),
        gpu=0,
    params:
        launch=rule_resources.bind_launch_command(ExportConfig),
    shell:
        RUN_STEP


if VARIANTS.is_sweep:
    # Each variant's results under sweeps/, as (the kind of result that determines the directory, path in it).
    VARIANT_RESULTS = [
        *(("cores", f"{kind}/{task}.parquet") for kind in ("cores", "deltas") for task in CONFIG.probe_task_names),
        ("cores", "overlap.parquet"),
        ("clusters", "clusters.parquet"),
        *(("fused", path) for path in ("fused", "fusion.parquet")),
        *(("final", path) for path in ("final", "training/consolidation.parquet", "validation/consolidation.parquet")),
    ]
    if CONFIG.backbone_kind == "staged":
        VARIANT_RESULTS += [
            ("backbone", path) for path in ("backbone", "training/backbone.parquet", "validation/backbone.parquet")
        ]
    if set(CONFIG.fusion.omega) == {"auto"} and not CONFIG.recipe.is_layerwise:
        VARIANT_RESULTS += [("fused", "omega.parquet")]
    if CONFIG.consolidation.keep_stages:
        VARIANT_RESULTS += [("final", "stages")]

    rule choose:
        """Select the sweep variant with the lowest validation error as the run's result."""
        input:
            finals=get_results_of_all_variants([("final", "final")]),
            fusions=get_results_of_all_variants([("fused", "fusion.parquet")]),
            candidates=get_results_of_all_variants(VARIANT_RESULTS),
            job_spec=declare_job_spec("choose", SelectBestVariantConfig.from_config),
        output:
            table=get_seed_path("sweep.parquet"),
            chosen=[
                get_seed_path(path) if path.endswith(".parquet") else directory(get_seed_path(path))
                for _, path in VARIANT_RESULTS
            ],
        log:
            get_seed_log_path("choose"),
        localrule: True
        conda:
            CONDA_ENVIRONMENT
        resources:
            **rule_resources.build_resources(SelectBestVariantConfig),
            gpu=0,
        params:
            launch=rule_resources.bind_launch_command(SelectBestVariantConfig),
        shell:
            RUN_STEP
