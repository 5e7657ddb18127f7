# The globals that all rule files use, and the input functions that select a result according to the config.

from cpift.cache.job_spec import flatten_paths
from cpift.config import HubSource
from cpift.config.benchmark_job import BENCHMARK_DATA_DIRECTORY
from cpift.config.evaluation_job import get_model_directories
from cpift.config.rate_search import MIXTURE_SEARCH, get_swept_rates, list_searched_tasks, list_searches
from cpift.config.sweep import Variants
from cpift.config.training_job import resolve_probe_flag
from cpift.data.task_sources import get_source_split, list_sources_up_to
from cpift.snakemake_integration.context import build_alternation, get_workflow_context
from cpift.snakemake_integration.rule_resources import RUN_STEP
from cpift.steps.elementwise_merge import ElementwiseMergeConfig
from cpift.steps.preprocess import has_longer_baselines
from cpift.steps.report import get_training_logs

context = get_workflow_context(config, workflow, rules)
get_result_path, get_log_path = context.declare_output, context.get_log_path
declare_job_spec, depend_on_preflight = context.declare_job_spec, context.depend_on_preflight
CONFIG, CONDA_ENVIRONMENT = context.config, "../envs/cpift.yaml"

# Estimates each job's GPUs, memory and runtime from the sizes of the model and the data.
rule_resources = context.rule_resources

# The wildcard `branch` is the directory prefix of one variant in a sweep or an ablation, and is otherwise empty.
VARIANTS = Variants(CONFIG)

# The wildcard `repeat` exists only with several seeds. It is the seed's directory prefix, and is empty for the first.
SEED_PREFIX = "{repeat}" if CONFIG.seeds[1:] else ""

CHECKPOINT_TASKS = [task for task in CONFIG.probe_task_names if CONFIG.get_task(task).checkpoint]
PREPROCESSED_TASKS = [task for task in CONFIG.all_task_names if task not in CONFIG.inherited_tasks]
EXTERNAL_MODEL_NAMES = [model.name for model in CONFIG.compare]
SEED_INDEPENDENT_MODELS = ["base", *EXTERNAL_MODEL_NAMES, *(["backbone"] if CONFIG.extends else [])]

BENCHMARK_DATA = get_result_path(BENCHMARK_DATA_DIRECTORY) if CONFIG.benchmarks else []
BENCHMARK_TABLE = get_result_path("benchmarks.parquet") if CONFIG.benchmarks else []
BASE_SAMPLES, RETENTION_SOURCE = get_result_path("retention"), CONFIG.retention and CONFIG.retention.data
RETAINED_SAMPLES = BASE_SAMPLES if CONFIG.retention_weight else []
RETENTION_DATA = get_result_path(".cpift/retention-data.parquet") if RETENTION_SOURCE else []


resource_scopes:
    turn="local",


wildcard_constraints:
    repeat=build_alternation(CONFIG.seeds_by_prefix),


# Paths


def get_seed_path(path):
    """Return the path pattern of a result that each seed has a separate copy of."""
    return get_result_path(SEED_PREFIX + path)


def get_seed_log_path(job_name):
    return get_log_path(SEED_PREFIX + job_name)


def format_path(pattern, wildcards, **values):
    """Fill `pattern` with `values` and the seed in `wildcards`, or the first seed if `wildcards` is None."""
    return pattern.format(repeat=getattr(wildcards, "repeat", ""), **values)


def bind_hardware(config_factory):
    """Return `config_factory` with `hardware` bound lazily, as it is unknown until all rules have been read."""
    return lambda config, **wildcards: config_factory(config, **wildcards, hardware=context.hardware)


# Data


def get_download(task, split):
    """Return the downloaded files of a split, or no input if its source is not a Hub dataset."""
    is_from_hub = isinstance(CONFIG.get_task(task).get_sources().get(split), HubSource)
    return rules.download.output.files.format(task=task, split=split) if is_from_hub else []


def get_preprocessed_source(task, source_split):
    """Return the directory of the tokenized rows from the task's `train`, `validation` or `test` source."""
    producer = rules.prepare if source_split == "train" else rules.prepare_held_out
    return producer.output.prepared.format(task=task, split=source_split)


@context.exit_on_user_error()
def get_preprocessed_sources(last_split):
    """Return all tasks' tokenized sources for the splits up to `last_split`. Which exist depends on the data files."""
    return [get_preprocessed_source(task, split) for task, split in list_sources_up_to(CONFIG, last_split)]


@context.exit_on_user_error()
def get_preprocessed_validation(wildcards):
    """Return the tokenized source that holds the task's validation rows."""
    return get_preprocessed_source(wildcards.task, get_source_split(CONFIG, wildcards.task, "validation"))


def get_probe_validation_table(wildcards):
    """Return the validation table of the task's probe, or no input if the probe does not use `keep_best`."""
    keeps_best = resolve_probe_flag(CONFIG, wildcards.task, "keep_best")
    return rules.hold_out_alone.output.table.format(task=wildcards.task) if keeps_best else []


def get_split_tables(split, tasks):
    return expand(get_result_path("data/{task}/{split}.parquet"), task=tasks, split=split)


def get_provenance_tables(split):
    """Return each task's table of the source file and row of every example in `split`."""
    return expand(get_result_path(".cpift/origins/{task}/{split}.parquet"), task=CONFIG.all_task_names, split=split)


def get_baseline_train_tables(wildcards):
    """Return CPI-FT's training table for each task, or a separate one where the baselines allow longer rows."""
    longer_tasks = [task for task in CONFIG.probe_task_names if has_longer_baselines(CONFIG, task)]
    return [
        (rules.prepare_for_baselines if task in longer_tasks else rules.prepare).output.train.format(task=task)
        for task in CONFIG.train_task_names
    ]


# Learning rates


def get_searched_rates(phase, task=None):
    """Return the selected rate of each search that `phase` depends on, or no input if the config sets its rate."""
    return [get_result_path(f".cpift/rates/{search}.json") for search in list_searches(CONFIG, phase, task)]


def get_trial_validation_tables(wildcards):
    """Return the validation tables that rank the rates of a sweep. Short trials use none."""
    if not get_swept_rates(CONFIG):
        return []
    if wildcards.task == MIXTURE_SEARCH:
        return get_split_tables("validation", list_searched_tasks(CONFIG, wildcards.task))
    return [rules.hold_out_alone.output.table.format(task=wildcards.task)]


# Probes


def get_probe_model(task, wildcards=None):
    """Return the trained probe of `task`, or the link to its `checkpoint` if the config sets one."""
    return format_path((rules.adopt if task in CHECKPOINT_TASKS else rules.probe).output.model, wildcards, task=task)


def get_task_probe(wildcards):
    return get_probe_model(wildcards.task, wildcards)


def get_all_probes(wildcards):
    return [get_probe_model(task, wildcards) for task in CONFIG.probe_task_names]


# Variants of a sweep or an ablation


def get_variant_prefix(result_kind, wildcards):
    """Return the directory prefix of the `result_kind` that the job's variant uses. Variants may share a result."""
    # The rule `ablation` has no `branch` wildcard. Its variant follows from the wildcard `name`.
    prefix = wildcards.branch if hasattr(wildcards, "branch") else VARIANTS.get_ablation_prefix(wildcards.name)
    return VARIANTS.get_source_prefix(result_kind, prefix)


def get_variant_cores(wildcards):
    """Return the core of each trained task. Cores inherited through `extends` are the same in every variant."""
    prefix = get_variant_prefix("cores", wildcards)
    return [
        (
            get_result_path(f"cores/{task}.parquet")
            if task in CONFIG.inherited_tasks
            else format_path(rules.cores.output.core, wildcards, branch=prefix, task=task)
        )
        for task in CONFIG.train_task_names
    ]


def get_variant_overlap(wildcards):
    return format_path(rules.overlap.output.table, wildcards, branch=get_variant_prefix("cores", wildcards))


def get_variant_clusters(wildcards):
    return format_path(rules.cluster.output.table, wildcards, branch=get_variant_prefix("clusters", wildcards))


def get_variant_backbone(wildcards):
    """Return the model that the probes are fused into."""
    if CONFIG.backbone_kind != "staged":
        return format_path(ORIGIN_MODEL, wildcards)
    return format_path(rules.backbone.output.model, wildcards, branch=get_variant_prefix("backbone", wildcards))


def get_variant_omega(wildcards):
    """Return the table that selects the fusion scale ω, or no input if the config sets ω to a number."""
    omega = VARIANTS.get_omega(wildcards.branch)
    if omega == "chosen":
        return format_path(rules.choose.output.table, wildcards)
    return format_path(rules.omega.output.table, wildcards, branch=wildcards.branch) if omega == "auto" else []


def get_variant_fused(wildcards):
    return format_path(rules.fuse.output.model, wildcards, branch=get_variant_prefix("fused", wildcards))


def get_results_of_all_variants(results):
    """Return every sweep variant's path for each (result kind, relative path) pair in `results`."""
    return [
        context.get_link_path(SEED_PREFIX + VARIANTS.get_prefix(kind, variant) + path)
        for variant in VARIANTS.all
        for kind, path in results
    ]


# Baselines and evaluation


def get_merge_scale_table(wildcards):
    """Return the search results for a merge baseline's scale, or no input if the config sets the scale."""
    is_searched = ElementwiseMergeConfig.for_baseline(CONFIG, wildcards.name).omega == "auto"
    return format_path(rules.search_merge.output.table, wildcards, name=wildcards.name) if is_searched else []


def get_model_directory(model, wildcards):
    """Return the directory of `model` for the seed in `wildcards`."""
    if model.startswith("probe-"):
        return get_probe_model(model.removeprefix("probe-"), wildcards)
    if model in SEED_INDEPENDENT_MODELS:
        return get_result_path(get_model_directories(CONFIG)[model])
    return format_path(get_seed_path(get_model_directories(CONFIG)[model]), wildcards)


def get_evaluated_model(wildcards):
    return get_model_directory(wildcards.model, wildcards)


def get_adapter_origin(wildcards):
    """Return the model that a LoRA probe's adapter applies to. Return no input for the base model or a non-adapter."""
    is_adapter = CONFIG.lora and wildcards.model.startswith("probe-")
    return format_path(ORIGIN_MODEL, wildcards) if is_adapter and ORIGIN_MODEL != BASE_MODEL else []


def get_prediction_tables(models):
    return [
        (get_result_path if model in SEED_INDEPENDENT_MODELS else get_seed_path)(f".cpift/outputs/{model}.parquet")
        for model in models
    ]


@context.exit_on_user_error()
def get_report_tables(wildcards):
    """Return the tables on training, cores, fusion and model selection from the jobs upstream of the scores."""
    prefixes = ("training/", "validation/", "deltas/", "overlap.", "clusters.", "fusion.", "omega.", "sweep.")
    upstream_jobs = context.job_graph.get_transitive_dependencies("scores.parquet")
    tables = {path for job in upstream_jobs for path in flatten_paths(job.outputs) if path.startswith(prefixes)}
    tables.update(*get_training_logs(CONFIG).values())
    return [get_result_path(path) for path in sorted(tables)]
