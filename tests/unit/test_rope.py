"""Length-dependent RoPE: each example's result in a batch must equal its result alone in transformers."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from cpift.evaluation.generation import GenerationRequest, generate_tokens
from cpift.evaluation.predict import compute_likelihoods, decode_greedy_answers
from tiny import add_shared_prefixes, import_tiny_model, load_model, make_random_examples

_FACTORS = {"short_factor": [1.0] * 4, "long_factor": [3.0, 5.0, 7.0, 9.0]}
_LONG = {"rope_type": "longrope", "rope_theta": 100.0, "original_max_position_embeddings": 12, **_FACTORS}
_DYNAMIC = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 8.0}
MODELS = {
    "phi3": ("phi3", {"rope_parameters": _LONG, "original_max_position_embeddings": 12}),
    "llama-longrope": ("llama", {"rope_parameters": _LONG | {"factor": 4.0}, "max_position_embeddings": 48}),
    "llama-dynamic": ("llama", {"rope_parameters": _DYNAMIC, "max_position_embeddings": 12}),
    "neox-dynamic": ("gpt_neox", {"rope_parameters": _DYNAMIC, "max_position_embeddings": 12, "rotary_pct": 1.0}),
}


@pytest.fixture(scope="module", params=MODELS)
def base(request, tmp_path_factory):
    family, overrides = MODELS[request.param]
    return import_tiny_model(tmp_path_factory.mktemp(request.param), family, **overrides)


def load_reference_model(base):
    """Load a new model. Each example needs one, because dynamic RoPE caches the longest length so far."""
    return AutoModelForCausalLM.from_pretrained(base)


def test_losses_and_gradients_match_transformers(base):
    model, examples = load_model(base), add_shared_prefixes(make_random_examples([30, 12, 13, 5, 14, 11, 20]))
    assert model.backend.name != "padded"
    expected, gradients = [], dict.fromkeys(model.parameters, 0)
    for example in examples:
        reference, ids = load_reference_model(base), torch.tensor(example.input_ids).long()[None]
        loss = reference(ids, labels=ids.masked_fill(~torch.tensor(example.loss_mask), -100)).loss * len(
            example.target_ids
        )
        loss.backward()
        expected.append(loss)
        gradients = {name: total + reference.get_parameter(name).grad for name, total in gradients.items()}
    losses = model.model_with_loss(examples).losses
    losses.sum().backward()
    torch.testing.assert_close(
        [example_losses.sum() for example_losses in losses.split([len(e.target_ids) for e in examples])], expected
    )
    torch.testing.assert_close({n: p.grad for n, p in model.parameters.items()}, gradients, rtol=1e-3, atol=1e-4)


def test_microbatches_do_not_mix_rope_ranges(base):
    model = load_model(base)
    microbatch_lengths = [
        [len(example.input_ids) for example in microbatch]
        for microbatch, _ in model.get_local_microbatches(make_random_examples([5, 13, 12, 13]), 1000)
    ]
    assert microbatch_lengths == [[13, 13], [12, 5]]
    assert [model.has_same_rope(5, length) for length in (12, 13)] == [True, False]


def test_generation_matches_transformers(base):
    sizes = [(3, 8), (20, 8), (7, 6), (9, 9), (12, 5), (13, 6), (5, 8), (20, 1)]
    prompts = [example.input_ids.tolist() for example in make_random_examples([length for length, _ in sizes])]
    requests = [
        GenerationRequest(prompt, max_new_tokens) for prompt, (_, max_new_tokens) in zip(prompts, sizes, strict=True)
    ]
    expected = [
        load_reference_model(base)
        .generate(torch.tensor([prompt]), max_new_tokens=max_new_tokens, eos_token_id=[1])[0, len(prompt) :]
        .tolist()
        for prompt, max_new_tokens in requests
    ]
    assert generate_tokens(load_model(base), requests, [1]) == expected


def test_generated_answer_is_independent_of_the_reference_length(base):
    model, examples = load_model(base), make_random_examples([14, 16, 18, 20, 13, 15])
    starts = [len(example.input_ids) // 2 for example in examples]
    expected = generate_tokens(
        model, [GenerationRequest(e.input_ids[:n].tolist(), 2) for e, n in zip(examples, starts, strict=True)], [0]
    )
    assert (
        decode_greedy_answers(model, examples, starts, compute_likelihoods(model, examples)[1], [2] * 6, [0])
        == expected
    )
