"""The training loop, the optimizer and the sampling of training stages."""

import itertools
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from cpift.checkpoint.safetensors_io import Checkpoint, get_fp32_dtypes
from cpift.config.phase_defaults import Hyperparameters, compute_small_task_repeats
from cpift.cores.selection import Delta
from cpift.data.dataset import Example, count_tokens
from cpift.errors import JobInterrupted, UserError
from cpift.evaluation.validation import compute_validation_error
from cpift.models.backends.base import LossOutput
from cpift.resources import constants
from cpift.resources.memory import TrainingPlan
from cpift.training import progress, sampling
from cpift.training.hard_example_sampling import HardExampleStage
from cpift.training.optimizer import Optimizer
from cpift.training.sampling import Stage
from cpift.training.trainer import ValidationPlan
from running import load_weights
from tiny import import_tiny_model, load_model, needs_kernels
from training_helpers import EXAMPLES, make_checkerboard_core, make_trainer


def return_targets_as_losses(examples):
    losses = torch.tensor(np.concatenate([e.target_ids for e in examples]), dtype=torch.float32, requires_grad=True)
    return LossOutput(losses, losses[:0], torch.zeros(()))


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("kernels", [pytest.param(True, marks=needs_kernels), False])
def test_training_matches_reference_torch_loop(imported_model, tmp_path, frozen, kernels):
    """The reference loop zeroes frozen gradients before clipping, so they do not count toward the norm."""
    model = load_model(imported_model(), for_training=True, cpu_kernels=kernels)
    model_trainer = make_trainer(model, tmp_path, cores=make_checkerboard_core(model, tmp_path / "core.parquet"))
    state = model_trainer.run([Stage(EXAMPLES, ["first"] * frozen)])

    reference = AutoModelForCausalLM.from_pretrained(imported_model())
    initial_weights = {p: p.detach().clone() for p in reference.parameters()}
    groups = [{"params": [p for p in initial_weights if p.ndim == n], "weight_decay": 0.1 * (n > 1)} for n in (1, 2)]
    optimizer = torch.optim.AdamW(groups)
    for row, batch_start in zip(state.steps, range(0, 24, 4), strict=True):
        batch = EXAMPLES[batch_start : batch_start + 4]
        input_ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(e.input_ids).long() for e in batch], True)
        mask = torch.nn.utils.rnn.pad_sequence([torch.tensor(e.loss_mask) for e in batch], True)
        loss = reference(input_ids, labels=input_ids.masked_fill(~mask, -100)).loss
        loss.backward()
        for parameter in initial_weights if frozen else ():
            parameter.grad.view(-1)[::2] = 0
        norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.5)
        for group in optimizer.param_groups:
            group["lr"] = row["learning_rate"]
        optimizer.step()
        optimizer.zero_grad()
        for parameter in initial_weights if frozen else ():
            parameter.data.view(-1)[::2] = initial_weights[parameter].view(-1)[::2]
        assert (row["loss"], row["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
        assert row["tokens"] == 48
    for name, weight in model.weights.items():
        torch.testing.assert_close(weight, reference.get_parameter(name).detach(), rtol=0, atol=2e-5)


@pytest.mark.parametrize("base_dtype", [torch.bfloat16, torch.float16])
def test_small_updates_accumulate_in_fp32_and_appear_in_delta_table(tmp_path, base_dtype):
    base = import_tiny_model(tmp_path, dtype=base_dtype)
    model = load_model(base, torch.bfloat16, for_training=True)
    name, optimizer = "model.norm.weight", Optimizer(model)
    model.weights[name].fill_(1.0)
    model.save_checkpoint(tmp_path / "origin", {})
    for step in range(1, 101):
        model.parameters[name].grad = torch.ones(16, dtype=torch.bfloat16)
        optimizer.step(step, 1e-5, 0.0, 100.0)
    model.save_checkpoint(tmp_path / "probe", get_fp32_dtypes(model.manifest))
    assert load_weights(tmp_path / "probe")[name].tolist() == pytest.approx([0.999] * 16, abs=1e-5)
    delta = Delta(model.manifest, *(Checkpoint(tmp_path / f, model.manifest) for f in ("origin", "probe")), 1)
    changed = [row for row in delta.write_core(tmp_path / "core.parquet", delta.select_largest(99)) if row["l2"]]
    assert [(row["tensor"], row["core_count"]) for row in changed] == [(name, 16)]
    assert changed[0]["mean_abs"] == pytest.approx(1e-3, rel=0.01)


@pytest.mark.parametrize(
    ("family", "dtype"), [("llama", torch.bfloat16), ("gpt2", torch.float32), ("mixtral", torch.float32)]
)
def test_frozen_elements_are_unchanged_by_weight_decay_and_resume(imported_model, tmp_path, family, dtype):
    def run_job(directory, **options):
        model = load_model(imported_model(family), dtype, for_training=True)
        cores = make_checkerboard_core(model, tmp_path / "core.parquet")
        state = make_trainer(model, tmp_path / directory, cores=cores, **options).run([Stage(EXAMPLES, ["first"])])
        model.save_checkpoint(tmp_path / directory / "model", get_fp32_dtypes(model.manifest))
        return state, load_weights(tmp_path / directory / "model")

    calls = itertools.count(1)
    with pytest.raises(JobInterrupted, match="after step 3"):
        run_job("interrupted", stop_requested=lambda: next(calls) == 3)
    (state, resumed), (_, uninterrupted) = run_job("interrupted"), run_job("uninterrupted")
    assert [row["attempt"] for row in state.steps] == [1, 1, 1, 2, 2, 2]
    torch.testing.assert_close(resumed, uninterrupted, rtol=0, atol=0)
    for name, initial in load_weights(imported_model(family)).items():
        is_unchanged = (resumed[name] == initial).flatten()
        assert is_unchanged[::2].all(), name
        assert not is_unchanged[1::2].all(), name


@pytest.mark.parametrize("corrupt_file", ["progress.json", "__0_0.distcp"])
def test_resume_skips_partially_written_checkpoint(imported_model, tmp_path, corrupt_file):
    first = load_model(imported_model(), for_training=True)
    make_trainer(first, tmp_path, save_every=2).run([Stage(EXAMPLES)])
    assert sorted(path.name[-1] for path in tmp_path.glob("step-*")) == ["4", "6"]
    file = tmp_path / "step-000000006" / corrupt_file
    file.unlink() if corrupt_file == "progress.json" else file.write_bytes(file.read_bytes()[:100])
    second = load_model(imported_model(), for_training=True)
    state = make_trainer(second, tmp_path, save_every=2).run([Stage(EXAMPLES)])
    assert [row["attempt"] for row in state.steps] == [1, 1, 1, 1, 2, 2]
    torch.testing.assert_close(second.weights, first.weights, rtol=0, atol=0)


@pytest.mark.parametrize("microbatch_tokens", [1, 7, 100])
@pytest.mark.parametrize(("loss_over", "expected_loss"), [("tokens", 26 / 11), ("examples", 3)])
def test_batch_loss_is_independent_of_microbatch_size(
    imported_model, tmp_path, microbatch_tokens, loss_over, expected_loss
):
    model = load_model(imported_model(), for_training=True)
    model.model_with_loss.forward = return_targets_as_losses
    model_trainer = make_trainer(model, tmp_path, loss_over=loss_over)
    model_trainer.optimizer, model_trainer.memory_plan = (
        Optimizer(model),
        TrainingPlan(microbatch_tokens, False, False, 0),
    )
    batch = [Example(np.array([0, *t]), np.arange(len(t) + 1) > 0) for t in ([4], [2] * 4, [2] * 5)]
    assert model_trainer.backward([*batch, batch[0]]).tolist() == pytest.approx([expected_loss, 4, 8, 10, 4])


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize("memory_in_tokens", [25, 10])
def test_microbatching_and_activation_checkpointing_preserve_loss_and_gradient_norm(
    imported_model, tmp_path, monkeypatch, dtype, tolerance, memory_in_tokens
):
    def run_job():
        model = load_model(imported_model(), dtype, for_training=True)
        state = make_trainer(model, tmp_path).run([Stage(EXAMPLES)])
        return model, [row[key] for row in state.steps for key in ("loss", "grad_norm")]

    model, expected = run_job()
    assert not model.model_with_loss.model.is_activation_checkpointing
    bytes_per_token = (model.dimensions.layer_count + 0.5) * model.dimensions.get_layer_activation_bytes_per_token(
        dtype.itemsize
    )
    monkeypatch.setattr(constants, "CPU_WORKING_BYTES", int(memory_in_tokens * bytes_per_token))
    model, actual = run_job()
    assert model.model_with_loss.model.is_activation_checkpointing == (memory_in_tokens < 20)
    assert actual == pytest.approx(expected, rel=tolerance)


@pytest.mark.parametrize(("loss_over", "expected"), [("tokens", (3 * 4 + 8) / (3 + 4)), ("examples", (3 * 4 + 2) / 4)])
def test_task_weight_scales_its_loss_contribution(imported_model, tmp_path, loss_over, expected):
    model = load_model(imported_model(), for_training=True)
    model.model_with_loss.forward = return_targets_as_losses
    batch = [Example(np.array([0, *t]), np.arange(len(t) + 1) > 0, task) for task, t in (("a", [4]), ("b", [2] * 4))]
    (step,) = (
        make_trainer(model, tmp_path, loss_over=loss_over, task_weights={"a": 3, "b": 1}).run([Stage(batch)]).steps
    )
    assert (step["loss"], step["task_losses"]) == (pytest.approx(expected), {"a": 4, "b": 2})


def test_job_saves_checkpoint_and_stops_before_deadline(imported_model, tmp_path, monkeypatch):
    """The fake clock advances only in forward passes, by 60 seconds each."""
    now = [0]
    monkeypatch.setattr("cpift.training.checkpoint_timer.time", SimpleNamespace(time=lambda: now[0]))

    def run_job(directory, **options):
        model = load_model(imported_model(), for_training=True)
        model.model_with_loss.register_forward_hook(lambda *_: now.append(now.pop() + 60))
        return make_trainer(model, tmp_path / directory, **options).run([Stage(EXAMPLES)]), model.weights

    with pytest.raises(JobInterrupted, match="ahead of the time limit, after step 3"):
        run_job("interrupted", deadline=300)
    (state, resumed), (_, uninterrupted) = run_job("interrupted"), run_job("uninterrupted")
    assert [row["attempt"] for row in state.steps] == [1, 1, 1, 2, 2, 2]
    torch.testing.assert_close(resumed, uninterrupted, rtol=0, atol=0)


def test_nan_loss_raises_error_with_step_number(imported_model, tmp_path):
    model, calls = load_model(imported_model(), for_training=True), itertools.count(1)
    model.model_with_loss.register_forward_hook(
        lambda _module, _inputs, output: output._replace(losses=output.losses * (math.nan if next(calls) == 3 else 1))
    )
    with pytest.raises(UserError, match="NaN or infinite at step 3"):
        make_trainer(model, tmp_path, save_every=1).run([Stage(EXAMPLES)])
    assert not (tmp_path / "step-000000003").exists()


@pytest.mark.parametrize("stop_at", [None, 6, 9, 12])
def test_stage_that_raises_validation_error_is_rolled_back(imported_model, tmp_path, stop_at):
    good, bad = ([Example(np.array([5, 6, target]), np.array([False, False, True]))] * 24 for target in (7, 8))
    validation, calls = ValidationPlan({"a": good[:1]}, keep_best=True, may_roll_back=True), itertools.count(1)

    def run_job(directory, stages, **options):
        model = load_model(imported_model(), for_training=True)
        return model, make_trainer(model, tmp_path / directory, validation=validation, **options).run(stages)

    if stop_at:
        with pytest.raises(JobInterrupted):
            run_job("both", [Stage(good), Stage(bad)], stop_requested=lambda: next(calls) == stop_at)
    (both, state), (first_only, _) = run_job("both", [Stage(good), Stage(bad)]), run_job("first", [Stage(good)])
    assert [(row["stage"], row["kept"]) for row in state.checks] == [(0, True), (1, True), (2, False)]
    torch.testing.assert_close(both.weights, first_only.weights, rtol=0, atol=0)


def make_validation_rows(sequence_accuracy, token_accuracy, loss):
    return [{"task": "a", "all_tokens_right": sequence_accuracy, "token_accuracy": token_accuracy, "loss": loss}]


def test_validation_error_ranks_by_accuracy_and_breaks_near_ties_by_loss():
    assert (
        compute_validation_error(make_validation_rows(0.62, 0.9, 0.8))
        < compute_validation_error(make_validation_rows(0.6, 0.9, 0.4))
        < compute_validation_error(make_validation_rows(0.6, 0.9, 0.5))
    )
    assert (
        compute_validation_error(make_validation_rows(0, 0.7, 1.2))
        < compute_validation_error(make_validation_rows(0, 0.68, 1.1))
        < compute_validation_error(make_validation_rows(1, 1, math.nan))
    )


@pytest.mark.parametrize(
    ("last_metrics", "may_roll_back", "expected_kept"),
    [((0.4, 0.9), False, True), ((0.4, 1.1), False, False), ((0.4, 0.9), True, False)],
)
def test_keep_best_needs_higher_error_and_loss_but_rollback_needs_only_higher_error(
    imported_model, tmp_path, monkeypatch, last_metrics, may_roll_back, expected_kept
):
    results = iter(
        [
            make_validation_rows(0, 0, 5),
            make_validation_rows(0.5, 0.5, 1),
            make_validation_rows(last_metrics[0], 0.5, last_metrics[1]),
        ]
    )
    monkeypatch.setattr("cpift.training.trainer.compute_validation_metrics", lambda *_: next(results))
    validation = ValidationPlan({}, checks_per_stage=2, keep_best=True, may_roll_back=may_roll_back)
    state = make_trainer(load_model(imported_model(), for_training=True), tmp_path, validation=validation).run(
        [Stage(EXAMPLES)]
    )
    assert [row["kept"] for row in state.checks] == [True, True, expected_kept]


def test_validation_count_is_preserved_when_stage_step_count_changes(imported_model, tmp_path):
    class VaryingLengthStage(Stage):
        def iter_batches(self, batch_size, losses):
            return (
                sampling.TrainingBatch(self.examples[:batch_size], step_count)
                for step_count in (9, 9, 9, 9, 9, 10, 8, 8)
            )

    model_trainer = make_trainer(
        load_model(imported_model(), for_training=True), tmp_path, validation=ValidationPlan({"a": EXAMPLES[:1]}, 3)
    )
    assert [row["step"] for row in model_trainer.run([VaryingLengthStage(EXAMPLES)]).checks] == [0, 3, 7, 8]


@given(st.integers(1, 10**6), st.integers(1, 64))
def test_small_task_gets_more_epochs_and_smaller_batches_but_no_more_rows_than_larger_task(row_count, batch_size):
    sampled_counts = [n * compute_small_task_repeats(n) for n in (row_count, row_count + 1)]
    assert row_count <= sampled_counts[0] <= min(4 * row_count, max(row_count, 1000), sampled_counts[1])
    assert min(4, batch_size) <= sampling.get_small_task_batch_size(row_count, batch_size) <= batch_size
    assert sampling.get_small_task_batch_size(row_count + 200 * batch_size, batch_size) == batch_size


sizes = st.lists(st.integers(1, 40), min_size=1, max_size=4)


def make_task_data(sizes):
    return {f"t{i}": [Example(np.full(3 + i, i), np.ones(3 + i, bool)) for _ in range(n)] for i, n in enumerate(sizes)}


@given(sizes, st.floats(0, 1), st.booleans())
def test_consolidation_stages_partition_one_balanced_sample(sizes, fraction, mixed):
    data = make_task_data(sizes)
    sample, groups = sampling.sample_for_consolidation(data, fraction, 1, 0), [[task] for task in reversed(data)]
    stages = sampling.build_consolidation_stages(sample, groups, mixed, freeze=True)
    counts = np.bincount([example.input_ids[0] for stage in stages for example in stage.examples], minlength=len(sizes))
    assert len(set(counts)) == 1
    assert -1e-5 <= counts.sum() - fraction * sum(sizes) <= len(sizes)
    assert [list(stage.frozen_tasks) for stage in stages] == [
        [group[0] for group in groups[:k]] for k in range(len(groups))
    ]


@given(sizes, st.integers(1, 2000))
def test_baselines_use_their_token_budget(sizes, token_budget):
    data = make_task_data(sizes)
    by_group = sampling.build_budgeted_stages(data, sampling.assign_random_groups(list(data), 3, 0), token_budget, 0)
    for stages in (
        sampling.build_budgeted_stages(data, [list(data)], token_budget, 0),
        sampling.build_balanced_budgeted_stages(data, token_budget, 0),
        by_group,
    ):
        assert 0 <= sum(count_tokens(stage.examples) for stage in stages) - token_budget <= 6 * len(stages)


@given(st.lists(st.integers(1, 10**6), min_size=1, max_size=5), st.floats(0.1, 3), st.floats(0, 1))
def test_balancing_preserves_token_count_and_caps_repeats(rows, epochs, balance):
    sizes = {f"t{i}": (count, count * (3 + i)) for i, count in enumerate(rows)}
    task_epochs = sampling.compute_balanced_epochs(sizes, epochs, balance)
    cost = sum(task_epochs[task] * tokens for task, (_, tokens) in sizes.items())
    assert cost == pytest.approx(epochs * sum(tokens for _, tokens in sizes.values()))
    expected = [min(4, (max(rows) / count) ** balance) for count in rows]
    assert [count / min(task_epochs.values()) for count in task_epochs.values()] == pytest.approx(expected)


@given(sizes, st.floats(0.1, 3))
def test_interleaving_keeps_task_proportions_in_every_prefix(sizes, epochs):
    data = make_task_data(sizes)
    tasks = np.array(
        [example.input_ids[0] for example in sampling.sample_interleaved(data, dict.fromkeys(data, epochs), 0)]
    )
    for task, size in enumerate(sizes):
        cumulative_counts = np.cumsum(tasks == task)
        assert cumulative_counts[-1] == max(1, round(epochs * size))
        assert np.abs(cumulative_counts - np.linspace(0, cumulative_counts[-1], len(tasks) + 1)[1:]).max() <= len(sizes)


def sample_hard_examples(data, epochs, batch_size, get_loss):
    stage, losses, batches = HardExampleStage.from_epochs(data, dict.fromkeys(data, epochs), 0), [], []
    for batch in stage.iter_batches(batch_size, losses):
        batches.append(batch)
        losses += map(get_loss, batch.examples)
    return stage, batches, [example for batch in batches for example in batch.examples]


@given(sizes, st.floats(0.1, 3), st.integers(1, 9))
def test_hard_example_sampling_matches_plain_order_while_losses_are_high(sizes, epochs, batch_size):
    stage, _, sampled = sample_hard_examples(make_task_data(sizes), epochs, batch_size, lambda example: 50)
    assert list(map(id, sampled)) == list(map(id, stage.examples))


@given(sizes, st.floats(0.1, 3), st.integers(1, 9), st.randoms(use_true_random=True))
def test_hard_example_sampling_preserves_token_count_and_task_mix_and_completes_schedule(
    sizes, epochs, batch_size, random
):
    data = {
        f"t{i}": [Example(np.full(2 + n % 7, i), np.ones(2 + n % 7, bool)) for n in range(rows)]
        for i, rows in enumerate(sizes)
    }
    stage, batches, sampled = sample_hard_examples(data, epochs, batch_size, lambda example: random.choice([0, 0.5, 9]))
    assert 0 <= count_tokens(sampled) - count_tokens(stage.examples) < 8
    assert all(e.input_ids[0] == planned.input_ids[0] for e, planned in zip(sampled, itertools.cycle(stage.examples)))
    assert all(batch.stage_step_count > number for number, batch in enumerate(batches[:-1], 1))
    assert batches[-1].stage_step_count == len(batches)


def test_hard_example_sampling_covers_all_rows_then_samples_learned_rows_at_min_probability():
    rows = [Example(np.array([row, row % 2]), np.ones(2, bool)) for row in range(1000)]
    _, _, sampled = sample_hard_examples({"a": rows}, 4, 8, lambda example: 50 * example.input_ids[1])
    assert len(set(map(id, sampled[:1000]))) == 1000
    assert np.mean([example.input_ids[1] for example in sampled[1000:]]) == pytest.approx(1 / 1.1, abs=0.02)


def test_hard_example_sampling_restores_probabilities_on_resume(imported_model, tmp_path):
    rows = [Example(np.array([5, first, 7 + first % 4 // 3]), np.array([False, False, True])) for first in range(12)]
    plan, calls = [HardExampleStage.from_epochs({"a": rows}, {"a": 8}, 0)], itertools.count(1)

    def run_job(directory, stages, **options):
        model = load_model(imported_model(), for_training=True)
        make_trainer(model, tmp_path / directory, rate=0.05, **options).run(stages)
        return model.weights

    with pytest.raises(JobInterrupted):
        run_job("interrupted", plan, stop_requested=lambda: next(calls) == 15)
    uninterrupted = run_job("uninterrupted", plan)
    torch.testing.assert_close(run_job("interrupted", plan), uninterrupted, rtol=0, atol=0)
    assert not torch.equal(
        run_job("planned", [Stage(plan[0].examples)])["model.norm.weight"], uninterrupted["model.norm.weight"]
    )


@given(sizes, st.floats(0, 1), st.floats(0.1, 3))
def test_extension_uses_all_new_rows_and_fraction_of_inherited_rows(sizes, fraction, epochs):
    data = make_task_data([30, *sizes])
    sample = sampling.sample_for_consolidation(data, fraction, epochs, 0, unsampled_tasks=["t0"])
    new = sample.pop("t0")
    assert (len(new), len(set(map(id, new)))) == (round(30 * epochs), min(30, round(30 * epochs)))
    assert -1e-5 <= sum(map(len, sample.values())) - fraction * sum(sizes) <= len(sizes)


@given(st.integers(1, 200), st.floats(0, 1))
def test_schedule_factor_peaks_at_one_and_is_always_positive(steps, warmup):
    rates = [
        Hyperparameters(1, 1, 1, 1, 2, 0, warmup, 1).get_schedule_factor(step, steps) for step in range(1, steps + 1)
    ]
    assert max(rates) == 1
    assert min(rates) > 0


def test_remaining_time_estimate_excludes_first_step(monkeypatch):
    clock, lines = iter([0, 60, *range(61, 80)]), []
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    monkeypatch.setattr(progress, "log", SimpleNamespace(info=lines.append))
    progress_log = progress.ProgressLog(remaining_tokens=10_000)
    for step in range(1, 12):
        progress_log.log_step(step, 100, 1.0, 100)
    assert lines[1:] == ["step 11/100  loss 1.000  100 tokens/s  0:01:29 left"]
