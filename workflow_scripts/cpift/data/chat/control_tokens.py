"""Prevents text in users' data, such as HTML's `</s>`, from being tokenized as a control token such as EOS.

Before the chat template renders content, ESCAPE_MARK is inserted into each control-token string in it. Every intact
control token in the rendered text therefore comes from the template. The mark is removed when the text is tokenized or
displayed.
"""

import json
import re
from collections.abc import Collection, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

from tokenizers import Tokenizer

# Only digits, so that a template's case changes, quoting and JSON escaping leave it intact.
ESCAPE_MARK = "730400918273645500000374"
_TAG = re.compile(r"[<\[].+[>\]]")
# Matches a string literal that a Jinja template searches for, as in `content.split('</think>')` or `'</think>' in
# content`.
_SEARCHED_LITERAL = re.compile(
    r"""\.(?:r?split|r?partition|r?find|startswith|endswith)\(\s*['"]([^'"]+)['"]"""
    r"""|['"]([^'"\s]+)['"]\s+(?:not\s+)?in\s"""
)


def unescape_text(text: str) -> str:
    """Remove every ESCAPE_MARK from `text`."""
    return text.replace(ESCAPE_MARK, "")


def find_content_markers(chat_template: str, reasoning_tags: Collection[str]) -> set[str]:
    """Return the strings, such as reasoning tags, that `chat_template` parses in message content.

    They must not be escaped.
    """
    searched = {argument or operand for argument, operand in _SEARCHED_LITERAL.findall(chat_template)}
    return {"<think>", "</think>", *reasoning_tags, *searched}


class ControlTokens:
    """Escapes, encodes and decodes the special tokens that only the chat template may emit."""

    def __init__(self, tokenizer: Any, sample_chat: str, terminators: Sequence[str], markers: Collection[str]) -> None:
        """Collect the special tokens, `terminators`, and the added tags that occur in `sample_chat`, except `markers`.

        `sample_chat` is a rendered exchange. It is needed because some tokenizers do not flag turn delimiters as
        special.
        """
        self._tokenizer = tokenizer
        self._texts: dict[int, str] = {
            token_id: token.content
            for token_id, token in tokenizer.added_tokens_decoder.items()
            if len(token.content.strip()) > 1
            and (token.special or (token.content in sample_chat and _TAG.fullmatch(token.content)))
            and token.content not in markers
        }
        self._texts |= {tokenizer.convert_tokens_to_ids(token): token for token in terminators if len(token) > 1}
        self._aliases = {text: f"<{ESCAPE_MARK}:{token_id}>" for token_id, text in self._texts.items()}
        self._pattern = re.compile("|".join(map(re.escape, sorted(self._aliases, key=len, reverse=True))) or "(?!)")

    def find_control_token(self, text: str) -> str | None:
        """Return the first control token whose text occurs in `text`."""
        return match[0] if (match := self._pattern.search(text)) else None

    def escape_text(self, text: str) -> str:
        """Return `text` with ESCAPE_MARK after the first character of each control token's text."""
        pieces, start = [], 0
        while match := self._pattern.search(text, start):
            pieces.append(text[start : match.start() + 1])
            start = match.start() + 1
        return ESCAPE_MARK.join([*pieces, text[start:]]) if pieces else text

    def escape_value(self, value: Any) -> Any:
        """Return a copy of the nested lists and dicts in `value` with every string escaped."""
        if isinstance(value, str):
            return self.escape_text(value)
        if isinstance(value, dict):
            return {self.escape_value(key): self.escape_value(item) for key, item in value.items()}
        return list(map(self.escape_value, value)) if isinstance(value, list | tuple) else value

    def tokenize_rendered_text(self, text: str) -> list[int]:
        """Return the token ids of `text`, a chat template's output that contains ESCAPE_MARK.

        An intact control token becomes its special id. A marked one is tokenized as ordinary text, without the mark.
        """
        backend, original_ids = self._aliased_tokenizer
        aliased = self._aliases_pattern.sub(lambda match: self._aliases.get(match[0], ""), text)
        ids: list[int] = []
        encoding = backend.encode(aliased, add_special_tokens=False)
        for token_id, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token_id in original_ids:
                ids.append(original_ids[token_id])
            elif token_id in self._texts and self._texts[token_id] in aliased[start:end]:
                # The base vocabulary also contains this token, as in Unigram models, so encode it character by
                # character.
                ids += [token.id for character in self._texts[token_id] for token in backend.model.tokenize(character)]
            else:
                ids.append(token_id)
        return ids

    def decode_escaped(self, ids: Sequence[int]) -> str:
        """Decode `ids`, escaping any control-token string that is spelled by ordinary tokens."""
        starts = [index for index, token_id in enumerate(ids) if token_id in self._texts]
        pieces = []
        for start, end in pairwise([0, *starts, len(ids)]):
            if start < end:
                text = self._tokenizer.decode(ids[start:end], clean_up_tokenization_spaces=False)
                token = self._texts.get(ids[start], "")
                token_end = text.find(token) + len(token)
                pieces.append(text[:token_end] + self.escape_text(text[token_end:]))
        return "".join(pieces)

    @cached_property
    def _aliases_pattern(self) -> re.Pattern[str]:
        return re.compile(f"{ESCAPE_MARK}|{self._pattern.pattern}")

    @cached_property
    def _aliased_tokenizer(self) -> tuple[Tokenizer, dict[int, int]]:
        """A tokenizer copy with aliases for control tokens, and a map from its added-token ids to the original ids.

        Tokenizing the text between control tokens separately would give different ids, because tokenizers have special
        rules for the start of a text and for spaces next to an added token.
        """
        state = json.loads(self._tokenizer.backend_tokenizer.to_str())
        for token in state["added_tokens"]:
            token["content"] = self._aliases.get(token["content"], token["content"])
        backend = Tokenizer.from_str(json.dumps(state | {"post_processor": None, "truncation": None, "padding": None}))
        original_ids = {token["content"]: token["id"] for token in state["added_tokens"]}
        added_tokens = backend.get_added_tokens_decoder()
        return backend, {token_id: original_ids[token.content] for token_id, token in added_tokens.items()}
