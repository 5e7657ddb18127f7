"""Converts records in the common dataset formats (chat, prompt/completion, Alpaca, plain text) to a Conversation."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from cpift.config import TaskData
from cpift.data.chat.messages import MEDIA_KEY_PATTERN, Message, is_message_list, parse_message, parse_tool
from cpift.data.chat.multiple_choice import MultipleChoiceParser
from cpift.data.chat.preferences import split_chosen_answer
from cpift.data.io.values import (
    ROW_TOO_DEEP_MESSAGE,
    ClassLabelName,
    Record,
    convert_to_text,
    get_record_field,
    is_null_or_empty,
    normalize_key,
    parse_list_value,
)
from cpift.errors import UserError

__all__ = ["Conversation", "Message", "RecordReader"]

_CHAT_COLUMNS = ("messages", "conversations", "conversation")
_PROMPT_ANSWER_COLUMNS = (
    ("prompt", "completion"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("question", "answer"),
    ("prompt", "response"),
    ("input", "output"),
)
_PREFERENCE_PROMPT_COLUMNS = ("prompt", "instruction", "question", *_CHAT_COLUMNS, "input")
_SYSTEM_PROMPT_COLUMNS = ("system", "system_prompt", "system_message", "system_instruction", "system prompt")
_PASSAGE_COLUMNS = ("passage", "paragraph", "document", "article", "story")
# Column names that are metadata. Any other column next to `text` could be the answer.
_METADATA_COLUMN_PATTERN = re.compile(
    r"(^|[\W_])(id|uu?id|idx|index|key|hash|url|link|source|src|file|filename|path|dump|meta|metadata|date|time"
    r"|timestamp|created|updated|lang|language|title|author|licen[cs]e|split|count|length|tokens|unnamed|column)($|[\W_])"
)
_MEDIA_VALUE = re.compile(r"\.(jpe?g|png|gif|webp|bmp|tiff?|mp[34]|wav|flac|ogg|avi|mov|webm)\b|data:|https?:|b['\"]")
_TEMPLATE_FIELD = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")


@dataclass(slots=True)
class Conversation:
    messages: list[Message] = field(default_factory=list)
    # Indices of the messages in the loss. Empty if the record has no answer.
    supervised: list[int] = field(default_factory=list)
    tools: Any = None
    text: str | None = None  # Set instead of `messages` for a plain-text record.

    @property
    def first_prompt(self) -> str:
        """The content of all messages before the first answer."""
        return self._get_text_before_answer(0)

    @property
    def last_prompt(self) -> str:
        """The content of all messages before the last answer."""
        return self._get_text_before_answer(-1)

    def has_tool_calls(self, turn: int) -> bool:
        """Return whether the message at index `turn` calls a tool."""
        return self.text is None and "tool_calls" in self.messages[turn]

    def with_system_prompt(self, prompt: str | None) -> Conversation:
        """Return the conversation with `prompt` as its system message, unless it already has one or is plain text."""
        if not (prompt and self.messages) or self.messages[0]["role"] == "system":
            return self
        messages = [{"role": "system", "content": prompt}, *self.messages]
        return Conversation(messages, [turn + 1 for turn in self.supervised], self.tools)

    def _get_text_before_answer(self, answer_index: int) -> str:
        if self.text is not None:
            return self.text
        return "\0".join(message["content"].strip() for message in self.messages[: self.supervised[answer_index]])


class RecordReader:
    """Parses records with the task's `prompt` and `completion` templates if it has any, else by their column names."""

    def __init__(self, task: TaskData) -> None:
        self._prompt, self._completion = task.prompt, task.completion
        self._uses_chosen_answers = task.preference == "chosen"
        self._choice_parser = MultipleChoiceParser(task.choices) if task.choices else None
        field_names = [*filter(None, _TEMPLATE_FIELD.findall(f"{task.prompt or ''} {task.completion or ''}"))]
        field_names += [task.choices.options, task.choices.answer] if task.choices else []
        self._fields = list(dict.fromkeys(map(normalize_key, field_names)))
        self._template_columns = {column for name in self._fields for column in (name, name.split(".")[0])}
        self._has_templates = bool(task.prompt or task.completion)
        self.unused_columns: set[str] = set()  # Columns and message keys whose values were ignored.

    def count_matching_columns(self, columns: Collection[str]) -> int:
        """Return how many of `columns` belong to a supported record format, or 0 if they match no format."""
        if self._has_templates:
            has_all_fields = all(name in columns or name.split(".")[0] in columns for name in self._fields)
            return max(1, len(self._template_columns.intersection(columns))) if has_all_fields else 0
        if any(prompt in columns and answer in columns for prompt, answer in _PROMPT_ANSWER_COLUMNS):
            return 2
        return int(any(name in columns for name in (*_CHAT_COLUMNS, "text", "chosen")))

    def describe_column_mismatch(self, columns: Collection[str]) -> str:
        """Return the error message for `columns` that match no supported record format."""
        column_list = ", ".join(columns)[:200] or "none"
        if self._has_templates:
            return (
                f"the task's templates need the columns {', '.join(self._fields)}, but the data has: {column_list}. "
                "Correct the templates or the column names"
            )
        return (
            f"the columns ({column_list}) match no known record format. "
            "Set the task's `prompt` and `completion` templates"
        )

    def infer_file_format(self, records: Iterable[tuple[int, Record]]) -> Iterable[tuple[int, Record]]:
        """Infer the multiple-choice answer notation from all `records` of one file, and return the records."""
        if self._choice_parser:
            records = list(records)
            self._choice_parser.infer_answer_format(record for _, record in records)
        return records

    def parse_record(self, record: Record) -> Conversation:
        """Convert `record` to a Conversation. Raise UserError if it has an unknown format or contains media."""
        if not self.count_matching_columns(record):
            raise UserError(self.describe_column_mismatch(record))
        # In tabular files every row has every column, so only non-blank values identify a row's format. The parsers pop
        # each value that they use from `remaining`.
        remaining = {name: value for name, value in record.items() if not is_null_or_empty(value)}
        try:
            conversation = (
                self._parse_with_templates(record, remaining)
                if self._has_templates
                else self._parse_by_column_names(record, remaining)
            )
        except RecursionError:
            raise UserError(ROW_TOO_DEEP_MESSAGE) from None
        for name, value in remaining.items():
            is_file = isinstance(value, dict) and isinstance(value.get("bytes"), bytes)
            if is_file or (
                _is_media_column(name)
                and value != "[]"
                and (not self._has_templates or _MEDIA_VALUE.search(str(value)))
            ):
                raise UserError(
                    f"only text can be trained on, but the column {name!r} contains media. Remove the column if it is "
                    "not needed"
                )
        self.unused_columns.update(remaining)
        return conversation

    def _parse_by_column_names(self, record: Record, remaining: dict[str, Any]) -> Conversation:
        if self._uses_chosen_answers and "chosen" in record:
            return self._parse_preference_pair(remaining)
        if "chosen" in remaining and "rejected" in remaining:
            raise UserError(
                "the row is a preference pair (chosen, rejected), not supervised data. To train on the chosen answers, "
                "add `preference: chosen` to the task"
            )
        pairs = [pair for pair in _PROMPT_ANSWER_COLUMNS if pair[0] in record and pair[1] in record]
        chat_column = next((name for name in _CHAT_COLUMNS if name in remaining), None)
        if (chat_column or pairs) and any(
            normalize_key(remaining.get(name)) == "false" for name in ("label", "kto_tag")
        ):
            if self._uses_chosen_answers:
                return Conversation()
            raise UserError(
                "the row's `label` or `kto_tag` is false, which marks an undesirable answer in preference data. Add "
                "`preference: chosen` to the task to drop such rows, or set its `prompt` and `completion` templates if "
                "the label is the answer"
            )
        if chat_column:
            return self._build_conversation(parse_list_value(remaining.pop(chat_column), chat_column), remaining)
        if pairs:
            pair = max(pairs, key=lambda pair: (pair[1] in remaining, pair[0] in remaining))
            if pair[0] in remaining or pair[1] in remaining or "text" not in remaining:
                return self._parse_prompt_answer_pair(record, remaining, *pair)
        if "text" not in record:
            if any(name in record for name in _CHAT_COLUMNS):
                return Conversation()
            raise UserError(self.describe_column_mismatch(record))
        text = remaining.pop("text", None)
        if answer_column := next((name for name in remaining if not _METADATA_COLUMN_PATTERN.search(name)), None):
            raise UserError(
                f"the columns ({', '.join(record)[:200]}) match no known record format, "
                f"and {answer_column!r} would be ignored. "
                f'Set `prompt: "{{text}}"` and `completion: "{{{answer_column}}}"`, '
                'or only `completion: "{text}"` to train on the text alone'
            )
        return _build_plain_text_conversation(convert_to_text(text, "text"))

    def _parse_preference_pair(self, remaining: dict[str, Any]) -> Conversation:
        """Return the prompt of a preference pair with its chosen answer, which is the only supervised part."""
        history, answer = split_chosen_answer(remaining.pop("chosen", ""), remaining.pop("rejected", ""))
        if not (answer or answer == 0):
            return Conversation()
        # Some datasets have a `prompt` column and also repeat the prompt in `chosen`.
        prompt_column = next((name for name in _PREFERENCE_PROMPT_COLUMNS if name in remaining), "prompt")
        prompt = remaining.pop(prompt_column, None)
        if prompt_column in _CHAT_COLUMNS:
            prompt = parse_list_value(prompt, prompt_column)
        if is_null_or_empty(prompt := history or prompt):
            raise UserError(
                f"the preference pair has no prompt. Add one of the columns {', '.join(_PREFERENCE_PROMPT_COLUMNS)}, "
                "or give `chosen` as a list of messages"
            )
        remaining |= {prompt_column: prompt, "chosen": answer}
        return self._parse_prompt_answer_pair(remaining, remaining, prompt_column, "chosen")

    def _parse_with_templates(self, record: Record, remaining: dict[str, Any]) -> Conversation:
        for column in self._template_columns:
            remaining.pop(column, None)
        if not self._prompt:
            return _build_plain_text_conversation(_fill_template(self._completion or "", record))
        completion = self._completion or ""
        if self._choice_parser:
            options_text, letter = self._choice_parser.parse_options_and_answer(record)
            record = {**record, self._choice_parser.options_key: options_text, self._choice_parser.answer_key: letter}
            completion = completion or letter
        # If the label is withheld, the row has no answer, even if the completion template contains fixed text.
        values = [get_record_field(record, normalize_key(name)) for name in _TEMPLATE_FIELD.findall(completion) if name]
        is_withheld = any(isinstance(value, ClassLabelName) and not value for value in values) or (
            self._choice_parser and not letter
        )
        turns = _build_message_pair(
            _fill_template(self._prompt, record), "" if is_withheld else _fill_template(completion, record)
        )
        return self._build_conversation(turns, remaining, with_tools=False)

    def _parse_prompt_answer_pair(
        self, record: Record, remaining: dict[str, Any], prompt_key: str, answer_key: str
    ) -> Conversation:
        prompt, answer = remaining.pop(prompt_key, None), remaining.pop(answer_key, record[answer_key])
        if not is_message_list(prompt):
            if remaining.keys() & {"options", "choices"}:
                raise UserError("the row has a list of options. Set the task's `prompt` template and `choices`")
            passage = remaining.pop("context", None) or _pop_passage(
                remaining, convert_to_text(prompt, prompt_key), answer
            )
            texts = (convert_to_text(text, prompt_key) for text in (passage, prompt, remaining.pop("input", None)))
            prompt = [{"role": "user", "content": "\n\n".join(text for text in texts if text.strip())}]
        elif answer == []:  # An empty message list is no answer. After a string prompt, `[]` is kept as a JSON answer.
            answer = ""
        if is_message_list([answer]) and answer.keys() & {"content", "value", "tool_calls"}:
            answer = [answer]
        elif not is_message_list(answer):
            answer = [{"role": "assistant", "content": convert_to_text(answer, answer_key)}]
        history = parse_list_value(remaining.pop("history", []), "history")
        if not all(isinstance(exchange, list) and len(exchange) == 2 for exchange in history):
            raise UserError("'history' must be a list of [question, answer] pairs. Correct or remove the column")
        history_messages = [message for exchange in history for message in _build_message_pair(*exchange)]
        # Assistant turns inside the prompt are context, so exclude them from the loss.
        context = [turn if turn.get("role") == "user" else {**turn, "weight": 0} for turn in prompt]
        return self._build_conversation([*history_messages, *context, *answer], remaining)

    def _build_conversation(
        self, turns: Sequence[Any], remaining: dict[str, Any], with_tools: bool = True
    ) -> Conversation:
        """Normalize `turns`, add the system prompt and tools from `remaining`, and select the supervised messages."""
        parsed = [parse_message(turn, self.unused_columns) for turn in turns]
        if (
            remaining
            and parsed
            and parsed[0][0]["role"] != "system"
            and (name := next((column for column in _SYSTEM_PROMPT_COLUMNS if column in remaining), None))
        ):
            parsed.insert(0, ({"role": "system", "content": convert_to_text(remaining.pop(name), name)}, False))
        supervised, has_prompt = [], False
        for turn, (message, is_trainable) in enumerate(parsed):
            has_content = bool(message["content"].strip())
            if (
                has_prompt
                and is_trainable
                and message["role"] == "assistant"
                and (has_content or "tool_calls" in message)
            ):
                supervised.append(turn)
            has_prompt = has_prompt or has_content
        tools = (
            parse_list_value(remaining.pop("tools", None) or remaining.pop("functions", []), "tools")
            if with_tools
            else []
        )
        return Conversation([message for message, _ in parsed], supervised, list(map(parse_tool, tools)) or None)


@lru_cache(maxsize=1024)
def _is_media_column(column: str) -> bool:
    return bool(MEDIA_KEY_PATTERN.fullmatch(column))


def _pop_passage(remaining: dict[str, Any], prompt: str, answer: Any) -> Any:
    """Remove and return the passage column of `remaining`, unless it equals `answer` or already occurs in `prompt`."""
    names = (
        name
        for name in _PASSAGE_COLUMNS
        if name in remaining and remaining[name] != answer and str(remaining[name]) not in prompt
    )
    return next(map(remaining.pop, names), None)


def _build_plain_text_conversation(text: str) -> Conversation:
    return Conversation(text=text, supervised=[0] if text.strip() else [])


def _fill_template(template: str, record: Record) -> str:
    """Replace each `{field}` in `template` with its value in `record`."""
    # str.format is avoided because it would give templates access to attributes of Python objects.
    return _TEMPLATE_FIELD.sub(
        lambda match: (
            convert_to_text(get_record_field(record, normalize_key(match[1])), match[1]) if match[1] else match[0][0]
        ),
        template,
    )


def _build_message_pair(prompt: str, answer: str) -> list[Message]:
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
