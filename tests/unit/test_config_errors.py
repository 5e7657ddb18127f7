import pytest

from cpift.config import parse_config
from cpift.config.peer_keys import PEER_KEY_HINTS
from cpift.errors import UserError
from running import REPOSITORY

TASK = {"name": "a", "train": "a.jsonl"}


def get_error_lines(**keys):
    with pytest.raises(UserError) as error:
        parse_config({"model": "m", "tasks": [TASK], **keys})
    return [line.removeprefix("config: ") for line in str(error.value).splitlines()]


def test_all_invalid_keys_and_values_are_reported_together():
    lines = get_error_lines(
        num_train_epochs=3,
        sed=1,
        tasks=[TASK | {"tset": "x", "weight": -1}, {"name": "b"}],
        train={"learning_rate": "fast", "cutoff_len": 512},
        lora={"r": 8},
    )
    assert lines == [
        "unknown key 'num_train_epochs'; use `train.epochs`",
        "unknown key 'sed'; the nearest valid key is 'seed'",
        "tasks[0]: unknown key 'tset'; the nearest valid key is 'test'",
        "tasks[0].weight: Input should be greater than or equal to 0, not -1",
        "tasks[1]: `train` is required",
        "train: unknown key 'cutoff_len'; use `train.max_length`",
        "train.learning_rate: Input should be a valid number, unable to parse string as a number, not 'fast'",
        "lora: unknown key 'r'; use `lora.rank`",
    ]


@pytest.mark.parametrize("key", PEER_KEY_HINTS)
def test_a_peer_key_is_rejected_with_its_hint_and_is_documented(key):
    assert get_error_lines(**{key: 1}) == [f"unknown key {key!r}; {PEER_KEY_HINTS[key]}"]
    assert f"`{key}`" in (REPOSITORY / "docs/migrating.md").read_text()


def test_all_conflicts_between_keys_are_reported_together():
    lines = get_error_lines(
        tasks=[TASK, TASK], cluster={"order": ["z"]}, device="cuda", resources={"gpus": 0}, drop=["y"]
    )
    assert [line.partition(":")[0] for line in lines] == ["tasks", "cluster.order", "resources.gpus", "drop"]
