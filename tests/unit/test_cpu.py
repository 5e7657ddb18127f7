"""Compares each CPU kernel with a float64 torch reference, and the kernel backend with the packed backend."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from cpift.errors import UserError
from cpift.evaluation.generation import GenerationRequest, generate_tokens
from cpift.models.backends.packing import PackedTokens, Packing
from cpift.models.runtime import are_cpu_kernels_available
from cpift.training.adamw import FusedAdamW, NumbaAdamW, ParameterState, StepOptions
from cpift.training.optimizer import Optimizer
from tiny import add_shared_prefixes, import_tiny_model, load_model, make_random_examples

if not are_cpu_kernels_available():
    pytest.skip("the CPU kernels are unavailable here", allow_module_level=True)

from cpift.models.backends.cpu.attention import AttentionConfig, LayerCache, RotaryAttention
from cpift.models.backends.cpu.backend import supports_all_modules
from cpift.models.backends.cpu.norm import RMSNorm
from cpift.models.meta_init import build_meta_model

pytestmark = pytest.mark.xdist_group("kernels")
dtypes = st.sampled_from([torch.float32, torch.bfloat16])
seeds, sizes = st.integers(0, 2**31), st.integers(1, 70)
sequences = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=45).map(np.array), min_size=1, max_size=5)


def make_random_tensor(seed, dtype, *shape, scale=1.0):
    return (scale * torch.randn(shape, generator=torch.Generator().manual_seed(seed))).to(dtype)


def assert_outputs_and_gradients_close(optimized, compute_reference, *inputs):
    results = []
    for function, dtype in ((optimized, inputs[0].dtype), (compute_reference, torch.float64)):
        leaves = [values.to(dtype, copy=True).requires_grad_() for values in inputs]
        out = function(*leaves)
        results.append(
            [out, *torch.autograd.grad(out, leaves, make_random_tensor(1, torch.bfloat16, *out.shape).to(out.dtype))]
        )
    tolerance = 2e-2 if inputs[0].dtype == torch.bfloat16 else 2e-5
    for actual_values, expected_values in zip(*results, strict=True):
        torch.testing.assert_close(
            actual_values.double(), expected_values, rtol=0, atol=tolerance * max(1, expected_values.abs().max().item())
        )


@given(seeds, dtypes, sizes, st.integers(2, 70), st.sampled_from([1e-2, 1, 1e3]))
def test_rms_norm_matches_torch(seed, dtype, rows, width, scale):
    assert_outputs_and_gradients_close(
        lambda x, weight: RMSNorm.apply(x, weight, 1e-3),
        lambda x, weight: functional.rms_norm(x, [width], weight, 1e-3),
        make_random_tensor(seed, dtype, rows, width, scale=scale),
        make_random_tensor(seed + 1, dtype, width),
    )


@given(sequences, st.booleans())
def test_packing_stores_each_shared_prefix_once(sequences, share_prefixes):
    packing = Packing(sequences, share_prefixes)
    for sequence, rows in zip(sequences, packing.rows, strict=True):
        assert packing.tokens.input_ids[rows].tolist() == sequence.tolist()
        assert packing.tokens.positions[rows].tolist() == list(range(len(sequence)))
    prefixes = [tuple(sequence[: end + 1]) for sequence in sequences for end in range(len(sequence))]
    assert len(packing.tokens.input_ids) == len(set(prefixes) if share_prefixes else prefixes)
    assert len(set(zip(prefixes, np.concatenate(packing.rows), strict=True))) == len(packing.tokens.input_ids)


@given(seeds, dtypes, sequences, st.integers(1, 2), st.integers(1, 5), st.sampled_from([2, 8, 40]), sizes)
def test_attention_matches_sdpa(seed, dtype, sequences, kv_head_count, group_size, width, window):
    packing, heads = (
        Packing(sequences, share_prefixes=True),
        AttentionConfig(kv_head_count, group_size, window, width**-0.5),
    )
    angles = torch.from_numpy(packing.tokens.positions)[:, None] * make_random_tensor(seed, torch.float32, width // 2)

    def compute_reference(states):
        rotated = torch.complex(*states.chunk(2, -1)) * torch.exp(1j * angles.double())[:, None]
        queries, keys, _ = torch.cat([rotated.real, rotated.imag], -1).split(
            [heads.query_head_count, kv_head_count, kv_head_count], 1
        )
        mask, positions = torch.zeros(len(states), len(states), dtype=torch.bool), packing.tokens.positions
        for rows in packing.rows:
            mask[rows[:, None], rows] = True
        distance = torch.from_numpy(positions[:, None] - positions)
        parts = (part.transpose(0, 1) for part in (queries, keys, states[:, -kv_head_count:]))
        mask &= (distance >= 0) & (distance < window)
        return functional.scaled_dot_product_attention(*parts, mask, enable_gqa=True).transpose(0, 1)

    assert_outputs_and_gradients_close(
        lambda states: RotaryAttention.apply(states, (angles.cos(), angles.sin()), packing.tokens, heads, None),
        compute_reference,
        make_random_tensor(seed, dtype, len(angles), heads.query_head_count + 2 * kv_head_count, width),
    )


@given(seeds, dtypes, st.lists(sizes, min_size=1, max_size=4), st.integers(1, 5), st.sampled_from([2, 8, 40]), sizes)
def test_decode_attention_matches_sdpa(seed, dtype, lengths, group_size, width, window):
    heads = AttentionConfig(2, group_size, window, width**-0.5)
    lengths, batch_indices = np.array(lengths), np.arange(len(lengths))
    ends, rows = lengths.cumsum(), np.random.default_rng(seed).permutation(lengths.sum())
    tokens = PackedTokens(
        batch_indices,
        lengths - 1,
        rows,
        np.stack([ends - lengths, lengths - 1, lengths, batch_indices], 1),
        batch_indices[:0],
    )
    states, kv_cache = (
        make_random_tensor(seed, dtype, len(batch_indices), heads.query_head_count + 4, width),
        make_random_tensor(seed + 1, dtype, len(rows), 4, width),
    )
    identity_rotation = torch.ones(len(batch_indices), width // 2), torch.zeros(len(batch_indices), width // 2)
    actual = RotaryAttention.apply(
        states, identity_rotation, tokens, heads, LayerCache(kv_cache, torch.from_numpy(rows[ends - 1]))
    )
    for actual_values, token_states, length, end in zip(actual, states, lengths, ends, strict=True):
        keys, values = kv_cache[rows[end - min(length, window) : end]].double().transpose(0, 1).chunk(2)
        query = token_states[: heads.query_head_count, None].double()
        expected_values = functional.scaled_dot_product_attention(query, keys, values, enable_gqa=True)[:, 0]
        torch.testing.assert_close(
            actual_values.double(), expected_values, rtol=0, atol=2e-2 if dtype == torch.bfloat16 else 2e-5
        )


@given(seeds, dtypes, st.sampled_from([1, 17, 9000]), st.sampled_from([0, 0.3, 1]), st.booleans())
def test_numba_adamw_matches_fused_adamw(seed, dtype, size, frozen_fraction, uses_weight_decay):
    def run_steps(optimizer_class):
        compute_weight = torch.zeros(size * (dtype != torch.float32), dtype=dtype)
        state = ParameterState(
            make_random_tensor(seed, torch.float32, size),
            torch.zeros(size),
            torch.zeros(size),
            compute_weight,
            uses_weight_decay,
        )
        update, norms = optimizer_class({"w": state}), []
        update.freeze_elements([("w", frozen)] if frozen_fraction else [])
        for step in (1, 2, 3):
            gradients = {"w": make_random_tensor(seed + step, dtype, size)}
            norms.append(update.compute_squared_norm(gradients))
            update.apply_update(gradients, StepOptions(step, 0.01, 0.1, torch.tensor(1.5)))
        assert torch.equal(state.weight[frozen], make_random_tensor(seed, torch.float32, size)[frozen])
        assert torch.equal(compute_weight, state.weight.to(dtype)[: len(compute_weight)])
        return state[:3], norms

    frozen = torch.rand(size, generator=torch.Generator().manual_seed(seed)) < frozen_fraction
    torch.testing.assert_close(run_steps(NumbaAdamW), run_steps(FusedAdamW), rtol=1e-5, atol=1e-6)


def test_generation_is_independent_of_batching(imported_model, monkeypatch):
    model = load_model(imported_model("qwen3"))
    requests = [
        GenerationRequest(e.input_ids.tolist(), 6)
        for e in add_shared_prefixes(make_random_examples([9, 2, 30, 17, 40]))
    ]
    expected = [generate_tokens(model, [request], [1])[0] for request in requests]
    monkeypatch.setattr("cpift.models.backends.cpu.decoding._PREFILL_CHUNK_TOKENS", 25)
    monkeypatch.setattr("cpift.models.backends.generation.MAX_GENERATION_BATCH_SIZE", 5)
    assert generate_tokens(model, requests, [1]) == expected


@pytest.mark.parametrize(
    ("family", "config_overrides"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "pad_token_id": 9}),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 100.0}}),
        ("mistral", {}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}),
        ("qwen3", {"num_attention_heads": 6, "num_key_value_heads": 2}),
        ("gpt_neox", {}),
    ],
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.1)])
def test_kernel_backend_matches_torch_backend(tmp_path, monkeypatch, family, config_overrides, dtype, tolerance):
    """Compare losses, gradients and generated tokens with the packed backend, which GPUs use."""
    for module in ("matmul", "backends.selection"):  # Force oneDNN, so that CPUs without AVX-512 test it too.
        monkeypatch.setattr(f"cpift.models.{module}.ONEDNN_IS_FASTER", True)
    base, examples = (
        import_tiny_model(tmp_path, family, **config_overrides),
        add_shared_prefixes(make_random_examples([9, 2, 130, 17, 70])),
    )

    def run_model(model):
        losses = model.model_with_loss(examples).losses
        losses.mean().backward()
        with torch.no_grad(), model.fixed_weights():
            prepacked_losses = model.model_with_loss(examples).losses
            answers = generate_tokens(
                model,
                [GenerationRequest(e.input_ids.tolist(), 3 + len(e.input_ids) % 5) for e in examples],
                range(0, 267, 9),
            )
        return [losses, prepacked_losses, *(parameter.grad.float() for parameter in model.parameters.values())], answers

    optimized = load_model(base, dtype)
    assert optimized.backend.name == ("packed" if family == "gpt_neox" else "kernels")
    actual, answers = run_model(optimized)
    expected, expected_answers = run_model(load_model(base, cpu_kernels=False))
    for actual_values, expected_values in zip(actual, expected, strict=True):
        assert (actual_values - expected_values).norm() <= tolerance * expected_values.norm() + 1e-3 * tolerance
    assert dtype == torch.bfloat16 or answers == expected_answers


def add_cross_example_leak(function):
    return lambda states, *rest: function(states, *rest) + 1e-9 * states.sum()


@pytest.mark.parametrize(
    ("kernel", "inject_error"),
    [
        (RMSNorm, lambda function: lambda *inputs: function(*inputs) * 1.5),
        (RotaryAttention, add_cross_example_leak),
    ],
)
def test_failed_self_check_disables_all_kernels(imported_model, monkeypatch, kernel, inject_error):
    examples = make_random_examples([9, 20])
    expected = load_model(imported_model(), cpu_kernels=False).model_with_loss(examples).losses
    monkeypatch.setattr(kernel, "apply", inject_error(kernel.apply))
    model = load_model(imported_model(), for_training=True)
    assert model.backend.name == "packed"
    assert isinstance(Optimizer(model)._update, FusedAdamW)
    torch.testing.assert_close(model.model_with_loss(examples).losses, expected)


def test_kernel_crash_error_names_cpu_kernels_key(imported_model, monkeypatch):
    monkeypatch.setattr(RMSNorm, "apply", lambda *_: 1 / 0)
    with pytest.raises(UserError, match=r"division by zero\. Set `cpu_kernels: false`"):
        load_model(imported_model())


class ScaledLinear(torch.nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    "modify_layer",
    [
        lambda layer: setattr(layer.mlp, "up_proj", ScaledLinear(16, 24)),
        lambda layer: setattr(layer.mlp, "act_fn", torch.nn.GELU()),
        lambda layer: setattr(layer, "input_layernorm", torch.nn.LayerNorm(16)),
        lambda layer: setattr(layer.mlp, "forward", lambda x: x),
    ],
)
def test_model_with_unknown_module_is_unsupported(imported_model, modify_layer):
    model = build_meta_model(imported_model(), torch.float32, False)
    assert supports_all_modules(model)
    modify_layer(model.model.layers[1])
    assert not supports_all_modules(model)
