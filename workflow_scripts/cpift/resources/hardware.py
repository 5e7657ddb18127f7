"""Detect the hardware that jobs will run on: through Slurm on a cluster, and otherwise on the local machine."""

import re
from collections.abc import Mapping
from pathlib import Path

import psutil

from cpift.config import Config
from cpift.resources.gpu_devices import get_min_gpu_bytes, list_visible_gpus
from cpift.resources.slurm_limits import (
    Destination,
    find_nodes,
    find_partitions,
    find_time_limit,
    parse_limit,
)
from cpift.resources.workload import Hardware, PartitionLimits

_DEFAULT_NODE_GPUS, _DEFAULT_GPU_GB = 8, 80
_MAX_RUNTIME_MINUTES = 24 * 60
_TRAINING_RULES = "backbone", "probe", "consolidate", "baseline", "ablation"


def parse_gpu_count(gres: str, model: str | None = None) -> int:
    """Return the number of GPUs in the Slurm GRES string `gres`, counting only `model` if it is set.

    An example of `gres` is `gpu:a100:4(S:0-1),tmpspace:10G`.
    """
    entries = (entry.split(":") for entry in re.sub(r"\(.*?\)", "", gres).split(","))
    gpus = (words[-1] for words in entries if words[0] == "gpu" and (model is None or model in words))
    return sum(int(count) if count.isdigit() else 1 for count in gpus)


def find_partition_limits(destination: Destination, gpu_model: str | None, uses_gpus: bool) -> PartitionLimits | None:
    """Return the limits of the destination's largest node, or None if Slurm does not answer.

    With `uses_gpus`, the largest node is the one with the most GPUs of `gpu_model`; otherwise, with the most memory.
    """
    if (partitions := find_partitions(destination)) is None:
        return None
    nodes = [node for partition in partitions for node in find_nodes(destination, partition)]
    node = max(
        nodes, key=lambda node: (uses_gpus * parse_gpu_count(node.gres, gpu_model), node.memory_mb), default=None
    )
    node_counts = (min(int(row["TotalNodes"]), parse_limit(row["MaxNodes"])) for row in partitions)
    return PartitionLimits(
        partition=destination.partition or partitions[0]["PartitionName"],
        minutes=int(min(find_time_limit(destination), _MAX_RUNTIME_MINUTES)),
        node_count=int(max(node_counts, default=0)),
        node_cpus=node.cpus if node else None,
        # Where Slurm does not manage memory, it lists 1 MB for each node.
        node_bytes=node.memory_mb << 20 if node and node.memory_mb > 1 else None,
        node_gpus=parse_gpu_count(node.gres, gpu_model) if node else None,
    )


def get_host_memory_bytes() -> int:
    """Return the local machine's memory, or its cgroup's limit if that is lower."""
    limit = Path("/sys/fs/cgroup/memory.max")
    text = limit.read_text().strip() if limit.exists() else ""
    total: int = psutil.virtual_memory().total
    return min(total, int(text)) if text.isdigit() else total


def detect_hardware(
    config: Config, on_cluster: bool, cpus: int, rule_limits: Mapping[str, PartitionLimits] = frozendict()
) -> Hardware:
    resources, allows_gpus = config.resources, config.device != "cpu" and config.resources.gpus != 0
    gpu_counts = [limits.node_gpus for rule, limits in rule_limits.items() if rule in _TRAINING_RULES]
    detected_gpus = min(filter(None, gpu_counts), default=None) if on_cluster else len(list_visible_gpus())
    node_gpus = _DEFAULT_NODE_GPUS if detected_gpus is None else detected_gpus
    # The name of a MIG instance, and often of a whole GPU, includes its memory: `a100_1g.10gb`.
    size_in_name = re.search(r"(\d+)gb", resources.gpu_model or "", re.IGNORECASE)
    configured_bytes = int(1e9 * (resources.gpu_memory_gb or (int(size_in_name[1]) if size_in_name else 0)))
    gpu_bytes = configured_bytes if on_cluster else get_min_gpu_bytes() or configured_bytes
    # MIG instances cannot communicate through NCCL, so a job gets only one.
    names = [resources.gpu_model or ""] if on_cluster else list_visible_gpus()
    is_mig = any(re.search(r"^MIG-|\dg\.\d+gb", name) for name in names)
    return Hardware(
        cluster=on_cluster,
        cpus=cpus,
        uses_gpus=allows_gpus and bool(node_gpus or config.device == "cuda" or resources.gpus != "auto"),
        asked_gpus=resources.gpus if resources.gpus != "auto" else 1 if is_mig and allows_gpus else None,
        nodes=resources.nodes if on_cluster else 1,
        node_gpus=max(1, node_gpus),
        gpu_bytes=gpu_bytes or _DEFAULT_GPU_GB * 10**9,
        node_bytes=None if on_cluster else get_host_memory_bytes(),
        longest_minutes=_MAX_RUNTIME_MINUTES,
        training_jobs=resources.training_jobs,
        rule_limits=dict(rule_limits),
        assumed_fields=[name for name, value in (("node_gpus", detected_gpus), ("gpu_bytes", gpu_bytes)) if not value],
    )
