"""A simulated fine-tune, for tests that import or export checkpoints."""

import torch
from transformers import AutoModelForCausalLM


def simulate_fine_tune(base):
    """Load the model in `base` and add seeded noise to every parameter."""
    model = AutoModelForCausalLM.from_pretrained(base)
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data += 0.01 * torch.randn_like(parameter)
    return model
