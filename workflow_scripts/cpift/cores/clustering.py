"""Groups tasks into clusters by core overlap, and orders the clusters into training stages."""

from collections.abc import Sequence

from cpift.utils.parquet import Row
from cpift.utils.seeding import derive_seed


def cluster_tasks(
    tasks: Sequence[str],
    overlaps: Sequence[Row],
    threshold: float,
    order: Sequence[str],
    seed: int,
    inherited_tasks: Sequence[str] = (),
) -> list[Row]:
    """Return the rows of clusters.parquet: each task's cluster and stage, both numbered from 1.

    Clusters are the connected components of the task pairs whose Jaccard overlap is at least `threshold`. The
    `inherited_tasks`, which come from `extends`, form the first stage. Clusters with a task in `order` come next, in
    that order, and the rest follow in a seeded shuffle.
    """
    components, order = (
        {task: frozenset(inherited_tasks if task in inherited_tasks else [task]) for task in tasks},
        [*inherited_tasks, *order],
    )
    for pair in overlaps:
        if (
            pair["jaccard"] >= threshold
            and pair["task_a"] not in inherited_tasks
            and pair["task_b"] not in inherited_tasks
        ):
            joined = components[pair["task_a"]] | components[pair["task_b"]]
            components |= dict.fromkeys(joined, joined)
    clusters = sorted(sorted(cluster) for cluster in set(components.values()))

    def get_sort_key(cluster: list[str]) -> tuple[int, int]:
        order_index = min((order.index(task) for task in cluster if task in order), default=len(order))
        return order_index, derive_seed(seed, "order", *cluster)

    return [
        {"task": task, "cluster": clusters.index(cluster) + 1, "stage": stage}
        for stage, cluster in enumerate(sorted(clusters, key=get_sort_key), 1)
        for task in cluster
    ]


def group_tasks_by_stage(clusters: Sequence[Row]) -> list[list[str]]:
    """Return the task names of each stage, in stage order, from the rows of clusters.parquet."""
    stages = sorted({row["stage"] for row in clusters})
    return [sorted(row["task"] for row in clusters if row["stage"] == stage) for stage in stages]
