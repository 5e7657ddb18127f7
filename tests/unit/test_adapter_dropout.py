"""`lora.dropout`: its effect in each backend, exact resumption, and the cache key."""

import pytest
import torch

from cpift.config import parse_config
from cpift.errors import JobInterrupted
from cpift.steps.mixed_backbone import MixedBackboneConfig
from cpift.training.sampling import Stage
from lora_helpers import load_lora_model, save_and_read_weights, train_lora
from training_helpers import EXAMPLES, make_checkerboard_core


def load_model_with_random_adapter(base, kernels, is_masked, dropout):
    model = load_lora_model(base, kernels, dropout=dropout)
    generator = torch.Generator().manual_seed(0)
    for weight in model.weights.values():
        weight.normal_(0, 0.3, generator=generator)
    model.sync_compute_weights()
    model.freeze_elements((lambda block: torch.arange(0, block.size, 2).numpy()) if is_masked else None)
    return model.model_with_loss


@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize("kernels", [False, True])
def test_dropout_applies_only_in_training_and_separately_to_each_example(imported_model, kernels, is_masked):
    plain, dropped = (load_model_with_random_adapter(imported_model(), kernels, is_masked, rate) for rate in (0, 0.5))
    duplicates = [EXAMPLES[1], EXAMPLES[1]]
    expected = plain.train()(duplicates).losses
    torch.testing.assert_close(dropped.eval()(duplicates).losses, expected)
    first, second = dropped.train()(duplicates).losses.chunk(2)
    assert not torch.allclose(first, expected.chunk(2)[0], atol=1e-2)
    assert not torch.allclose(first, second, atol=1e-2)


def test_resumed_training_with_dropout_gives_identical_weights(imported_model, tmp_path):
    def train(name, dropout=0.3, **options):
        model = load_lora_model(imported_model(), dropout=dropout)
        cores = make_checkerboard_core(model, tmp_path / "core.parquet")
        stages = [Stage(EXAMPLES[:8]), Stage(EXAMPLES[:12], frozen_tasks=["first"])]
        train_lora(model, tmp_path / name, stages, cores=cores, **options)
        return save_and_read_weights(model, tmp_path / f"{name}-model")

    for _ in range(4):  # stop after each of the first four steps
        with pytest.raises(JobInterrupted):
            train("interrupted", stop_requested=lambda: True)
    expected = train("uninterrupted")
    torch.testing.assert_close(train("interrupted"), expected, rtol=0, atol=0)
    assert any(not torch.equal(weight, expected[name]) for name, weight in train("plain", dropout=0).items())


def test_dropout_is_in_the_cache_key_unless_it_is_zero():
    def get_lora_keys(**lora):
        config = parse_config({"model": "m", "tasks": [{"name": "a", "train": "a.jsonl"}], "lora": lora})
        fields = MixedBackboneConfig.from_config(config).get_cache_key_fields()
        return {key.removeprefix("lora.") for key in fields if key.startswith("lora.")}

    assert get_lora_keys() == get_lora_keys(dropout=0) == {"rank", "alpha", "modules", "quantize"}
    assert get_lora_keys(dropout=0.1) == {"rank", "alpha", "modules", "quantize", "dropout"}
