"""TRL's settings in the comparisons, and the throughput of TRL and cpift from their step logs."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

WARM_UP_STEPS = 3
SEQUENTIAL_SAMPLING = {"train_sampling_strategy": "sequential"}
_KEEP_ACTIVATIONS = {"gradient_checkpointing": False}
# These runs also use the allocator settings of cpift's workers.
TUNED = {
    "grouped": _KEEP_ACTIVATIONS | {"train_sampling_strategy": "group_by_length"},
    "padding-free": _KEEP_ACTIVATIONS | SEQUENTIAL_SAMPLING | {"padding_free": True, "max_length": None},
    "compiled": _KEEP_ACTIVATIONS | {"train_sampling_strategy": "group_by_length", "torch_compile": True},
}


def compute_trl_throughput(measurements: Mapping[str, Any]) -> float:
    """Return tokens per second, excluding steps over three times the median time per token, such as recompilations."""
    tokens, seconds = (
        np.diff([step[key] for step in measurements["steps"][WARM_UP_STEPS - 1 :]]) for key in ("tokens", "clock")
    )
    is_regular = seconds / tokens < 3 * np.median(seconds / tokens)
    return float(tokens[is_regular].sum() / seconds[is_regular].sum())


def compute_cpift_throughput(steps: pd.DataFrame) -> float:
    return float(steps["tokens"][WARM_UP_STEPS:].sum() / steps["seconds"][WARM_UP_STEPS:].sum())
