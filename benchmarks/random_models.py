"""Llama models with random weights, and random examples, for offline GPU benchmarks."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from cpift.checkpoint.safetensors_io import Checkpoint
from cpift.config.phase_defaults import Hyperparameters
from cpift.config.schema import Lora
from cpift.data.dataset import Example
from cpift.models.importing.base_model import import_base_model
from cpift.models.lora.model import LoraModel
from cpift.models.model import LoadedModel
from cpift.models.runtime import Runtime
from cpift.training.checkpointing import CheckpointManager
from cpift.training.lora_trainer import LoraTrainer
from cpift.training.sampling import Stage
from cpift.training.trainer import Trainer

_KEYS = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"
# The shapes of Llama-3.2-1B and Mistral-7B.
_SIZES = {
    "tiny": (128, 512, 2, 2, 1, 256),
    "1B": (2048, 8192, 16, 32, 8, 128256),
    "7B": (4096, 14336, 32, 32, 8, 32768),
}


def create_random_llama(directory: Path, size: str, device: torch.device | str = "cpu") -> Path:
    config = LlamaConfig(tie_word_embeddings=size != "7B", **dict(zip(_KEYS.split(), _SIZES[size], strict=True)))
    torch.manual_seed(0)
    with torch.device(device):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(directory / "source")
    words = Tokenizer(models.WordLevel({"</s>": 0, "a": 1}, unk_token="a"))
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>").save_pretrained(directory / "source")
    import_base_model(str(directory / "source"), None, None, False, directory / "base")
    return directory / "base"


def make_random_examples(count: int, min_length: int, max_length: int) -> list[Example]:
    generator = np.random.default_rng(0)
    lengths = generator.integers(min_length, max_length + 1, count)
    return [Example(generator.integers(0, 200, n), np.arange(n) > 0.4 * n) for n in lengths]


def load_model(base: Path, runtime: Runtime, lora: Lora | None = None, for_training: bool = True) -> LoadedModel:
    model = LoraModel(base, runtime, lora) if lora else LoadedModel(base, runtime, for_training)
    model.load_weights(Checkpoint(base, model.manifest).read_block, torch.get_num_threads())
    return model


def train_model(model: LoadedModel, directory: Path, stage: Stage, batch_size: int, **options: Any) -> pd.DataFrame:
    settings = Hyperparameters(1e-4, 1, 1, batch_size, 1024, weight_decay=0.1, warmup=0.1, max_grad_norm=1)
    trainer_class = LoraTrainer if model.lora else Trainer
    trainer = trainer_class(model, settings, CheckpointManager(directory, model.runtime), 0, 10**6, **options)
    return pd.DataFrame(trainer.run([stage]).steps)
