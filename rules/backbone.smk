from cpift.steps.mixed_backbone import MixedBackboneConfig
from cpift.steps.staged_backbone import StagedBackboneConfig

if CONFIG.backbone_kind == "mixed":

    rule backbone:
        """Fine-tune the base model on a mixture of all tasks. The probes start from the result."""
        input:
            base=BASE_MODEL,
            train=TRAIN_TABLES,
            samples=RETAINED_SAMPLES,
            rates=get_searched_rates("backbone"),
            job_spec=declare_job_spec("backbone", MixedBackboneConfig.from_config),
            preflight_marker=depend_on_preflight("backbone"),
        output:
            model=directory(get_seed_path("backbone")),
            steps=get_seed_path("training/backbone.parquet"),
            checks=get_seed_path("validation/backbone.parquet"),
        log:
            get_seed_log_path("backbone"),
        conda:
            CONDA_ENVIRONMENT
        threads: rule_resources.estimate_threads()
        resources:
            **rule_resources.build_resources(MixedBackboneConfig),
            gpu=rule_resources.estimate_gpus,
        params:
            launch=rule_resources.bind_launch_command(MixedBackboneConfig),
        shell:
            RUN_STEP

elif CONFIG.backbone_kind == "staged":

    rule backbone:
        """Fine-tune the base model on one cluster at a time, with the earlier clusters' cores frozen."""
        input:
            base=BASE_MODEL,
            train=TRAIN_TABLES,
            validation=VALIDATION_TABLES,
            cores=get_variant_cores,
            clusters=get_variant_clusters,
            rates=get_searched_rates("backbone"),
            job_spec=declare_job_spec("backbone", StagedBackboneConfig.from_config),
            preflight_marker=depend_on_preflight("backbone"),
        output:
            model=directory(get_seed_path("{branch}backbone")),
            steps=get_seed_path("{branch}training/backbone.parquet"),
            checks=get_seed_path("{branch}validation/backbone.parquet"),
        log:
            get_seed_log_path("{branch}backbone"),
        wildcard_constraints:
            branch=build_alternation(VARIANTS.list_all_prefixes("backbone")),
        conda:
            CONDA_ENVIRONMENT
        threads: rule_resources.estimate_threads(concurrent_job_count=len(VARIANTS.list_all_prefixes("backbone")))
        resources:
            **rule_resources.build_resources(StagedBackboneConfig),
            gpu=rule_resources.estimate_gpus,
        params:
            launch=rule_resources.bind_launch_command(StagedBackboneConfig),
        shell:
            RUN_STEP


# The model that the probes start from, and that their weight deltas are relative to.
ORIGIN_MODEL = {"mixed": get_seed_path("backbone"), "extended": get_result_path("backbone")}.get(
    CONFIG.backbone_kind, BASE_MODEL
)
