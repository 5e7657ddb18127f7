"""Renders and tokenizes conversations.

Each answer follows its inference-time prompt, and only answers are supervised.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from cpift.data.chat.call_parser import ToolCallParser
from cpift.data.chat.control_tokens import unescape_text
from cpift.data.chat.conversation import Conversation, Message
from cpift.data.chat.prefix_encoding import PromptResponseEncoder
from cpift.data.chat.response_parser import ResponseFormat, find_common_prefix
from cpift.data.chat.template import ChatTemplate
from cpift.data.chat.template_validation import TemplateValidator
from cpift.data.dataset import Example
from cpift.errors import UserError

# The default for models without a chat template. It is short because its tokens are in every example. The generation
# prompt ends with a newline: a trailing space would either start every generated answer or be a separate token, which
# base models have rarely seen.
PLAIN_TEMPLATE = """\
{%- if tools %}{{ 'Tools: ' + tools | tojson + '\\n\\n' }}{% endif %}
{%- for message in messages %}
    {%- if message.role == 'assistant' %}
        {{- 'Answer:\\n' + (message.content or '') }}
        {%- for call in message.tool_calls or [] %}
            {{- ('\\n' if message.content or not loop.first else '') + 'Call: ' + call.function | tojson }}
        {%- endfor %}
        {{- eos_token }}
    {%- elif message.role == 'tool' %}{{ 'Result: ' + message.content + '\\n' }}
    {%- elif message.role == 'system' %}{{ message.content + '\\n\\n' }}
    {%- else %}{{ message.content + '\\n' }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ 'Answer:\\n' }}{% endif %}
"""
# Rendering each answer's full prompt takes quadratic time, so chats with more answers than this are rendered in windows
# of this many answers.
_WINDOW_TURN_COUNT = 8


def _get_leading_bos(tokenizer: Any) -> str:
    """Return the BOS token if `tokenizer` prepends it to plain text, else an empty string."""
    adds_bos = tokenizer.bos_token and tokenizer("a").input_ids[0] == tokenizer.bos_token_id
    return tokenizer.bos_token if adds_bos else ""


def prepend_bos(tokenizer: Any, template: str) -> str:
    """Return the Jinja source `template`, starting with the BOS token if `tokenizer` prepends it to plain text."""
    return ("{{- bos_token }}" if _get_leading_bos(tokenizer) else "") + template


def install_chat_template(tokenizer: Any, template: str | None) -> None:
    """Set `tokenizer.chat_template` to `template`. Without `template`, keep the existing one or use PLAIN_TEMPLATE."""
    if not tokenizer.is_fast:
        raise UserError(
            "the model has no fast tokenizer, which is required to locate the answer tokens. Add a tokenizer.json to "
            "the model, or choose another `model`"
        )
    if tokenizer.eos_token is None:
        raise UserError(
            "the model's tokenizer has no end-of-sequence token. Set `eos_token` in its tokenizer_config.json, or "
            "choose another `model`"
        )
    if template or not tokenizer.chat_template:
        tokenizer.chat_template = template or prepend_bos(tokenizer, PLAIN_TEMPLATE)


class AnswerSpan(NamedTuple):
    """The position of one assistant response in a RenderedExample, with its prompt and reference text."""

    start: int  # `start` and `end` are character offsets into the rendered text.
    end: int
    prompt: str  # The content of the preceding message, without template markup.
    reference: str  # The answer as an inference server would return it, without reasoning or markup.


class RenderedExample(NamedTuple):
    text: str  # Ends with the last answer. Control-token strings in message content are escaped.
    answers: list[AnswerSpan]


class ChatFormat:
    """Converts conversations to token ids and loss masks with the tokenizer's chat template.

    The template needs no `{% generation %}` markers: the supervised text is whatever an assistant turn appends to its
    generation prompt. With `max_length`, rendering a long chat may stop early, but only after an example exceeds
    `max_length` tokens.
    """

    def __init__(self, tokenizer: Any, max_length: int | None = None) -> None:
        self.tokenizer, self.max_length = tokenizer, max_length
        self._bos, self._eos = _get_leading_bos(tokenizer), tokenizer.eos_token
        self._template = ChatTemplate(tokenizer)
        self.response_format = ResponseFormat(tokenizer, self._template)
        self._control_tokens = self.response_format.control_tokens
        self._encoder = PromptResponseEncoder(tokenizer, self.response_format.prompt_suffix, self._control_tokens)
        self._validator = TemplateValidator(self._template, self.response_format)
        self.stop_token_ids: list[int] = tokenizer.convert_tokens_to_ids(self.response_format.terminators)

    @cached_property
    def tool_call_parser(self) -> ToolCallParser:
        return ToolCallParser(self._template, self.response_format)

    def render_conversation(self, conversation: Conversation) -> list[RenderedExample]:
        """Render `conversation` as one example, or as several if later prompts render earlier turns differently."""
        if conversation.text is not None:
            return [self._render_plain_text(conversation.text)]
        messages, tools = self._control_tokens.escape_value([conversation.messages, conversation.tools])
        messages, turns = self._template.add_required_call_ids(messages), conversation.supervised
        if len(turns) > _WINDOW_TURN_COUNT and (example := self._render_in_windows(messages, turns, tools)):
            return [example]
        return self._render_turns(messages, turns, tools, self.max_length)

    def _render_plain_text(self, content: str) -> RenderedExample:
        """Wrap `content` in BOS and EOS. Existing ones at its ends are reused if it contains no other control token."""
        inner = content.removeprefix(self._bos).removesuffix(self._eos)
        body = self._control_tokens.escape_text(content) if self._control_tokens.find_control_token(inner) else inner
        text = self._bos + body + self._eos
        return RenderedExample(text, [AnswerSpan(len(self._bos), len(text), "", content)])

    def _render_turns(
        self, messages: list[Message], turns: Sequence[int], tools: Any, max_length: int | None = None
    ) -> list[RenderedExample]:
        """Render the answers at the message indices `turns`.

        An answer extends the previous example if its prompt continues that example's text. Answers are therefore never
        adjacent, and the loss mask shows where each one starts.
        """
        examples: list[RenderedExample] = []
        next_length_check = _WINDOW_TURN_COUNT
        for index, turn in enumerate(turns):
            self._validator.check_content_is_rendered(messages[: turn + 1], turns[index - 1] + 1 if index else 0, tools)
            prompt, response = self._render_exchange(messages, turn, tools)
            extends_previous = (
                examples and prompt[:-1].startswith(examples[-1].text) and self._has_stable_tokenization(examples[-1])
            )
            earlier_answers = examples.pop().answers if extends_previous else []
            reference = self._get_reference_text(prompt, response, messages[turn])
            question = unescape_text(messages[turn - 1]["content"])
            answer = AnswerSpan(len(prompt), len(prompt) + len(response), question, reference)
            examples.append(RenderedExample(prompt + response, [*earlier_answers, answer]))
            if max_length and index >= next_length_check and _are_later_prompts_longer(messages, turn):
                if len(self._encoder.encode_text(prompt)) >= max_length:
                    break
                next_length_check = index + _WINDOW_TURN_COUNT
        return examples

    def _render_exchange(self, messages: list[Message], turn: int, tools: Any) -> tuple[str, str]:
        """Return the generation prompt and the response text for the assistant message at index `turn`."""
        prompt = self._template.render_messages(messages[:turn], tools, generation_prompt=True)
        return prompt, self.response_format.render_response(prompt, messages[:turn], messages[turn], tools)

    def _get_reference_text(self, prompt: str, response: str, answer: Message) -> str:
        if answer.get("tool_calls"):
            return self.response_format.parse_response(prompt, response)
        return unescape_text(self._template.split_reasoning(answer)[1])

    def _render_in_windows(self, messages: list[Message], turns: Sequence[int], tools: Any) -> RenderedExample | None:
        """Render a long chat as one example in linear time. Return None if the template rewrites earlier turns."""
        leading_messages = messages[
            : next(i for i, message in enumerate(messages) if i and message["role"] == "assistant")
        ]
        texts: list[str] = []
        answers: list[AnswerSpan] = []
        for window_start in range(0, len(turns) - 1, _WINDOW_TURN_COUNT - 1):
            window = turns[window_start : window_start + _WINDOW_TURN_COUNT]
            # Consecutive windows overlap by one answer. Only the text after that answer is appended.
            skipped_count = window[0] - len(leading_messages) if window_start else 0
            window_messages = leading_messages + messages[len(leading_messages) + skipped_count : window[-1] + 1]
            try:
                rendered, *extra_examples = self._render_turns(
                    window_messages, [turn - skipped_count for turn in window], tools
                )
            except UserError:  # The template may reject this window but accept the full chat.
                return None
            if extra_examples:
                return None
            overlap_length = rendered.answers[0].end if window_start else 0
            shift = answers[-1].end - overlap_length if window_start else 0
            texts.append(rendered.text[overlap_length:])
            answers += [
                span._replace(start=span.start + shift, end=span.end + shift)
                for span in rendered.answers
                if span.end > overlap_length
            ]
        text = "".join(texts)
        return (
            RenderedExample(text, answers)
            if text == "".join(self._render_exchange(messages, turns[-1], tools))
            else None
        )

    def encode_examples(self, rendered: Sequence[RenderedExample]) -> list[tuple[Example, list[int]]]:
        """Tokenize `rendered`. Return each example with the token index at which each of its answers starts."""
        prefix_end, prefix_ids = self._find_shared_prefix(rendered)
        pieces = [
            self._get_context_and_response(example, index, prefix_end)
            for example in rendered
            for index in range(len(example.answers))
        ]
        encoded_pieces = iter(self._encoder.encode_pairs(pieces))
        return [_build_masked_example(prefix_ids, islice(encoded_pieces, len(example.answers))) for example in rendered]

    def _find_shared_prefix(self, rendered: Sequence[RenderedExample]) -> tuple[int, list[int]]:
        """Find the complete turns that start every example, such as a system prompt, so that they are tokenized once.

        Return the character offset of their last terminator and their token ids, or (0, []) if there are none.
        """
        prompts = [example.text[: example.answers[0].start] for example in rendered]
        common_prefix = find_common_prefix(prompts)
        start, terminator = max((common_prefix.rfind(token), token) for token in self.response_format.terminators)
        if start > 0 and len(prompts) > 1:
            encode_text = self._encoder.encode_text
            prefix_ids = encode_text(common_prefix[:start] + terminator)
            if prefix_ids + encode_text(prompts[0][start:])[1:] == encode_text(prompts[0]):
                return start, prefix_ids
        return 0, []

    def _get_context_and_response(self, example: RenderedExample, index: int, first_start: int = 0) -> tuple[str, str]:
        """Return the text that precedes answer `index` of `example`, and the text of that answer.

        The context starts at the previous answer's terminator. No token spans a terminator, so tokenizing the pieces
        separately gives the same ids as tokenizing the whole text.
        """
        text, answer, start = example.text, example.answers[index], first_start
        if index:
            end = example.answers[index - 1].end
            start = end - next(len(token) for token in self.response_format.terminators if text.endswith(token, 0, end))
        return text[start : answer.start], text[answer.start : answer.end]

    def _has_stable_tokenization(self, example: RenderedExample) -> bool:
        """Return whether the last answer keeps its token ids when it is tokenized as part of the next prompt."""
        return not self._encoder.changes_prompt_tokens(
            *self._get_context_and_response(example, len(example.answers) - 1)
        )


def _are_later_prompts_longer(messages: list[Message], turn: int) -> bool:
    """Return whether every prompt after message index `turn` is at least as long as the prompt for `turn`.

    A later user turn can shorten the prompt, because templates then drop the reasoning between earlier tool calls.
    """
    return messages[turn - 1]["role"] == "user" or all(message["role"] != "user" for message in messages[turn:])


def _build_masked_example(
    prefix_ids: list[int], pieces: Iterator[tuple[list[int], list[int]]]
) -> tuple[Example, list[int]]:
    """Concatenate `prefix_ids` and the (context, response) `pieces`, with a loss mask over the responses.

    Return the example and the token index at which each response starts.
    """
    input_ids, spans = prefix_ids.copy(), []
    for context, response in pieces:
        # A later context starts with a duplicate of the previous terminator.
        input_ids += context[1:] if input_ids else context
        # The first token is never a prediction target.
        spans.append((max(len(input_ids), 1), len(input_ids) + len(response)))
        input_ids += response
    loss_mask = np.zeros(len(input_ids), bool)
    for start, end in spans:
        loss_mask[start:end] = True
    return Example(np.array(input_ids, np.int32), loss_mask), [start for start, _ in spans]
