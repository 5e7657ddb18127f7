"""Look up the Slurm partition limits that apply to each rule."""

import os
from dataclasses import replace

from cpift.config import Config
from cpift.resources.hardware import find_partition_limits
from cpift.resources.slurm_limits import DESTINATION_RESOURCES, Destination
from cpift.resources.workload import PartitionLimits
from cpift.snakemake_integration.internals import SnakemakeInternals


def find_rule_limits(config: Config, internals: SnakemakeInternals) -> dict[str, PartitionLimits]:
    """Return the limits for each submitted rule whose destination is known before its jobs are."""
    settings, rule_limits = internals.executor_settings, {}
    plugin_selects_partition = getattr(settings, "partition_config", None) or os.getenv("SNAKEMAKE_SLURM_PARTITIONS")
    for rule, resource_names in internals.list_submitted_rules().items():
        resources = {name: internals.evaluate_resource(rule, name) for name in DESTINATION_RESOURCES}
        destination = Destination.from_resources(resources, settings)
        if not destination.partition and (plugin_selects_partition or "slurm_partition" in resource_names):
            continue
        overridden, gpu_model = internals.list_overridden_resources(rule), config.resources.gpu_model
        if "gpu_model" in overridden:
            gpu_model = internals.evaluate_resource(rule, "gpu_model")
        if limits := find_partition_limits(destination, gpu_model, uses_gpus="gpu_model" in resource_names):
            # A resource that the user overrides ignores the estimate, so the estimate is not checked against its limit.
            limits = replace(limits, node_bytes=None) if overridden & {"mem", "mem_mb", "mem_mb_per_cpu"} else limits
            rule_limits[rule] = replace(limits, node_gpus=None) if "gpu" in overridden else limits
    return rule_limits
