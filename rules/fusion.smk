from cpift.config.methods import MERGE_METHODS
from cpift.steps.elementwise_merge import ElementwiseMergeConfig
from cpift.steps.layerwise_merge import LayerwiseMergeConfig
from cpift.steps.search_scale import SearchScaleConfig

if CONFIG.recipe.is_layerwise:
    NEEDS_CALIBRATION_DATA = MERGE_METHODS[CONFIG.fusion_method].needs_calibration_data

    rule fuse:
        """Transplant the cores, and fit the remaining weights to the probes, one layer at a time."""
        input:
            base=BASE_MODEL,
            origin=ORIGIN_MODEL,
            probes=get_all_probes,
            cores=get_variant_cores,
            train=TRAIN_TABLES if NEEDS_CALIBRATION_DATA else [],
            samples=RETAINED_SAMPLES,
            job_spec=declare_job_spec("fuse", LayerwiseMergeConfig.from_config),
            preflight_marker=depend_on_preflight("fuse") if CONFIG.has_data else [],
        output:
            model=directory(get_seed_path("{branch}fused")),
            table=get_seed_path("{branch}fusion.parquet"),
        log:
            get_seed_log_path("{branch}fuse"),
        wildcard_constraints:
            branch=build_alternation(VARIANTS.list_all_prefixes("fused")),
        conda:
            CONDA_ENVIRONMENT
        threads: rule_resources.estimate_threads(concurrent_job_count=len(VARIANTS.list_all_prefixes("fused")))
        resources:
            **rule_resources.build_resources(LayerwiseMergeConfig),
            gpu=rule_resources.estimate_gpus,
        params:
            launch=rule_resources.bind_launch_command(LayerwiseMergeConfig),
        shell:
            RUN_STEP

else:

    rule omega:
        """Search for the fusion scale ω with the lowest validation error."""
        input:
            base=BASE_MODEL,
            backbone=get_variant_backbone,
            probes=get_all_probes,
            cores=get_variant_cores,
            validation=VALIDATION_TABLES,
            job_spec=declare_job_spec("omega", SearchScaleConfig.for_fusion),
            preflight_marker=depend_on_preflight("omega"),
        output:
            table=get_seed_path("{branch}omega.parquet"),
        log:
            get_seed_log_path("{branch}omega"),
        wildcard_constraints:
            branch=build_alternation(VARIANTS.list_all_prefixes("fused")),
        conda:
            CONDA_ENVIRONMENT
        threads: rule_resources.estimate_threads(concurrent_job_count=len(VARIANTS.list_all_prefixes("fused")))
        resources:
            **rule_resources.build_resources(SearchScaleConfig),
            gpu=rule_resources.estimate_gpus,
        params:
            launch=rule_resources.bind_launch_command(SearchScaleConfig),
        shell:
            RUN_STEP

    rule fuse:
        """Transplant the cores into the backbone, and merge the remaining weights element-wise."""
        input:
            base=BASE_MODEL,
            backbone=get_variant_backbone,
            probes=get_all_probes,
            cores=get_variant_cores,
            chosen_in=get_variant_omega,
            job_spec=declare_job_spec("fuse", ElementwiseMergeConfig.for_fusion),
        output:
            model=directory(get_seed_path("{branch}fused")),
            table=get_seed_path("{branch}fusion.parquet"),
        log:
            get_seed_log_path("{branch}fuse"),
        wildcard_constraints:
            branch=build_alternation(VARIANTS.list_all_prefixes("fused")),
        conda:
            CONDA_ENVIRONMENT
        threads: rule_resources.estimate_threads(concurrent_job_count=len(VARIANTS.list_all_prefixes("fused")))
        resources:
            **rule_resources.build_resources(ElementwiseMergeConfig),
            gpu=0,
        params:
            launch=rule_resources.bind_launch_command(ElementwiseMergeConfig),
        shell:
            RUN_STEP
