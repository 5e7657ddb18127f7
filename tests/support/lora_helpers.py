"""Build, train and save LoRA models in tests."""

import torch
from transformers import AutoModelForCausalLM

from cpift.checkpoint.safetensors_io import Checkpoint, get_fp32_dtypes
from cpift.config.schema import Lora
from cpift.models.lora.model import LoraModel
from cpift.models.runtime import Runtime
from cpift.training.lora_trainer import LoraTrainer
from running import load_weights
from training_helpers import make_trainer


def load_reference_model(directory, **options):
    """Load a model with transformers and eager attention, as some versions otherwise skip Gemma 2's score cap."""
    return AutoModelForCausalLM.from_pretrained(directory, attn_implementation="eager", **options)


def load_lora_model(base, kernels=True, dtype=torch.float32, runtime=None, **lora):
    runtime = runtime or Runtime(torch.device("cpu"), dtype, cpu_kernels=kernels)
    model = LoraModel(base, runtime, Lora(**{"rank": 3, "alpha": 5} | lora))
    model.load_weights(Checkpoint(base, model.manifest).read_block)
    return model


def train_lora(model, directory, stages, **options):
    return LoraTrainer(**vars(make_trainer(model, directory, **options))).run(stages)


def save_and_read_weights(model, directory):
    model.save_checkpoint(directory, get_fp32_dtypes(model.manifest))
    return load_weights(directory)


def compute_reference_loss(model, example):
    ids = torch.tensor(example.input_ids).long()[None]
    return model(ids, labels=ids.masked_fill(~torch.tensor(example.loss_mask), -100)).loss
