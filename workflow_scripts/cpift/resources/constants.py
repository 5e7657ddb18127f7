"""Memory, disk and time constants that the resource estimates and the running jobs share."""

GIB = 1 << 30
# Working memory of a CPU job. It does not depend on free memory, so that micro-batches are reproducible.
CPU_WORKING_BYTES = 4 * GIB
# Evaluation on a CPU keeps a second copy of weights up to this size.
MAX_CPU_WEIGHT_COPY_BYTES = GIB
# Cost of one calibration token, in training tokens: about six forward passes, with the regression's products.
CALIBRATION_COST = 2
# Cost of one token that the base model writes, in training tokens: it is generated, then scored.
SAMPLING_COST = 1
# Elements per chunk of logits, and of attention scores for a model that has no fused attention kernel.
LOGITS_PER_CHUNK = 1 << 26
MAX_GENERATION_BATCH_SIZE = 512
MAX_LABEL_ERROR_ROWS = 10_000  # training rows per task that are checked for label errors
# Fraction of its planned working memory that a job uses, indexed by its number of out-of-memory errors so far.
WORKING_MEMORY_FRACTIONS = 1, 1 / 2, 1 / 4, 0
# A deliberately low estimate, as for a busy shared file system.
DISK_BYTES_PER_SECOND = 2e8
# Limits the work lost when a node fails without a signal, as a large model takes long to reach `save_every_steps`.
MAX_SECONDS_BETWEEN_SAVES = 1800


def get_cpu_working_bytes(parameter_count: int) -> int:
    """Return the memory that a CPU job requests in addition to its weights. Generation uses it for the KV cache."""
    return min(CPU_WORKING_BYTES, 16 * parameter_count)


def get_usable_gpu_bytes(total_bytes: float) -> int:
    """Return a GPU's `total_bytes` minus allocator fragmentation and the overhead of CUDA and NCCL."""
    return int(0.95 * total_bytes) - GIB
