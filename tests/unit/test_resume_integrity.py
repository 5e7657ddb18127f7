"""A corrupt resume checkpoint is detected, and never changes the final weights."""

import itertools
import json

import numpy as np
import pytest
import torch

from cpift.data.dataset import Example
from cpift.errors import JobInterrupted, UserError
from cpift.training.checkpointing import CheckpointManager
from cpift.training.sampling import Stage
from cpift.training.trainer import ValidationPlan
from lora_helpers import load_lora_model, train_lora
from tiny import load_model
from training_helpers import EXAMPLES, make_trainer


def zero_middle_bytes(path):
    content = bytearray(path.read_bytes())
    middle = len(content) // 2
    content[middle : middle + 512] = bytes(min(512, len(content) - middle))
    path.write_bytes(content)


def change_stages_done(path):
    path.write_text(path.read_text().replace('"stages_done": 0', '"stages_done": 1'))


@pytest.mark.parametrize(
    ("file", "corrupt"),
    [
        ("__0_0.distcp", zero_middle_bytes),
        (".metadata", zero_middle_bytes),
        (".metadata", lambda path: path.unlink()),
        ("progress.json", zero_middle_bytes),
        ("progress.json", change_stages_done),
        *(("progress.json", lambda path, text=text: path.write_bytes(text)) for text in (b"", b"{}", b"[]", b"\xff")),
    ],
)
def test_corrupt_checkpoint_falls_back_to_previous_checkpoint(imported_model, tmp_path, file, corrupt):
    first, second = (load_model(imported_model(), for_training=True) for _ in range(2))
    make_trainer(first, tmp_path, save_every=2).run([Stage(EXAMPLES)])
    corrupt(tmp_path / "step-000000006" / file)
    state = make_trainer(second, tmp_path, save_every=2).run([Stage(EXAMPLES)])
    assert [row["attempt"] for row in state.steps] == [1, 1, 1, 1, 2, 2]
    torch.testing.assert_close(second.weights, first.weights, rtol=0, atol=0)


def test_checkpoint_without_checksums_is_resumed(imported_model, tmp_path):
    make_trainer(load_model(imported_model(), for_training=True), tmp_path, save_every=4).run([Stage(EXAMPLES)])
    path = tmp_path / "step-000000004/progress.json"
    metadata = json.loads(path.read_text())
    del metadata["checksums"], metadata["progress_checksum"]
    del metadata["progress"]["start_losses"], metadata["progress"]["stage_snapshots"]
    path.write_text(json.dumps(metadata))
    state = make_trainer(load_model(imported_model(), for_training=True), tmp_path, checks_divergence=True).run(
        [Stage(EXAMPLES)]
    )
    assert [row["attempt"] for row in state.steps] == [1, 1, 1, 1, 2, 2]


@pytest.mark.parametrize("corrupt_file", ["best-000000006/__0_0.distcp", "stage-1/__0_0.distcp", "saved-1/weights"])
def test_resume_skips_checkpoint_with_corrupt_dependency(imported_model, tmp_path, corrupt_file):
    good, bad = ([Example(np.array([5, 6, target]), np.array([False, False, True]))] * 24 for target in (7, 8))

    def run_job(directory, **options):
        def save_stage(stage):
            (directory / f"saved-{stage}").mkdir(exist_ok=True)
            (directory / f"saved-{stage}/weights").write_bytes(b"w" * 2000)
            return directory / f"saved-{stage}"

        model, validation = (
            load_lora_model(imported_model()),
            ValidationPlan({"a": good[:1]}, keep_best=True, may_roll_back=True),
        )
        options |= {"validation": validation, "after_stage": save_stage, "save_every": 5}
        state = train_lora(model, directory, [Stage(good), Stage(bad)], **options)
        return state, model.model_with_loss.eval()(good[:1]).losses

    calls = itertools.count(1)
    with pytest.raises(JobInterrupted):
        run_job(tmp_path / "resumed", stop_requested=lambda: next(calls) == 8)
    zero_middle_bytes(tmp_path / "resumed" / corrupt_file)
    (state, losses), (_, expected) = run_job(tmp_path / "resumed"), run_job(tmp_path / "uninterrupted")
    assert [row["attempt"] for row in state.steps] == [1] * 5 + [2] * 7
    assert torch.equal(losses, expected)


def test_loading_checkpoint_corrupted_during_job_raises_error(imported_model, tmp_path):
    model = load_model(imported_model(), for_training=True)
    checkpoint_manager = CheckpointManager(tmp_path, model.runtime)
    checkpoint_manager.save_checkpoint("best-1", {"weights": model.weights}, {})
    zero_middle_bytes(tmp_path / "best-1/__0_0.distcp")
    with pytest.raises(UserError, match="best-1 is corrupt"):
        checkpoint_manager.load_checkpoint("best-1", {"weights": model.weights})
