"""Has the base model write text and conversations that cover what it can do, without any dataset."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from cpift.data.chat.template import CONTENT_SENTINEL, ChatTemplate
from cpift.data.chat.tokenization import PLAIN_TEMPLATE
from cpift.data.dataset import Example
from cpift.evaluation.generation import GenerationRequest, generate_tokens
from cpift.evaluation.predict import load_chat_format_and_stop_ids
from cpift.models.backends.generation import enable_sampling
from cpift.models.model import LoadedModel
from cpift.utils.seeding import derive_seed

_CHAT_FRACTION = 2 / 3  # of a chat model's samples; the others are plain text
# A model that ends fewer of its user turns than this was not trained on its chat template.
_MIN_FINISHED_FRACTION = 0.25
# Small models write requests more reliably after a first word. Without one, a model chooses the language too.
_REQUEST_OPENINGS = "", "What", "How", "", "Write", "Explain", "", "Describe", "Give", "", "Why", "List"
_MIN_WORD_LENGTH = 4


class BaseModelSampler:
    def __init__(self, model: LoadedModel, max_new_tokens: int, seed: int) -> None:
        self._model, self.max_new_tokens, self._seed = model, max_new_tokens, seed
        chat_format, self.stop_ids = load_chat_format_and_stop_ids(model)
        self.tokenizer = chat_format.tokenizer
        self._template = ChatTemplate(self.tokenizer)
        self.max_length = model.manifest.max_positions or 1 << 30

    @property
    def has_chat_template(self) -> bool:
        """Whether the template is the model's or the user's, and not the default for a model that has none."""
        return not self.tokenizer.chat_template.endswith(PLAIN_TEMPLATE)

    def sample_prompts(self, count: int) -> tuple[list[list[int]], bool]:
        """Return `count` shuffled prompts, and whether the model is a chat model, whose prompts include user turns."""
        requests = self._sample_user_turns(count)[: round(_CHAT_FRACTION * count)]
        prompts = [prompt for prompt in map(self.encode_request, requests) if len(prompt) < self.max_length]
        is_chat_model = bool(prompts)
        prompts += self._build_random_word_prompts(count - len(prompts))
        return [prompts[index] for index in self._generator.permutation(count)], is_chat_model

    def complete_prompts(self, prompts: Sequence[list[int]]) -> list[Example]:
        """Sample a continuation of each prompt. One that reaches the token limit gets no stop token."""
        with enable_sampling(derive_seed(self._seed, "continuations")):
            continuations = self.generate_continuations(prompts, self.max_new_tokens, self.stop_ids)
        return [
            Example(np.array(prompt + tokens, np.int32), np.arange(len(prompt) + len(tokens)) >= len(prompt))
            for prompt, tokens in zip(prompts, continuations, strict=True)
        ]

    def generate_continuations(
        self, prompts: Sequence[list[int]], max_new_tokens: int, stop_ids: set[int]
    ) -> list[list[int]]:
        limits = (min(max_new_tokens, self.max_length - len(prompt)) for prompt in prompts)
        return generate_tokens(self._model, list(map(GenerationRequest, prompts, limits, strict=True)), stop_ids)

    def encode_request(self, text: str) -> list[int]:
        """Return the generation prompt for a conversation of one user turn with `text`."""
        prompt_ids: list[int] = self.tokenizer.encode(self._render_request(text), add_special_tokens=False)
        return prompt_ids

    def _render_request(self, text: str) -> str:
        return self._template.render_messages([{"role": "user", "content": text}], generation_prompt=True)

    @cached_property
    def _generator(self) -> np.random.Generator:
        return np.random.default_rng(derive_seed(self._seed, "prompts"))

    def _sample_user_turns(self, count: int) -> list[str]:
        """Have the model continue the opening of a user turn `count` times, and return the turns that it ends."""
        prefix, _, suffix = self._render_request(CONTENT_SENTINEL).partition(CONTENT_SENTINEL)
        if not (self.has_chat_template and prefix.strip() and suffix.strip()):
            return []
        # A user turn ends with a control token such as `<|im_end|>`, or with a word such as `ASSISTANT:`.
        control_tokens = self.tokenizer.get_added_vocab()
        first_token = self.tokenizer.tokenize(suffix.lstrip())[0]
        terminator = first_token if first_token in control_tokens else suffix.split()[0]
        if control_tokens.get(terminator) in self._model.manifest.added_token_ids:  # added on import, so untrained
            return []
        openings = [_REQUEST_OPENINGS[index % len(_REQUEST_OPENINGS)] for index in range(count)]
        prompts = self.tokenizer([prefix + opening for opening in openings], add_special_tokens=False).input_ids
        if max(map(len, prompts)) >= self.max_length:
            return []
        stop_ids = self.stop_ids | ({control_tokens[terminator]} if terminator in control_tokens else set())
        with enable_sampling(derive_seed(self._seed, "user turns")):
            continuations = self.generate_continuations(prompts, self.max_new_tokens // 2, stop_ids)
        turns = []
        prefix_length = len(self.tokenizer.decode(self.tokenizer.encode(prefix, add_special_tokens=False)))
        for prompt, tokens in zip(prompts, continuations, strict=True):
            # Decode with the prefix, because a tokenizer may drop the space before a text's first word.
            text, is_finished, _ = self.tokenizer.decode(prompt + tokens)[prefix_length:].partition(terminator)
            if is_finished and text.strip() and not any(token in text for token in control_tokens if token.strip()):
                turns.append(text.strip())
        return turns if len(turns) >= _MIN_FINISHED_FRACTION * count else []

    def _build_random_word_prompts(self, count: int) -> list[list[int]]:
        """Return `count` prompts of one word from the vocabulary each, which spreads the texts over many topics."""
        ids = self._generator.choice(self.tokenizer.vocab_size, 8 * count)
        tokens = [token.strip() for token in self.tokenizer.batch_decode(ids[:, None], skip_special_tokens=True)]
        words = sorted(filter(str.isalpha, tokens), key=lambda word: word.isascii() and len(word) < _MIN_WORD_LENGTH)
        return [self.tokenizer.encode(word.capitalize()) for word in np.resize(words or ["the"], count).tolist()]
