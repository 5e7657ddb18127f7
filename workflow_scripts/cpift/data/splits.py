"""Assigns rows to splits by a seeded hash of the prompt, so that assignments are stable as rows are added."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cpift.data.chat.conversation import Conversation
from cpift.errors import UserError
from cpift.utils.seeding import derive_seed

_HASH_RANGE = 1 << 63
_MIN_HELD_OUT_ROWS = 10  # The report treats a task with fewer held-out rows as too small to evaluate.
# Above _MIN_HELD_OUT_ROWS, because length limits and decontamination may remove rows later.
_SMALL_TASK_HELD_OUT_ROWS = 12
_MAX_SMALL_TASK_HELD_OUT_FRACTION = 0.2


class RowEntry(NamedTuple):
    """A parsed row with its split hash and its location in the source."""

    conversation: Conversation
    split_hash: int  # Uniform in [0, _HASH_RANGE), and equal for rows that must be in the same split.
    file_path: str
    row_number: int
    file_label: str = ""  # The file's path relative to the source.
    record_id: str | None = None  # The value of the record's `id` column.


def compute_split_hash(conversation: Conversation, seed: int) -> int:
    return derive_seed(seed, "split", conversation.first_prompt)


def split_entries(
    entries: Sequence[RowEntry], held_out_splits: Sequence[str], holdout: float, enforce_min_rows: bool, seed: int
) -> dict[str, list[RowEntry]]:
    """Partition `entries` into `train` and `held_out_splits`, each of which gets about the fraction `holdout`.

    Validation takes the lowest split hashes and test the highest. With `enforce_min_rows`, the held-out splits of a
    small task are enlarged to at least _MIN_HELD_OUT_ROWS rows if the task has enough rows.
    """
    requested_rows, max_enlarged_rows = holdout * len(entries), int(_MAX_SMALL_TASK_HELD_OUT_FRACTION * len(entries))
    rows_per_hash = Counter(entry.split_hash for entry in entries)
    selected = _assign_hashes_by_threshold(rows_per_hash, held_out_splits, holdout)
    are_sizes_close = all(
        abs(_count_rows(hashes, rows_per_hash) - requested_rows) <= requested_rows / 4 for hashes in selected.values()
    )
    common_hashes = set() if are_sizes_close else _find_common_first_turns(entries, max(3, requested_rows / 4))
    if common_hashes:
        entries = [
            entry._replace(split_hash=_hash_last_prompt(entry, seed)) if entry.split_hash in common_hashes else entry
            for entry in entries
        ]
        rows_per_hash = Counter(entry.split_hash for entry in entries)
        selected = _assign_hashes_by_threshold(rows_per_hash, held_out_splits, holdout)
    if len(rows_per_hash) <= len(held_out_splits):
        raise UserError(
            f"{len(rows_per_hash)} distinct prompts are too few to split off {' and '.join(held_out_splits)} data. "
            "Add more rows"
        )
    min_rows = _MIN_HELD_OUT_ROWS if enforce_min_rows and max_enlarged_rows >= _MIN_HELD_OUT_ROWS else 1
    target_rows = max(round(requested_rows), min(_SMALL_TASK_HELD_OUT_ROWS, max_enlarged_rows) if min_rows > 1 else 1)
    # A split's size may deviate by this factor, or by three rows, so that assignments are stable as a file grows.
    tolerance = 1.25 if common_hashes else 2
    lower_bound = max(min_rows, min(requested_rows / tolerance, requested_rows - 3))
    upper_bound = max(tolerance * target_rows, target_rows + 3)
    for split in held_out_splits:
        if not lower_bound <= _count_rows(selected[split], rows_per_hash) <= upper_bound:
            other_hashes = {split_hash for other in held_out_splits if other != split for split_hash in selected[other]}
            selected[split] = _select_hashes_for_row_count(
                sorted(rows_per_hash.keys() - other_hashes, reverse=split == "test"), rows_per_hash, target_rows
            )
    split_by_hash = {split_hash: split for split, hashes in selected.items() for split_hash in hashes}
    splits: dict[str, list[RowEntry]] = {name: [] for name in ("train", *held_out_splits)}
    for entry in entries:
        splits[split_by_hash.get(entry.split_hash, "train")].append(entry)
    return splits


def _count_rows(hashes: set[int], rows_per_hash: Mapping[int, int]) -> int:
    return sum(rows_per_hash[split_hash] for split_hash in hashes)


def _assign_hashes_by_threshold(
    hashes: Mapping[int, int], held_out_splits: Sequence[str], holdout: float
) -> dict[str, set[int]]:
    """Return the hashes of each held-out split: the lowest or highest `holdout` fraction of the hash range.

    Each split, including train, gets at least one hash.
    """
    low = max(min(hashes), int(holdout * _HASH_RANGE)) if "validation" in held_out_splits else -1
    high = min(max(hashes), int((1 - holdout) * _HASH_RANGE)) if "test" in held_out_splits else _HASH_RANGE
    if not any(low < split_hash < high for split_hash in hashes):
        low = min(hashes) if "validation" in held_out_splits else -1
        high = max(hashes) if "test" in held_out_splits else _HASH_RANGE
    selected = {
        "validation": {split_hash for split_hash in hashes if split_hash <= low},
        "test": {split_hash for split_hash in hashes if split_hash >= high},
    }
    return {split: selected[split] for split in held_out_splits}


def _find_common_first_turns(entries: Sequence[RowEntry], max_chats: float) -> set[int]:
    """Return the split hashes of first prompts, such as "hi", that start over `max_chats` distinct multi-turn chats.

    Those chats may be assigned to different splits.
    """
    prompts_by_hash: dict[int, set[str]] = defaultdict(set)
    for entry in entries:
        if len(entry.conversation.supervised) > 1:
            prompts_by_hash[entry.split_hash].add(entry.conversation.last_prompt)
    return {split_hash for split_hash, prompts in prompts_by_hash.items() if len(prompts) > max_chats}


def _hash_last_prompt(entry: RowEntry, seed: int) -> int:
    return derive_seed(seed, "split", entry.conversation.last_prompt)


def _select_hashes_for_row_count(hashes: Sequence[int], rows_per_hash: Mapping[int, int], target_rows: int) -> set[int]:
    """Return the first `hashes` that total `target_rows` rows. Skip oversized groups, and leave one for training."""
    selected: set[int] = set()
    row_count = 0
    for split_hash in hashes:
        if row_count >= target_rows or len(selected) == len(hashes) - 1:
            break
        if row_count + rows_per_hash[split_hash] <= 1.5 * target_rows:
            selected.add(split_hash)
            row_count += rows_per_hash[split_hash]
    return selected or {min(hashes, key=rows_per_hash.__getitem__)}


def select_eval_half(split: str, entries: Sequence[RowEntry], seed: int) -> list[RowEntry]:
    """Return the half of `entries` that belongs to `split`, for a source that validation and test share."""
    hashes = [_hash_last_prompt(entry, seed) for entry in entries]
    distinct_hashes = sorted(set(hashes))
    lower_half = set(distinct_hashes[: (len(distinct_hashes) + 1) // 2])
    return [
        entry
        for entry, split_hash in zip(entries, hashes, strict=True)
        if (split_hash in lower_half) == (split == "validation")
    ]


def subsample_entries(entries: list[RowEntry], max_rows: int | None) -> list[RowEntry]:
    """Return a seeded sample of `max_rows` entries in file order.

    Files are often sorted by label, so a prefix would be biased.
    """
    if max_rows is None or len(entries) <= max_rows:
        return entries
    shuffled_indices = sorted(
        range(len(entries)), key=lambda i: derive_seed(entries[i].split_hash, entries[i].conversation.messages)
    )
    return [entries[i] for i in sorted(shuffled_indices[:max_rows])]
