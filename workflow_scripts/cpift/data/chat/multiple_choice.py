"""Formats multiple-choice options and resolves which option an answer refers to."""

from collections.abc import Iterable
from string import ascii_uppercase

from cpift.config import Choices
from cpift.data.io.values import (
    ClassLabelName,
    Record,
    convert_to_text,
    get_record_field,
    normalize_key,
    parse_list_value,
)
from cpift.errors import UserError

_NOTATIONS = ("an index", "a letter", "the option's text")


def _is_index(text: str, indices: range) -> bool:
    """Return whether `text` is an integer in `indices`.

    Accept `2.0`: pandas saves integer columns with missing values as floats.
    """
    number = text.removesuffix(".0")
    return number.isdecimal() and len(number) < 4 and int(number) in indices


class MultipleChoiceParser:
    """Parses answers written as an index, a letter or the option's text.

    The answer `2` among the options 1, 2 and 3 is ambiguous, so the notation is inferred from the whole file.
    """

    def __init__(self, choices: Choices) -> None:
        self.options_key, self.answer_key = normalize_key(choices.options), normalize_key(choices.answer)
        self._first_index = choices.first_index
        self._has_explicit_first_index = "first_index" in choices.model_fields_set
        self._notations: tuple[str, ...] = _NOTATIONS
        self._has_mixed_notations = False

    def infer_answer_format(self, records: Iterable[Record]) -> None:
        """Select the notations that are valid for all `records`.

        If there is none, each row must be unambiguous alone.
        """
        valid_notations, fits_index_or_letter = set(_NOTATIONS), True
        for record in records:
            try:
                notations = self._resolve_answer_indices(record, self._read_options(record)).keys()
            except UserError:
                continue  # `parse_options_and_answer` raises this error later, when the row number is known.
            valid_notations &= notations or valid_notations
            fits_index_or_letter &= set(notations) != {"the option's text"}
        self._has_mixed_notations = not valid_notations
        if self._has_explicit_first_index and "an index" in valid_notations:
            valid_notations = {"an index"}
        elif self._has_explicit_first_index and self._has_mixed_notations and fits_index_or_letter:
            valid_notations = {"an index", "a letter"}
        self._notations = tuple(notation for notation in _NOTATIONS if notation in valid_notations) or _NOTATIONS

    def parse_options_and_answer(self, record: Record) -> tuple[str, str]:
        """Return the options as lettered lines, and the answer's letter, which is empty if the answer is withheld."""
        options = self._read_options(record)
        options_text = "\n".join(
            f"{letter}. {option}" for letter, option in zip(ascii_uppercase, options, strict=False)
        )
        index_by_notation = {
            notation: index
            for notation, index in self._resolve_answer_indices(record, options).items()
            if notation in self._notations
        }
        answer = convert_to_text(get_record_field(record, self.answer_key), self.answer_key).strip()
        if len(set(index_by_notation.values())) > 1:
            interpretations = " and ".join(
                f"option {ascii_uppercase[index]} as {notation}" for notation, index in index_by_notation.items()
            )
            raise UserError(
                f"the answer {answer!r} is ambiguous: it could mean {interpretations}, and the file's other rows do "
                "not determine the notation. Write the answers as indices, and set `choices.first_index` to 0 or 1"
            )
        if (
            self._has_mixed_notations
            and not self._has_explicit_first_index
            and _is_index(answer, range(len(options) + 1))
        ):
            raise UserError(
                f"the answer {answer!r} is ambiguous: the file mixes numbers with letters or option texts, so the "
                "numbers may count from 0 or from 1. Set `choices.first_index` to 0 or 1"
            )
        if index_by_notation:
            return options_text, ascii_uppercase[next(iter(index_by_notation.values()))]
        if answer in ("", "-1"):
            return options_text, ""
        raise UserError(
            f"the answer {answer!r} matches none of the row's {len(options)} options (`first_index` is "
            f"{self._first_index}). Correct the answer, or set `choices.first_index`"
        )

    def _read_options(self, record: Record) -> list[str]:
        options = parse_list_value(get_record_field(record, self.options_key), self.options_key)
        if len(options) > len(ascii_uppercase):
            raise UserError(
                f"the row has {len(options)} options, and the limit is {len(ascii_uppercase)}. Remove some options, or "
                "remove the row"
            )
        return [convert_to_text(option, self.options_key) for option in options]

    def _resolve_answer_indices(self, record: Record, options: list[str]) -> dict[str, int]:
        """Return the option index that the answer refers to, for each notation in which the answer is valid."""
        answer = get_record_field(record, self.answer_key)
        text = convert_to_text(answer, self.answer_key).strip()
        stripped_options = [option.strip() for option in options]
        if isinstance(answer, ClassLabelName) and (text.isdecimal() or text not in stripped_options):
            return {"an index": answer.class_index} if 0 <= answer.class_index < len(options) else {}
        index_by_notation = {}
        if _is_index(text, range(self._first_index, self._first_index + len(options))):
            index_by_notation["an index"] = int(text.removesuffix(".0")) - self._first_index
        if len(text) == 1 and text.upper() in ascii_uppercase[: len(options)]:
            index_by_notation["a letter"] = ascii_uppercase.index(text.upper())
        if text and text in stripped_options:
            index_by_notation["the option's text"] = stripped_options.index(text)
        return index_by_notation
