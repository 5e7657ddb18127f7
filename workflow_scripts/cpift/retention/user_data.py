"""Reads the rows of `retention.data`, which replace the base model's samples or prompt them."""

from pathlib import Path

import numpy as np

from cpift.data.dataset import Example, read_held_out_sample
from cpift.retention.sampler import BaseModelSampler
from cpift.utils.seeding import derive_seed


def read_user_samples(
    table: Path, max_count: int, sampler: BaseModelSampler, has_prompts_only: bool, seed: int
) -> list[Example]:
    """Return at most `max_count` shuffled rows of the token table `table`, each within the sampler's token limit."""
    rows = read_held_out_sample(table, max_count, seed)[0]
    rows = [rows[index] for index in np.random.default_rng(derive_seed(seed, "retention")).permutation(len(rows))]
    prompt_lengths = [int(row.loss_mask.argmax()) for row in rows]
    if has_prompts_only:
        return sampler.complete_prompts(
            [row.input_ids[:length].tolist() for row, length in zip(rows, prompt_lengths, strict=True)]
        )
    return [row.truncate(length + sampler.max_new_tokens) for row, length in zip(rows, prompt_lengths, strict=True)]
