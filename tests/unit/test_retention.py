"""The base model's samples, the KL loss on them, drift, and the base model's part in calibrated fusion."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

import tiny
from cpift.checkpoint.safetensors_io import Checkpoint
from cpift.config import parse_config
from cpift.config.retention import DRIFT_PENALTY, RETENTION_TASK
from cpift.data.dataset import Example, SoftTargets
from cpift.errors import UserError
from cpift.evaluation.generation import GenerationRequest, generate_tokens
from cpift.evaluation.validation import compute_validation_error, score_examples
from cpift.models.backends.generation import enable_sampling
from cpift.models.importing.base_model import import_base_model
from cpift.report.html_report import render_html_report
from cpift.report.recommendation import recommend_model
from cpift.report.summary import render_summary
from cpift.retention.drift import summarize_drift
from cpift.retention.sampler import BaseModelSampler
from cpift.retention.soft_targets import add_soft_targets, sample_soft_targets
from cpift.retention.tables import read_samples, write_samples
from cpift.training.loss_weights import compute_token_weights
from cpift.training.replay import ReplayPlan
from cpift.training.sampling import Stage
from recommendation_helpers import make_single_task_results
from training_helpers import EXAMPLES, make_trainer

TURN_TEMPLATE = (
    "{% for message in messages %}<|turn|>{{ message.role }}\n{{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


def compute_reference_log_probabilities(directory, example):
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(directory)(
            torch.tensor(example.input_ids[None, :-1]).long()
        ).logits
    return logits[0, example.loss_mask[1:]].log_softmax(-1)


@given(st.integers(0, 1000), st.floats(0.1, 10), st.booleans())
def test_sparse_distribution_has_unbiased_kl_divergence(seed, scale, has_banned_tokens):
    torch.manual_seed(seed)
    teacher, student = scale * torch.randn(300), torch.randn(300).log_softmax(-1)
    if has_banned_tokens:
        teacher[20:] = -torch.inf
    ids, weights, entropy = sample_soft_targets(teacher.expand(400, -1))
    estimates = -(student[ids.long()] * weights).sum(-1) - entropy
    expected = torch.nn.functional.kl_div(student, teacher.softmax(-1), reduction="sum")
    torch.testing.assert_close(weights.sum(-1), torch.ones(400))
    assert abs(estimates.mean() - expected) <= 5 * estimates.std() / 20 + 1e-4


@pytest.mark.parametrize(("family", "cpu_kernels"), [("llama", True), ("gemma2", False), ("mamba", False)])
def test_loss_on_stored_samples_is_the_kl_divergence_beside_ordinary_rows(
    imported_model, tmp_path, family, cpu_kernels
):
    base, other = imported_model(family), tiny.make_model(tmp_path / "other", family, seed=1)
    model, rows = tiny.load_model(base, cpu_kernels=cpu_kernels), tiny.make_random_examples([60, 40, 50, 7])
    write_samples(tmp_path, "test", add_soft_targets(model, rows[:3]), 3 * [""])
    samples = read_samples(tmp_path, "test")
    assert score_examples(model, samples)[0] == pytest.approx(0, abs=1e-3)
    model.load_weights(Checkpoint(other, model.manifest).read_block)
    losses = score_examples(model, [*samples, rows[3]])[0]
    teacher, student = (
        torch.cat([compute_reference_log_probabilities(path, row) for row in rows[:3]]) for path in (base, other)
    )
    assert losses[:3].sum() == pytest.approx(
        (teacher.exp() * (teacher - student)).sum().item(), abs=0.06 * len(teacher)
    )
    assert losses[3] == pytest.approx(score_examples(model, rows[3:])[0, 0], rel=1e-5)


@pytest.mark.parametrize(("family", "cpu_kernels"), [("llama", True), ("qwen3", False), ("bloom", False)])
def test_sampled_tokens_follow_the_model_distribution_and_the_seed(imported_model, family, cpu_kernels):
    model, count = tiny.load_model(imported_model(family), cpu_kernels=cpu_kernels), 200

    def sample_tokens(request_count):
        with enable_sampling(0):
            return np.ravel(generate_tokens(model, request_count * [GenerationRequest([5, 6], 1)], []))

    row = Example(np.array([5, 6, 0]), np.array([False, False, True]))
    log_probabilities = compute_reference_log_probabilities(imported_model(family), row)[0].double().numpy()
    observed = log_probabilities[sample_tokens(count)]
    assert observed.mean() == pytest.approx(
        np.exp(log_probabilities) @ log_probabilities, abs=4 * observed.std() / count**0.5
    )
    assert (sample_tokens(5) == sample_tokens(5)).all()
    assert generate_tokens(model, [GenerationRequest([5, 6], 1)], []) == [[log_probabilities.argmax()]]


@pytest.mark.parametrize("thinking_prefix", ["", "<think>\n"])
@pytest.mark.parametrize("ends_user_turns", [True, False])
def test_only_a_model_that_ends_user_turns_writes_chats(tmp_path, monkeypatch, thinking_prefix, ends_user_turns):
    template = TURN_TEMPLATE.replace("assistant\n", f"assistant\n{thinking_prefix}")
    import_base_model(str(tiny.make_model(tmp_path / "model")), None, template, False, tmp_path / "base")
    sampler = BaseModelSampler(tiny.load_model(tmp_path / "base"), max_new_tokens=8, seed=0)
    user_turn = sampler.tokenizer.encode(" now?" + "<|end|>" * ends_user_turns)
    with monkeypatch.context() as patch:
        patch.setattr(sampler, "generate_continuations", lambda prompts, *_: len(prompts) * [user_turn])
        prompts, is_chat_model = sampler.sample_prompts(12)
    texts = sampler.tokenizer.batch_decode(prompts)
    assert (len(texts), is_chat_model) == (12, ends_user_turns)
    assert sum(text.startswith("<|turn|>user") for text in texts) == 8 * ends_user_turns
    assert (f"<|turn|>user\nWhat now?<|end|><|turn|>assistant\n{thinking_prefix}" in texts) == ends_user_turns
    for prompt, sample in zip(prompts, sampler.complete_prompts(prompts), strict=True):
        assert sample.input_ids[~sample.loss_mask].tolist() == prompt
        assert len(sample.target_ids) == 8 or sample.target_ids[-1] in sampler.stop_ids


@given(
    st.lists(st.tuples(st.integers(1, 30), st.booleans()), max_size=8),
    st.sampled_from(["tokens", "sqrt_tokens", "examples"]),
    st.floats(0.1, 5),
)
def test_task_and_replay_weights_are_normalized_separately(rows, loss_over, replay_weight):
    soft_targets = SoftTargets(*3 * [np.zeros(1)])
    lengths, is_replayed = map(np.array, zip((4, False), (16, False), *rows, strict=True))
    batch = [
        Example(np.zeros(length + 1), np.ones(length + 1, bool), "a", soft_targets if replayed else None)
        for length, replayed in zip(lengths, is_replayed, strict=True)
    ]
    totals = lengths * compute_token_weights(batch, {"a": 3}, loss_over, replay_weight)
    assert totals[~is_replayed].sum() == pytest.approx(1)
    assert totals[is_replayed].sum() == pytest.approx(replay_weight * is_replayed.any())
    assert totals[1] / totals[0] == pytest.approx({"tokens": 4, "sqrt_tokens": 2, "examples": 1}[loss_over])


@given(st.lists(st.integers(0, 9), min_size=1, max_size=4).filter(any), st.integers(1, 8), st.integers(1, 5))
def test_each_replayed_row_is_in_exactly_one_batch(stage_sizes, rows_per_sample, batch_size):
    replayed_count = math.ceil(sum(stage_sizes) / rows_per_sample)
    stages = [Stage(size * [-1]) for size in stage_sizes]
    stages = ReplayPlan(rows_per_sample, 1).add_to_stages(stages, range(replayed_count), seed=0)
    rows = [row for stage in stages for batch in stage.iter_batches(batch_size, []) for row in batch.examples]
    assert sorted(rows) == sum(stage_sizes) * [-1] + list(range(replayed_count))


def test_replay_lowers_drift(imported_model, tmp_path):
    def train_and_measure_drift(replay_count):
        model = tiny.load_model(imported_model(), for_training=True)
        samples = add_soft_targets(model, tiny.make_random_examples(24 * [20], seed=1))
        make_trainer(model, tmp_path / str(replay_count)).run([Stage(3 * EXAMPLES, (), 3 * samples[:replay_count], 5)])
        return score_examples(model, samples[18:])[0].sum()

    assert train_and_measure_drift(18) < 0.7 * train_and_measure_drift(0)


def test_validation_error_counts_drift_but_not_as_a_task():
    task = {"task": "a", "loss": 1.0, "token_accuracy": 0.9, "all_tokens_right": 0.5}
    samples = {"task": RETENTION_TASK, "loss": 0.2, "token_accuracy": 0.0, "all_tokens_right": 0.0}
    assert compute_validation_error([task, samples]) == pytest.approx(
        compute_validation_error([task]) + 0.2 * DRIFT_PENALTY
    )


def test_drift_interval_covers_the_true_value():
    generator, token_counts = np.random.default_rng(0), np.random.default_rng(1).integers(20, 90, 32)
    kl_sums = {str(run): token_counts * generator.gamma(4, 0.1 / 4, 32) for run in range(200)}
    rows = summarize_drift(kl_sums, token_counts, seed=0)
    assert 0.88 <= np.mean([row["ci_low"] <= 0.1 <= row["ci_high"] for row in rows]) <= 0.99
    assert rows[0]["value"] == pytest.approx(kl_sums["0"].sum() / token_counts.sum())


@pytest.mark.parametrize(("weighs_drift", "best_model"), [(True, "final"), (False, "mixed")])
def test_recommendation_weighs_drift_unless_retention_is_off(tmp_path, weighs_drift, best_model):
    scores = 400, {"final": 280, "mixed": 300}
    results = make_single_task_results(tmp_path, scores, scores, weighs_drift=weighs_drift)
    drift = pd.DataFrame({"model": ["base", "final", "mixed"], "value": [0, 0.05, 0.6]})
    results.tables["drift"] = drift.assign(ci_low=drift["value"], ci_high=drift["value"], n=32)
    answer = {"prompt": "Why?", "model": "final", "answer": "<img>\x1b[2J\nsecond line", "is_finished": False}
    results.tables["general_answers"] = pd.DataFrame([answer])
    recommendation = recommend_model(results)
    assert recommendation.best_model == best_model
    assert "mixed 0.60" in recommendation.text
    assert ("final: <img> [2J second line…" in render_summary(results)) == weighs_drift
    assert "&lt;img&gt;" in render_html_report(results)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [({}, 0.5), ({"retention": {"weight": 0.3}}, 0.3), ({"retention": False}, None), ({"fusion": {"omega": 1}}, None)],
)
def test_retention_is_on_by_default_for_calibrated_fusion(keys, expected):
    assert parse_config({"model": "m", "tasks": [{"name": "a", "train": "a"}], **keys}).retention_weight == expected


@pytest.mark.parametrize(
    ("section", "message"), [({"weight": 1}, "retention.weight"), ({"prompt": "{q}"}, "Set `data`")]
)
def test_invalid_retention_section_is_rejected(section, message):
    with pytest.raises(UserError, match=message):
        parse_config({"model": "m", "tasks": [{"name": "a", "train": "a"}], "retention": section})
