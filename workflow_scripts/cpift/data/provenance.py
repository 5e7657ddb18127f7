"""Provenance tables: the source file, row number and id of each example, aligned with its token table.

Provenance is stored separately so that the token table does not change when only row numbers change.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from cpift.data.chat.conversation import Conversation
from cpift.data.chat.tokenization import ChatFormat
from cpift.data.held_out_turns import HeldOutTurn
from cpift.data.splits import RowEntry
from cpift.errors import UserError
from cpift.utils.parquet import Row, read_rows


def build_provenance_row(entry: RowEntry, turns: list[int], is_held_out: bool) -> Row:
    """Return the provenance of one example of `entry`. `turns` are the message indices of the example's answers."""
    provenance = {"file": entry.file_label, "row": entry.row_number, "id": entry.record_id}
    if is_held_out:
        conversation = replace(
            entry.conversation, messages=entry.conversation.messages[: turns[-1] + 1], supervised=turns
        )
        # Keys are not sorted, because templates render tools and arguments in their original order.
        provenance["conversation"] = json.dumps(asdict(conversation), default=str)
    return provenance


def retokenize_turns(
    turns: Sequence[HeldOutTurn], provenance_path: Path, chat: ChatFormat, max_length: int
) -> list[HeldOutTurn]:
    """Return `turns` with the tokens that the template and tokenizer of `chat` give them."""
    provenance_rows, retokenized = read_rows(provenance_path), []
    for turn in turns:
        provenance = provenance_rows[turn.example_index]
        if not provenance["conversation"]:
            raise UserError(
                "the run in `extends` did not store its held-out rows as text, so they cannot be tokenized for "
                "another model. Rerun that run's config with this version of cpift first"
            )
        conversation = Conversation(**json.loads(provenance["conversation"]))
        conversation.supervised = [conversation.supervised[-1 - turn.later_answer_count]]
        try:
            ((example, (start,)),) = chat.encode_examples(chat.render_conversation(conversation))
            if start >= max_length:
                raise UserError(
                    f"the prompt is longer than the model's limit of {max_length} tokens. Shorten the row, or use a "
                    "model with a longer context"
                )
        except UserError as error:
            raise UserError(f"{provenance['file']}, row {provenance['row']}: {error}") from None
        example = example.truncate(max_length)
        retokenized.append(turn._replace(example=example, start=start, end=len(example.input_ids)))
    return retokenized
