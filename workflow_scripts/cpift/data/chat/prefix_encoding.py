"""Tokenizes prompt/response pairs so that each prompt has the same token ids as at inference."""

from collections.abc import Sequence
from typing import Any

from cpift.data.chat.control_tokens import ESCAPE_MARK, ControlTokens


class PromptResponseEncoder:
    def __init__(self, tokenizer: Any, prompt_suffix: str, control_tokens: ControlTokens) -> None:
        """Wrap `tokenizer`. `prompt_suffix` is the text that the chat template appends after a user message."""
        self._backend, self._eos = tokenizer.backend_tokenizer, tokenizer.eos_token
        self._control_tokens = control_tokens
        self._backend.no_truncation()
        self._backend.no_padding()
        self._prompt_suffix, ids = prompt_suffix, self.encode_text(prompt_suffix)
        # A suffix of one ordinary token could merge with the user's text, so its id cannot identify the prompt's end.
        has_stable_last_token = len(ids) > 1 or (ids and ids[0] in tokenizer.added_tokens_decoder)
        self._last_suffix_id = ids[-1] if has_stable_last_token else None

    def encode_text(self, text: str) -> list[int]:
        if ESCAPE_MARK in text:
            return self._control_tokens.tokenize_rendered_text(text)
        ids: list[int] = self._backend.encode(text, add_special_tokens=False).ids
        return ids

    def encode_pairs(self, pairs: Sequence[tuple[str, str]]) -> list[tuple[list[int], list[int]]]:
        """Return the prompt ids and the response ids of each (prompt, response) in `pairs`."""
        pair_encodings = self._backend.encode_batch(
            [prompt + response for prompt, response in pairs], add_special_tokens=False
        )
        encoded = []
        for (prompt, response), encoding in zip(pairs, pair_encodings, strict=True):
            prompt_ids, ids = self._get_prompt_and_pair_ids(prompt, response, encoding)
            encoded.append(
                (
                    prompt_ids,
                    ids[len(prompt_ids) :]
                    if ids[: len(prompt_ids)] == prompt_ids
                    else self._encode_response_separately(response),
                )
            )
        return encoded

    def changes_prompt_tokens(self, prompt: str, response: str) -> bool:
        """Return whether tokenizing `prompt + response` as one text changes the token ids of `prompt`."""
        encoding = self._backend.encode(prompt + response, add_special_tokens=False)
        prompt_ids, ids = self._get_prompt_and_pair_ids(prompt, response, encoding)
        return ids[: len(prompt_ids)] != prompt_ids

    def _get_prompt_and_pair_ids(self, prompt: str, response: str, pair_encoding: Any) -> tuple[list[int], list[int]]:
        """Return the ids of `prompt` alone and of `prompt + response`.

        `pair_encoding` is the tokenizer's output for the pair. It is not used if either text contains escapes.
        """
        if ESCAPE_MARK in prompt or ESCAPE_MARK in response:
            return self.encode_text(prompt), self.encode_text(prompt + response)
        ids = pair_encoding.ids
        return self._extract_prompt_ids(prompt, pair_encoding, ids), ids

    def _extract_prompt_ids(self, prompt: str, pair_encoding: Any, ids: list[int]) -> list[int]:
        """Return the ids of `prompt`, sliced from the pair's `ids` if possible, else tokenized again.

        A response can only change the trailing tokens of a prompt, so if the last token is the expected one, all are
        intact.
        """
        last_index = (
            pair_encoding.char_to_token(len(prompt) - 1) if prompt and prompt.endswith(self._prompt_suffix) else None
        )
        if (
            last_index is not None
            and ids[last_index] == self._last_suffix_id
            and pair_encoding.token_to_chars(last_index)[1] == len(prompt)
        ):
            return ids[: last_index + 1]
        return self.encode_text(prompt)

    def _encode_response_separately(self, response: str) -> list[int]:
        """Tokenize `response` behind a newline or EOS, because some tokenizers add a space at the start of a text."""
        newline_ids, prefixed_ids = self.encode_text("\n"), self.encode_text("\n" + response)
        if prefixed_ids[: len(newline_ids)] == newline_ids:
            return prefixed_ids[len(newline_ids) :]
        return self.encode_text(self._eos + response)[1:]
