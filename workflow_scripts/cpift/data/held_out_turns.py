"""Splits held-out examples into their supervised turns, and samples the turns that every model is scored on."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from cpift.data.dataset import Example, iterate_examples, sample_held_out_indices
from cpift.utils.parquet import open_table


class HeldOutTurn(NamedTuple):
    """One supervised answer. The tokens of `example` before `start` are its reference history."""

    example: Example  # one object for all turns of a table row
    start: int
    end: int
    example_index: int  # the row of the held-out table
    # Turns are counted from the example's end, because decontamination may unmask its first answers.
    later_answer_count: int
    prompt: str  # `prompt` and `reference` are stored only for an example's last answer, and are otherwise empty
    reference: str


def find_answer_spans(loss_mask: np.ndarray) -> list[tuple[int, int]]:
    """Return the start and end token index of each answer: each run of True in `loss_mask`."""
    edges = np.flatnonzero(np.diff(loss_mask, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


def read_held_out_turns(path: Path, max_turns: int, seed: int) -> list[HeldOutTurn]:
    """Load a seeded sample of at most `max_turns` turns of the held-out table at `path`, in table order."""
    table, turns = open_table(path).read(), []
    examples = (example for batch in table.to_batches() for example in iterate_examples(batch))
    rows = zip(examples, table["prompt"].to_pylist(), table["reference"].to_pylist(), strict=True)
    for index, (example, prompt, reference) in enumerate(rows):
        *earlier_spans, last_span = find_answer_spans(example.loss_mask)
        turns += [
            HeldOutTurn(example, start, end, index, len(earlier_spans) - position, "", "")
            for position, (start, end) in enumerate(earlier_spans)
        ]
        turns.append(HeldOutTurn(example, *last_span, index, 0, prompt, reference))
    return [turns[index] for index in sample_held_out_indices(len(turns), max_turns, seed)]
