"""Read the limits that Slurm applies to a job: those of its partition, its QOS and the user's association."""

import getpass
import os
import re
from collections.abc import Mapping
from functools import cache
from math import inf
from typing import Any, NamedTuple, Self

from cpift.resources.slurm import parse_duration_seconds, read_slurm_output

SlurmRow = dict[str, str]

_CLUSTER_RESOURCES = "cluster", "clusters", "slurm_cluster"  # synonyms in Snakemake's Slurm plugin
DESTINATION_RESOURCES = "slurm_partition", "qos", "slurm_account", *_CLUSTER_RESOURCES


class Destination(NamedTuple):
    """Where a job is submitted. An empty field stands for Slurm's default."""

    partition: str = ""  # may list several, separated by commas
    qos: str = ""
    account: str = ""
    cluster: str = ""

    @classmethod
    def from_resources(cls, resources: Mapping[str, Any], executor_settings: object) -> Self:
        """Resolve a job's Snakemake resources with the precedence that the plugin and sbatch apply."""
        qos = getattr(executor_settings, "qos", None) or resources.get("qos") or os.environ.get("SBATCH_QOS")
        account = resources.get("slurm_account") or os.environ.get("SBATCH_ACCOUNT")
        cluster = next(filter(None, map(resources.get, _CLUSTER_RESOURCES)), None)
        first_account = re.split(r"[,\s]", str(account or ""))[0]
        return cls(
            str(resources.get("slurm_partition") or ""), str(qos or "").lower(), first_account.lower(), cluster or ""
        )


class Node(NamedTuple):
    gres: str
    memory_mb: int
    cpus: int


@cache
def _query_cluster(cluster: str, program: str, *arguments: str) -> list[str]:
    return read_slurm_output(program, *([f"--clusters={cluster}"] if cluster else []), *arguments).splitlines()


def _query_accounting(entity: str, columns: str, *conditions: str) -> list[SlurmRow]:
    """Return the rows of `sacctmgr show`. There are none on a cluster without accounting."""
    lines = _query_cluster(
        "", "sacctmgr", "--noheader", "--parsable2", "show", entity, *conditions, f"format={columns}"
    )
    return [dict(zip(columns.split(","), line.split("|"), strict=False)) for line in lines if "|" in line]


def find_partitions(destination: Destination) -> list[SlurmRow] | None:
    """Return the settings of the destination's partitions that exist, or None if Slurm does not answer."""
    lines = _query_cluster(destination.cluster, "scontrol", "--all", "--oneliner", "show", "partitions")
    partitions = [dict(re.findall(r"(\w+)=(\S*)", line)) for line in lines if line.startswith("PartitionName=")]
    if not partitions:
        return None
    if destination.partition:
        return [row for row in partitions if row["PartitionName"] in destination.partition.split(",")]
    # Without a default partition, a site's submit plugin chooses one.
    return [row for row in partitions if row["Default"] == "YES"] or None


def find_nodes(destination: Destination, partition: SlurmRow) -> list[Node]:
    """Return each kind of node in `partition`, with its memory and CPUs reduced to what the partition allows."""
    lines = _query_cluster(destination.cluster, "sinfo", "--all", "--noheader", "--exact", "--format=%R|%G|%m|%c")
    max_memory, max_cpus = (parse_limit(partition[key]) for key in ("MaxMemPerNode", "MaxCPUsPerNode"))
    rows = (line.split("|")[1:] for line in lines if line.startswith(f"{partition['PartitionName']}|"))
    return [
        Node(gres, int(min(int(memory.rstrip("+")), max_memory)), int(min(int(cpus.rstrip("+")), max_cpus)))
        for gres, memory, cpus in rows
    ]


def parse_limit(value: str) -> float:
    """Parse a partition's numeric limit. Both `UNLIMITED` and 0 mean that there is none."""
    return (int(value) if value.isdigit() else 0) or inf


def find_time_limit(destination: Destination) -> float:
    """Return the minutes that a job may request in all of the destination's partitions; infinite if unknown."""
    partitions = find_partitions(destination) or ()
    return min((_find_max_seconds(destination, partition) / 60 for partition in partitions), default=inf)


def _find_max_seconds(destination: Destination, partition: SlurmRow) -> float:
    """Apply Slurm's precedence: the first `MaxWall` that is set counts, and so does the partition's `MaxTime`."""
    qos_by_name = {row["Name"]: row for row in _query_accounting("qos", "Name,MaxWall,Flags")}
    association = _find_association(destination, partition["PartitionName"]) if qos_by_name else {}
    allowed_qos = association.get("QOS", "").split(",")
    default_qos = association.get("DefaultQOS") or (allowed_qos[0] if len(allowed_qos) == 1 else "") or "normal"
    job_qos, partition_qos = (qos_by_name.get(name, {}) for name in (destination.qos or default_qos, partition["QoS"]))
    flags = job_qos.get("Flags", "").split(",")
    ranked = (job_qos, partition_qos) if "OverPartQOS" in flags else (partition_qos, job_qos)
    max_wall = parse_duration_seconds(next(filter(None, (row.get("MaxWall") for row in (*ranked, association))), ""))
    return max_wall if "PartitionTimeLimit" in flags else min(max_wall, parse_duration_seconds(partition["MaxTime"]))


def _find_association(destination: Destination, partition_name: str) -> SlurmRow:
    """Return the user's association for the destination. One for this partition precedes a general one."""
    user = getpass.getuser()
    settings = "\n".join(_query_cluster(destination.cluster, "scontrol", "show", "config"))
    conditions = [f"cluster={name}" for name in re.findall(r"^ClusterName\s*= (\S+)", settings, re.MULTILINE)]
    default_accounts = (row["DefaultAccount"] for row in _query_accounting("user", "User,DefaultAccount", user))
    account = destination.account or next(default_accounts, "")
    rows = _query_accounting("associations", "Account,Partition,DefaultQOS,QOS,MaxWall", f"user={user}", *conditions)
    by_partition = {row["Partition"]: row for row in rows if row["Account"] == account}
    return by_partition.get(partition_name.lower()) or by_partition.get("", {})
