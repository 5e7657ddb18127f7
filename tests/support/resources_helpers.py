"""Example hardware and workloads for tests of the resource estimates."""

from cpift.resources.workload import Hardware, TrainingWorkload, Workload

CLUSTER = Hardware(
    cluster=True, cpus=2, uses_gpus=True, asked_gpus=None, nodes=1, node_gpus=8, gpu_bytes=80 * 10**9,
    node_bytes=None, longest_minutes=1440, training_jobs=None,
)  # fmt: skip
TRAINING = TrainingWorkload(
    passes={"a": 1}, repeats_small_task=False, batch_size=16, max_length=2048, frozen_share=0, save_every_steps=500,
    keeps_best=False,
)  # fmt: skip
PROBE = Workload(title="probe a", work="training", training=TRAINING, tasks={"train": ["a"]}, result_bytes=4)
