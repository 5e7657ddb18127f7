"""Adds chat template markup to answers for training, and strips it from generated text as a server would."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from cpift.data.chat.control_tokens import ControlTokens, find_content_markers, unescape_text
from cpift.data.chat.conversation import Message
from cpift.data.chat.template import (
    CONTENT_SENTINEL,
    REASONING_SENTINEL,
    SAMPLE_ANSWER,
    SAMPLE_TOOL_CALL,
    SAMPLE_USER_MESSAGE,
    TOOL_CALL_SENTINEL,
    ChatTemplate,
    remove_reasoning,
)
from cpift.errors import UserError

_THINK_TAG = re.compile(r"<([\w:]*(?:think|thought|reasoning)\w*)>(\s*)\Z")
_INCOMPLETE_TAG = re.compile(r"[<\[][^\s<>\[\]]*\Z")
_PROMPT_TAIL_CHARACTERS = 200  # Long enough to contain any reasoning tag that a generation prompt opens.


def find_common_prefix(texts: Sequence[str]) -> str:
    # The lexicographic minimum and maximum have the same common prefix as all the texts.
    first, last = min(texts, default=""), max(texts, default="")
    return first[: next((index for index, character in enumerate(first) if character != last[index]), None)]


def get_common_prefix_length(*texts: str) -> int:
    """Return the length of the common prefix of `texts`, shortened so that it does not end inside a tag."""
    prefix = find_common_prefix(texts)
    return len(prefix) if prefix in texts else len(_INCOMPLETE_TAG.sub("", prefix))


def _get_text_after_user_message(sample: str) -> str:
    return sample.rpartition(SAMPLE_USER_MESSAGE["content"])[2]


class ReasoningDelimiters(NamedTuple):
    """The strings that open and close a reasoning block, such as `<think>` and `</think>`."""

    opening: str
    closing: str

    def is_opened_by(self, prompt: str) -> bool:
        """Return whether `prompt` ends with the opening delimiter."""
        return bool(self.opening.strip()) and prompt.rstrip().endswith(self.opening.strip())

    def is_closed_by(self, prompt: str) -> bool:
        """Return whether `prompt` disables reasoning by ending with the closing delimiter."""
        prompt, closing = prompt.rstrip(), self.closing.strip()
        return prompt.endswith(closing) and (
            closing.startswith("</") or self.is_opened_by(prompt.removesuffix(closing))
        )

    def split_response(self, prompt: str, response: str) -> tuple[str, str]:
        """Split `response` into its reasoning and its answer.

        The answer is empty if the reasoning block is never closed.
        """
        opening = self.opening.strip()
        reasoning, closed, answer_text = response.partition(self.closing.strip())
        if (self.is_opened_by(prompt) or response.lstrip().startswith(opening)) and (opening or closed):
            return reasoning, answer_text
        return "", response


def _detect_reasoning_delimiters(template: ChatTemplate, prompt: str) -> ReasoningDelimiters:
    """Return the reasoning delimiters that `template` renders, else the tag that `prompt` opens, else `<think>`."""
    for answer, sentinel in ((SAMPLE_ANSWER, CONTENT_SENTINEL), (SAMPLE_TOOL_CALL, TOOL_CALL_SENTINEL)):
        before, _, after = template.render_sample_exchange(
            {**answer, "reasoning_content": REASONING_SENTINEL}
        ).partition(REASONING_SENTINEL)
        between, separator, _ = after.partition(sentinel)
        if not separator:
            continue
        # The template has no closing delimiter. Stop, or the start of a tool call would be taken for one.
        if not between.strip():
            break
        if (tag := _THINK_TAG.search(before)) and (closing := re.match(rf"\s*</{tag[1]}>\s*", between)):
            return ReasoningDelimiters(tag[0], closing[0])
        # Compare only the text after the user message, because tool definitions change the text before it.
        texts = [
            _get_text_after_user_message(text)
            for text in (before, template.render_sample_exchange(answer).partition(sentinel)[0], prompt)
        ]
        start = get_common_prefix_length(*texts)
        closing_text = between.removesuffix(texts[1][start:])
        return ReasoningDelimiters(texts[0][start:], closing_text if closing_text.strip() else between)
    if tag := _THINK_TAG.search(prompt):
        return ReasoningDelimiters(tag[0], f"{tag[2]}</{tag[1]}>{tag[2] * 2}")
    return ReasoningDelimiters("<think>\n", "\n</think>\n\n")


class ResponseFormat:
    """Renders and parses responses.

    A response is the text after the generation prompt, including the end-of-turn token.
    """

    def __init__(self, tokenizer: Any, template: ChatTemplate) -> None:
        self._tokenizer, self._template = tokenizer, template
        self._sample_prompt = prompt = template.render_messages([SAMPLE_USER_MESSAGE], generation_prompt=True)
        self.prompt_suffix = _get_text_after_user_message(prompt)
        self._before_content, separator, after_content = template.render_messages(
            [SAMPLE_USER_MESSAGE, SAMPLE_ANSWER]
        ).partition(CONTENT_SENTINEL)
        if not separator:
            raise UserError(
                "the chat template does not render the assistant's answer. Set `chat_template` to one that does"
            )
        self._delimiters = _detect_reasoning_delimiters(template, prompt)

        added_tokens = [token for token in tokenizer.added_tokens_decoder.values() if token.content.strip()]
        special_tokens = sorted({token.content for token in added_tokens if token.special}, key=len, reverse=True)
        markers = find_content_markers(str(tokenizer.chat_template), [tag.strip() for tag in self._delimiters])
        stripped_tokens = [token for token in special_tokens if token not in markers]
        self._special_tokens = re.compile("|".join(map(re.escape, [*stripped_tokens, tokenizer.eos_token])))
        # Exclude tokens that also close a reasoning block, or generation would stop before the answer.
        candidates = [token.content for token in added_tokens if token.content not in self._delimiters.closing]
        self._end_of_turn_tokens = _find_end_of_turn_tokens(candidates, special_tokens, after_content, template)
        self.terminators: list[str] = [*(self._end_of_turn_tokens or [tokenizer.eos_token]), tokenizer.eos_token]
        self._any_terminator = re.compile("|".join(map(re.escape, self.terminators)))
        sample_chat = prompt + self._before_content + after_content
        self.control_tokens = ControlTokens(tokenizer, sample_chat, self.terminators, markers)

        # Fixed markup around every answer, such as a channel name, which is stripped from parsed responses.
        answer_prefix = self._before_content.removeprefix(prompt) if self._before_content.startswith(prompt) else ""
        self._answer_prefix = self._delimiters.split_response(prompt, answer_prefix)[1].strip()
        self._answer_suffix = self._any_terminator.split(after_content)[0].strip()
        # Test the tokenizer's `response_template` on a sample, as it may belong to a different chat template.
        sample = self.render_response(prompt, [SAMPLE_USER_MESSAGE], SAMPLE_ANSWER, None).removesuffix(
            self.terminators[0]
        )
        self.has_response_template = bool(getattr(tokenizer, "response_template", None))
        if self.has_response_template:
            message = self.apply_response_template(prompt, sample)
            self.has_response_template = message == {"content": CONTENT_SENTINEL, "tool_calls": []}

    def render_response(self, prompt: str, history: list[Message], answer: Message, tools: Any) -> str:
        """Return the response text for the assistant message `answer`.

        `prompt` is the generation prompt for `history`.
        """
        reasoning, content = self._template.split_reasoning(answer)
        tail = prompt[-_PROMPT_TAIL_CHARACTERS:]
        text = self._template.render_messages([*history, answer], tools)
        if text.startswith(prompt):
            if self._has_reasoning_and_answer(tail, text[len(prompt) :], reasoning):
                return self._end_with_terminator(text[len(prompt) :])
        elif reasoning or not self._delimiters.is_opened_by(tail):
            # Some templates render earlier turns differently once an answer follows, so render the answer without
            # `history`.
            minimal_prompt = self._render_minimal_prompt(tools)
            text = self._template.render_messages([SAMPLE_USER_MESSAGE, answer], tools)
            is_comparable = text.startswith(minimal_prompt) and self._delimiters.is_closed_by(
                minimal_prompt
            ) == self._delimiters.is_closed_by(tail)
            if is_comparable and self._has_reasoning_and_answer(tail, text[len(minimal_prompt) :], reasoning):
                return self._end_with_terminator(text[len(minimal_prompt) :])
        return self._end_with_terminator(
            self._render_reasoning(tail, reasoning)
            + self._render_without_prefix(remove_reasoning(answer, content), tools)
        )

    def _render_minimal_prompt(self, tools: Any) -> str:
        """Return the generation prompt for SAMPLE_USER_MESSAGE with `tools`."""
        return (
            self._template.render_messages([SAMPLE_USER_MESSAGE], tools, generation_prompt=True)
            if tools
            else self._sample_prompt
        )

    def _has_reasoning_and_answer(self, prompt: str, response: str, reasoning: str) -> bool:
        """Return whether parsing `response` would recover `reasoning`, followed by a non-empty answer."""
        if not reasoning and not self._delimiters.is_opened_by(prompt):
            return True
        parsed_reasoning, answer_text = self._delimiters.split_response(prompt, response)
        return bool(answer_text) and reasoning.strip() in parsed_reasoning

    def _render_reasoning(self, prompt: str, reasoning: str) -> str:
        """Return the reasoning block that follows `prompt`, for templates that drop it or leave it open."""
        if self._delimiters.is_opened_by(prompt):
            return reasoning + self._delimiters.closing
        if reasoning and self._delimiters.is_closed_by(prompt):
            raise UserError(
                "the row has reasoning, which the model's chat template turns off. Remove the reasoning, or set "
                "`chat_template` to one with thinking enabled"
            )
        return self._delimiters.opening + reasoning + self._delimiters.closing if reasoning else ""

    def _render_without_prefix(self, answer: Message, tools: Any) -> str:
        """Render the content, tool calls and ending of `answer`, without the markup that precedes the content."""
        before = self._before_content
        if tools:
            before = self._template.render_messages([SAMPLE_USER_MESSAGE, SAMPLE_ANSWER], tools).partition(
                CONTENT_SENTINEL
            )[0]
        text = self._template.render_messages([SAMPLE_USER_MESSAGE, answer], tools)
        return text[get_common_prefix_length(before, text) :]

    def _end_with_terminator(self, response: str) -> str:
        """Cut `response` after its last end-of-turn token, or append a terminator if it has none."""
        for ending in self._end_of_turn_tokens:
            if (end := response.rfind(ending)) >= 0:
                return response[: end + len(ending)]
        return response.rstrip() + self.terminators[0]

    def remove_reasoning_and_terminator(self, prompt: str, response: str) -> str:
        """Return the text of `response` between its reasoning block and its first terminator."""
        response = self._any_terminator.split(response, maxsplit=1)[0]
        return self._delimiters.split_response(prompt[-_PROMPT_TAIL_CHARACTERS:], response)[1]

    def parse_response(self, prompt: str, response: str) -> str:
        """Return the content and tool calls in `response`, without reasoning or template markup."""
        if self.has_response_template and (message := self.apply_response_template(prompt, response)):
            calls = (json.dumps(call, ensure_ascii=False, sort_keys=True) for call in message["tool_calls"])
            # JSON escapes can spell lone surrogates, which Parquet cannot store.
            return unescape_text("\n".join([message["content"], *calls])).strip().encode(errors="replace").decode()
        answer = self.remove_reasoning_and_terminator(prompt, response)
        content = answer.strip().removeprefix(self._answer_prefix).removesuffix(self._answer_suffix)
        return unescape_text(self._special_tokens.sub("", content)).strip()

    def decode_exchange(self, prompt: Sequence[int], response: Sequence[int]) -> tuple[str, str]:
        """Return the texts of `prompt` and `response`. Ordinary tokens that spell a control token are escaped."""
        prompt_text = self._tokenizer.decode(prompt, clean_up_tokenization_spaces=False)
        return prompt_text, self.control_tokens.decode_escaped(response)

    def parse_response_ids(self, prompt: Sequence[int], response: Sequence[int]) -> str:
        """Decode token ids and apply `parse_response`."""
        return self.parse_response(*self.decode_exchange(prompt, response))

    def apply_response_template(self, prompt: str, response: str) -> Message | None:
        """Return the `content` and `tool_calls` that the tokenizer's `response_template` finds in `response`.

        Return None if parsing fails, as for invalid JSON.
        """
        if self._template.renders_reasoning or self._delimiters.is_opened_by(prompt[-_PROMPT_TAIL_CHARACTERS:]):
            response = self._any_terminator.split(response, maxsplit=1)[0]
        else:  # If the chat template does not handle reasoning, its `response_template` does not either.
            response = self.remove_reasoning_and_terminator(prompt, response).lstrip()
        messages = []
        # A tool call may parse only with the tool-call terminator, so try each one.
        for terminator in dict.fromkeys(self.terminators):
            with suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError):
                parsed = self._tokenizer.parse_response(response + terminator, prefix=prompt)
                content = self._special_tokens.sub("", parsed.get("content") or "").strip()
                calls = [call.get("function", call) for call in parsed.get("tool_calls") or []]
                messages.append({"content": content, "tool_calls": calls})
                if calls:
                    return messages[-1]
        return messages[0] if messages else None


def _find_end_of_turn_tokens(
    candidates: list[str], special_tokens: list[str], after_content: str, template: ChatTemplate
) -> list[str]:
    """Return the token that ends an answer, then the token that ends a tool call if it differs.

    Return [] if there is none.
    """
    present_tokens = [token for token in candidates if token in after_content]
    if not present_tokens:
        return []
    ending = min(present_tokens, key=lambda token: (after_content.index(token), -len(token)))
    after_call = template.render_sample_exchange(SAMPLE_TOOL_CALL).partition(TOOL_CALL_SENTINEL)[2].rstrip()
    call_endings = [token for token in special_tokens if after_call.endswith(token) and ending not in after_call]
    return [ending, *call_endings[:1]]
