"""Minimal chat templates that reproduce the behavior of the main model families, and tokenizers for them."""

import re
from typing import NamedTuple

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast


class TemplateFamily(NamedTuple):
    template: str
    unsupported_features: frozenset[str] = frozenset()  # Conversation features that the template cannot render.


def _make_family(template, unsupported_features=""):
    return TemplateFamily(
        re.sub(r"\n\s*", "", template).replace("¶", "{{ '\\n' }}"), frozenset(unsupported_features.split())
    )


# ¶ is a newline in the output. Newlines and indentation in the template source are removed.
_LAST_USER = """
    {% set last = namespace(user=0) %}
    {% for m in messages %}{% if m.role == 'user' %}{% set last.user = loop.index0 %}{% endif %}{% endfor %}"""
_SPLIT_REASONING = """
    {% set head, tag, said = m.content.rpartition('</think>') %}
    {% set thought = (m.reasoning_content or head.replace('<think>', '')) | trim %}"""
_CALLS = "{% for c in m.tool_calls or [] %}<call>{{ c.function | tojson }}</call>{% endfor %}"
_QWEN3 = f"""{_LAST_USER}
    {{% if tools %}}<|turn|>tools¶{{{{ tools | tojson }}}}<|end|>¶{{% endif %}}
    {{% for m in messages %}}<|turn|>{{{{ m.role }}}}¶
        {{% if m.role == 'assistant' %}}{_SPLIT_REASONING}
            {{% if loop.index0 > last.user and (thought or loop.last) %}}
                <think>¶{{{{ thought }}}}¶</think>¶¶
            {{% endif %}}
            {{{{ said.lstrip('\\n') }}}}{_CALLS}
        {{% else %}}{{{{ m.content }}}}{{% endif %}}<|end|>¶
    {{% endfor %}}
    {{% if add_generation_prompt %}}<|turn|>assistant¶{{% endif %}}"""

FAMILIES = {
    # Adds an empty thinking block to the last answer, and drops reasoning before the last user turn.
    "qwen3": _make_family(_QWEN3),
    "qwen3-opens-thinking": _make_family(_QWEN3.replace("assistant¶{% endif", "assistant¶<think>¶{% endif")),
    "qwen3-thinking-off": _make_family(
        _QWEN3.replace("assistant¶{% endif", "assistant¶<think>¶¶</think>¶¶{% endif"), "reasoning"
    ),
    # The empty thinking block differs from the block that the generation prompt opens.
    "nemotron": _make_family(
        _QWEN3.replace("assistant¶{% endif", "assistant¶<think>¶{% endif").replace(
            "<think>¶{{ thought }}¶</think>¶¶",
            "<think>{% if thought %}¶{{ thought }}¶</think>¶{% else %}</think>{% endif %}",
        )
    ),
    # Renders the current date, trims content, allows one tool call per turn with a separate terminator, and quotes tool
    # results.
    "llama3": _make_family(
        """{{ bos_token }}<|head|>system<|/head|>¶¶Date: {{ strftime_now('%d %b %Y') }}¶
        {{ tools | tojson if tools }}<|eot|>
        {% for m in messages %}<|head|>{{ m.role }}<|/head|>¶¶
            {% if m.tool_calls %}
                {{ raise_exception('one call at a time') if m.tool_calls[1:] }}
                {{ m.tool_calls[0].function | tojson }}<|eom|>
            {% else %}{{ m.content | tojson if m.role == 'tool' else m.content | trim }}<|eot|>{% endif %}
        {% endfor %}
        {% if add_generation_prompt %}<|head|>assistant<|/head|>¶¶{% endif %}""",
        "parallel-calls text-with-call",
    ),
    # The system prompt and the tools move to the latest user turn, and calls need ids of nine characters.
    "mistral": _make_family(
        _LAST_USER
        + """{{ bos_token }}
        {% for m in messages %}
            {% if m.role == 'user' %}
                {% if tools and loop.index0 == last.user %}[TOOLS]{{ tools | tojson }}[/TOOLS]{% endif %}
                [INST]{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}¶¶{% endif %}
                {{ m.content }}[/INST]
            {% elif m.tool_calls %}[CALLS]
                {% for c in m.tool_calls %}
                    {{ raise_exception('bad id') if c.id | length != 9 }}{{ c.function | tojson }}{{ c.id }}
                {% endfor %}{{ eos_token }}
            {% elif m.role == 'tool' %}
                {{ raise_exception('bad id') if m.tool_call_id | length != 9 }}
                [RESULT]{{ m.tool_call_id }}{{ m.content }}[/RESULT]
            {% elif m.role == 'assistant' %}{{ m.content + eos_token }}{% endif %}
        {% endfor %}""",
        "text-with-call",
    ),
    # Accepts reasoning only as a content part.
    "mistral-reasoning": _make_family(
        """{% for m in messages if m.role != 'tool' %}
            {% if m.role != 'assistant' %}[INST]{{ m.content }}[/INST]
            {% elif m.content is string %}{{ m.content + eos_token }}
            {% else %}[THINK]{{ m.content[0].thinking }}[/THINK]{{ m.content[1].text + eos_token }}{% endif %}
        {% endfor %}""",
        "tools",
    ),
    "gemma": _make_family(
        """{{ bos_token }}
        {% for m in messages %}
            {{ raise_exception('users and the model take turns') if m.role != loop.cycle('user', 'assistant') }}
            <|turn|>{{ loop.cycle('user', 'model') }}¶{{ m.content | trim }}<|end|>¶
        {% endfor %}
        {% if add_generation_prompt %}<|turn|>model¶{% endif %}""",
        "system tools",
    ),
    # Opens a reasoning block in the prompt but never renders reasoning. Requires tool arguments as a string, and has no
    # assistant header after a tool result.
    "r1": _make_family(
        """{{ bos_token }}{{ tools | tojson if tools }}
        {% for m in messages %}
            {% if m.role == 'assistant' %}
                {{ '<|bot|>' if loop.previtem.role != 'tool' }}{{ m.content.split('</think>')[-1] }}
                {% for c in m.tool_calls or [] %}{{ '<|fn|>' + c.function.name + c.function.arguments }}{% endfor %}
                {{ eos_token }}
            {% elif m.role == 'tool' %}<|result|>{{ m.content }}<|/result|>
            {% else %}{{ '<|user|>' if m.role == 'user' }}{{ m.content }}{% endif %}
        {% endfor %}
        {% if add_generation_prompt and messages[-1].role != 'tool' %}<|bot|><think>¶{% endif %}"""
    ),
    # Uses channels, the `thinking` key and three terminators. Renders only the first tool call, and drops reasoning
    # from earlier answers.
    "gpt-oss": _make_family(
        """<|start|>system<|message|>{{ strftime_now('%Y-%m-%d') }}{{ tools | tojson if tools }}<|end|>
        {% for m in messages %}
            {% set final = loop.last and not add_generation_prompt %}
            {% set answered = messages[loop.index:] | selectattr('role', 'eq', 'assistant')
                | rejectattr('tool_calls') | list %}
            {% if m.role != 'assistant' %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>
            {% else %}
                {% if m.thinking and (final or m.tool_calls and not answered) %}
                    <|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>
                {% endif %}
                <|start|>assistant
                {% if m.tool_calls %} to={{ m.tool_calls[0].function.name }}<|channel|>commentary<|message|>
                    {{ m.tool_calls[0].function.arguments | tojson }}<|call|>
                {% else %}<|channel|>final<|message|>{{ m.content }}{{ eos_token if final else '<|end|>' }}{% endif %}
            {% endif %}
        {% endfor %}
        {% if add_generation_prompt %}<|start|>assistant{% endif %}""",
        "parallel-calls text-with-call",
    ),
    # Has a thinking block in every answer, and no end-of-turn token.
    "glm": _make_family(
        _LAST_USER
        + "{% if tools %}<|system|>{{ tools | tojson }}{% endif %}"
        + "{% for m in messages %}{% if m.role == 'assistant' %}"
        + _SPLIT_REASONING
        + "<|assistant|>¶<think>{{ thought if loop.index0 > last.user }}</think>¶{{ said | trim }}"
        + _CALLS
        + """{% else %}{{ {'user': '<|user|>', 'system': '<|system|>', 'tool': '<|observation|>'}[m.role] }}¶
        {{ m.content }}{% endif %}{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"""
    ),
    # Drops tools and tool results, and appends EOS after the last end-of-turn token.
    "phi": _make_family(
        """{% for m in messages if m.role != 'tool' %}<|turn|>{{ m.role }}¶{{ m.content }}<|end|>¶{% endfor %}
        {% if add_generation_prompt %}<|turn|>assistant¶{% else %}{{ eos_token }}{% endif %}""",
        "tools",
    ),
}


def make_bpe_tokenizer(template, sentencepiece=False, special=(), eos="</s>"):
    """Build a tokenizer with merges that can span a prompt's end, and with the template's tags as special tokens."""
    if sentencepiece:
        alphabet, merges = ["▁", *map(chr, range(33, 127))], [("▁", "o"), ("▁", "▁"), ("o", "n")]
        alphabet += [f"<0x{byte:02X}>" for byte in range(256)]
    else:
        alphabet, merges = sorted(pre_tokenizers.ByteLevel.alphabet()), [("Ċ", "Ċ"), ("Ċ", "Ġ"), ("Ġ", "o"), ("o", "n")]
    vocabulary = {token: i for i, token in enumerate([*alphabet, *map("".join, merges)])}
    backend = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=sentencepiece))
    backend.normalizer = normalizers.NFC()
    if sentencepiece:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        steps = [decoders.Replace(Regex("▁"), " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
        backend.decoder = decoders.Sequence(steps)
    else:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
    markers = sorted({*re.findall(r"<\|/?\w+\|>|\[/?[A-Z_]{4,}\]", template or ""), *special})
    backend.add_special_tokens(["<s>", eos, *markers])
    backend.add_tokens([AddedToken(tag, normalized=False) for tag in ("<think>", "</think>")])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token=eos, chat_template=template)
