"""A GPU simulated in Python, for testing the CUDA code path. It stays installed until the process exits."""

import os
import sys


def install_for_worker():
    """Install the device. OUT_OF_MEMORY_IN, as `job:rank:step`, makes that step raise OOM on the first attempt."""
    import torch

    from simulated import device

    gpu = device.install()
    job, rank, step = os.environ.get("OUT_OF_MEMORY_IN", "::0").split(":")
    if any(word.endswith(f"/{job}/order.json") for word in sys.orig_argv + sys.argv) and rank == os.environ.get(
        "RANK", "0"
    ):
        is_first_attempt = "--oom-count=0" in sys.orig_argv + sys.argv or step == "always"
        # Each step makes two calls to the optimizer: for the weights that decay, and for the others.
        updates = 0 if step == "always" else 2 * (int(step) - 1)

        def fails(func):
            in_training = func.name() == "aten::nll_loss_forward" and torch.is_grad_enabled()
            return is_first_attempt and in_training and gpu.calls["aten::_fused_adamw_"] >= updates

        gpu.fails = fails
