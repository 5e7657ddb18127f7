"""Loading, packing, losses, generation and saving, compared with transformers."""

import json
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from cpift.checkpoint.manifest import Manifest
from cpift.data.dataset import Example
from cpift.errors import UserError
from cpift.evaluation.generation import GenerationRequest, generate_tokens
from cpift.evaluation.predict import compute_likelihoods, decode_greedy_answers
from cpift.models.backends.bucketed_attention import BucketedAttention
from cpift.models.backends.generation import decode_in_batches
from cpift.models.backends.model_modes import generation_mode
from cpift.models.backends.padded import PaddedBackend
from cpift.models.backends.padded_decoding import PaddedDecodeState
from cpift.models.importing.base_model import import_base_model
from cpift.resources import constants
from running import assert_same_weights, load_weights
from tiny import (
    FAMILIES,
    UNPACKABLE_FAMILIES,
    add_shared_prefixes,
    import_tiny_model,
    load_model,
    make_model,
    make_random_examples,
)

LENGTHS = [9, 2, 130, 17, 70, 75]


def load_reference_model(directory):
    return AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32, attn_implementation="eager").eval()


def run_reference_model(reference, example):
    ids = torch.tensor(example.input_ids).long()[None]
    return reference(input_ids=ids, labels=ids.masked_fill(~torch.tensor(example.loss_mask), -100))


@pytest.mark.parametrize("family", FAMILIES)
def test_losses_and_gradients_match_transformers(imported_model, family, monkeypatch):
    monkeypatch.setattr(constants, "LOGITS_PER_CHUNK", 40 * 267)
    model, reference = load_model(imported_model(family)), load_reference_model(imported_model(family))
    examples = add_shared_prefixes(make_random_examples(LENGTHS))
    assert (model.backend.name == "padded") == (family in UNPACKABLE_FAMILIES)
    logits = torch.cat([run_reference_model(reference, e).logits[0, :-1][e.loss_mask[1:]] for e in examples])
    targets = torch.tensor(np.concatenate([e.target_ids for e in examples])).long()
    expected, actual = (
        torch.nn.functional.cross_entropy(logits, targets, reduction="none"),
        model.model_with_loss(examples),
    )
    torch.testing.assert_close(actual.losses, expected, rtol=1e-5, atol=1e-5)
    assert torch.equal(actual.argmax_ids, logits.argmax(-1))
    expected.mean().backward()
    actual.losses.mean().backward()
    for name, parameter in model.parameters.items():
        torch.testing.assert_close(parameter.grad, reference.get_parameter(name).grad, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("use_packing", [True, False])
def test_router_loss_matches_transformers(imported_model, use_packing):
    model, (example,) = load_model(imported_model("mixtral")), make_random_examples([30])
    if not use_packing:
        model.model_with_loss.backend = PaddedBackend(model.model_with_loss.model, model.runtime)
    input_ids = torch.tensor(example.input_ids[:-1]).long()[None]
    labels = torch.tensor(np.where(example.loss_mask, example.input_ids, -100)[1:]).long()[None]
    expected, actual = (
        load_reference_model(imported_model("mixtral"))(input_ids, labels=labels, shift_labels=labels).loss,
        model.model_with_loss([example]),
    )
    assert actual.router_loss > 0.1
    torch.testing.assert_close(actual.losses.mean() + actual.router_loss, expected)


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "mamba"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_packed_examples_are_independent(imported_model, family, dtype):
    model, (first, other, second) = load_model(imported_model(family), dtype), make_random_examples([12, 12, 9])
    assert (model.backend.name == "padded") == (family in UNPACKABLE_FAMILIES)
    before, after = (model.model_with_loss([a, second]).losses[len(first.target_ids) :] for a in (first, other))
    assert torch.equal(before, after)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, RuntimeError, IndexError])
def test_packing_error_is_raised_without_falling_back_to_padding(imported_model, monkeypatch, error):
    monkeypatch.setattr(BucketedAttention, "compute_attention", Mock(side_effect=error))
    with pytest.raises(error):
        load_model(imported_model(), cpu_kernels=False)


def test_chunked_eager_attention_gives_the_same_gradients(imported_model, monkeypatch):
    def compute_gradients():
        model = load_model(imported_model("gemma2"), for_training=True)
        model.model_with_loss(make_random_examples([30, 9, 25])).losses.sum().backward()
        return [parameter.grad for parameter in model.parameters.values()]

    expected = compute_gradients()
    monkeypatch.setattr("cpift.resources.constants.LOGITS_PER_CHUNK", 1200)
    torch.testing.assert_close(compute_gradients(), expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_batched_generation_matches_unbatched(imported_model, family):
    model, reference, stop_token_ids = (
        load_model(imported_model(family)),
        load_reference_model(imported_model(family)),
        list(range(1, 267, 6)),
    )
    reference.config.output_router_logits = False
    requests = [
        GenerationRequest(e.input_ids.tolist(), max_new_tokens)
        for e, max_new_tokens in zip(make_random_examples([3, 20, 8, 1, 8]), [9, 9, 2, 9, 1], strict=True)
    ]
    expected = [
        reference.generate(torch.tensor([p]), max_new_tokens=n, do_sample=False, eos_token_id=stop_token_ids)[
            0, len(p) :
        ].tolist()
        for p, n in requests
    ]
    if family not in UNPACKABLE_FAMILIES:
        model.model_with_loss.model.generate = None  # disable the unbatched fallback
    assert generate_tokens(model, requests, stop_token_ids) == expected


@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in UNPACKABLE_FAMILIES])
def test_prefill_is_chunked_with_little_padding(imported_model, family):
    model = load_model(imported_model(family), cpu_kernels=False)
    hf_model, token_counts = model.model_with_loss.model, []
    requests = [GenerationRequest(e.input_ids.tolist(), 3) for e in make_random_examples([3, 40, 8, 1, 8, 2, 21, 4])]
    expected = [generate_tokens(model, [request], [])[0] for request in requests]
    hf_model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: token_counts.append(inputs[0].numel()))
    with torch.no_grad(), generation_mode(hf_model):
        create_state = partial(PaddedDecodeState, hf_model, token_budget=16, device=torch.device("cpu"))
        assert decode_in_batches(requests, [], 1000, create_state) == expected
    assert max(token_counts) <= 16
    assert sum(token_counts[:-2]) < 1.25 * sum(len(request.prompt) for request in requests)


@pytest.mark.parametrize("correct_token_count", [0, 2, 5])
def test_answers_are_independent_of_the_matching_reference_prefix(imported_model, correct_token_count):
    model, prompts = (
        load_model(imported_model("qwen2")),
        [example.input_ids.tolist() for example in make_random_examples([5, 11, 7])],
    )
    expected = generate_tokens(model, [GenerationRequest(prompt, 8) for prompt in prompts], [1])
    rows = [
        prompt + answer[:correct_token_count] + [4] * (correct_token_count < 5)
        for prompt, answer in zip(prompts, expected, strict=True)
    ]
    examples = [Example(np.array(row), np.arange(len(row)) >= len(p)) for row, p in zip(rows, prompts, strict=True)]
    assert (
        decode_greedy_answers(
            model, examples, list(map(len, prompts)), compute_likelihoods(model, examples)[1], [8] * 3, [1]
        )
        == expected
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_saved_model_has_the_base_tensor_names_and_values(imported_model, family, tmp_path):
    load_model(imported_model(family)).save_checkpoint(tmp_path / "out", {})
    assert_same_weights(tmp_path / "out", imported_model(family))


def import_edited(tmp_path, family, edit):
    source = make_model(tmp_path / "source", family)
    save_file(
        edit({name: t.clone() for name, t in load_weights(source).items()}),
        source / "model.safetensors",
        {"format": "pt"},
    )
    import_base_model(str(source), None, None, False, tmp_path / "base")
    return tmp_path / "base"


def test_stored_tied_head_is_counted_once_and_reloads_tied(tmp_path):
    base = import_edited(tmp_path, "llama", lambda t: t | {"lm_head.weight": t["model.embed_tokens.weight"].clone()})
    load_model(base).save_checkpoint(tmp_path / "out", {})
    reference = load_reference_model(tmp_path / "out")
    assert reference.lm_head.weight is reference.model.embed_tokens.weight
    assert Manifest.load(base).parameter_count == sum(parameter.numel() for parameter in reference.parameters())


def test_unprefixed_names_and_unused_tensors_are_preserved(tmp_path, imported_model):
    extra = {"h.0.attn.bias": torch.ones(1, 1, 4, 4, dtype=torch.bool), "counter": torch.tensor(7)}
    base = import_edited(tmp_path, "gpt2", lambda t: {n.removeprefix("transformer."): v for n, v in t.items()} | extra)
    model, examples = load_model(base), make_random_examples([9])
    assert model.manifest.parameter_count == Manifest.load(imported_model("gpt2")).parameter_count
    assert torch.equal(
        model.model_with_loss(examples).losses, load_model(imported_model("gpt2")).model_with_loss(examples).losses
    )
    model.save_checkpoint(tmp_path / "out", {})
    assert_same_weights(tmp_path / "out", tmp_path / "source")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: t | {"lm_head.weight": t["model.embed_tokens.weight"] + 1}, "lm_head.weight differs"),
        (lambda t: {n: v for n, v in t.items() if n != "model.norm.weight"}, "lack model.norm.weight"),
        (lambda t: t | {"model.norm.weight": torch.ones(3)}, r"model.norm.weight has shape \[3\]"),
    ],
)
def test_weights_inconsistent_with_the_config_are_rejected(tmp_path, edit, message):
    with pytest.raises(UserError, match=message):
        import_edited(tmp_path, "llama", edit)


def test_pickled_weights_are_converted(tmp_path, imported_model):
    source = make_model(tmp_path / "source")
    torch.save(load_reference_model(source).state_dict(), source / "pytorch_model.bin")
    (source / "model.safetensors").unlink()
    import_base_model(str(source), None, None, False, tmp_path / "base")
    load_model(tmp_path / "base").save_checkpoint(tmp_path / "out", {})
    assert_same_weights(tmp_path / "out", imported_model())


def test_remote_code_requires_trust_remote_code(tmp_path):
    source, ran = make_model(tmp_path / "source"), tmp_path / "ran"
    (source / "custom.py").write_text(f"open({str(ran)!r}, 'w')")
    config = json.loads((source / "config.json").read_text())
    config |= {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}
    (source / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match="trust_remote_code: true"):
        import_base_model(str(source), None, None, False, tmp_path / "base")
    assert not ran.exists()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_model_is_saved_in_the_base_dtype(tmp_path, dtype):
    load_model(import_tiny_model(tmp_path, dtype=dtype)).save_checkpoint(tmp_path / "out", {})
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out").dtype == dtype
    assert_same_weights(tmp_path / "out", tmp_path / "source")


def test_model_that_degrades_in_bf16_is_marked_for_fp32(tmp_path, imported_model):
    def add_large_offset(tensors):
        """Add an offset that layer norms remove in fp32, but that rounds away the values in bf16."""
        return tensors | {"transformer.wpe.weight": tensors["transformer.wpe.weight"] + 500}

    base = import_edited(tmp_path, "gpt2", add_large_offset)
    assert Manifest.load(base).needs_fp32
    assert not Manifest.load(imported_model("gpt2")).needs_fp32
