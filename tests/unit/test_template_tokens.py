"""Built-in chat templates, and the special tokens that a template adds to a model."""

import pytest
import torch
from peft import PeftModel
from transformers import AutoTokenizer

from cpift.checkpoint.manifest import Manifest
from cpift.config import Config
from cpift.data.chat.tokenization import ChatFormat
from cpift.errors import UserError
from cpift.models.importing.base_model import import_base_model
from cpift.models.lora.export import export_adapter
from cpift.retention.sampler import BaseModelSampler
from cpift.steps.import_model import ImportModelConfig
from cpift.training.sampling import Stage
from lora_helpers import load_lora_model, load_reference_model, save_and_read_weights, train_lora
from running import load_weights
from templates_helpers import TOOLS, assistant, call, chat_format, conversation, result, user
from tiny import load_model, make_model, make_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

NEW_IDS = [260, 261]


def import_with_template(directory, template="chatml", **options):
    import_base_model(str(make_model(directory / "source", **options)), None, template, False, directory / "base", True)
    return directory / "base", AutoTokenizer.from_pretrained(directory / "base")


def test_base_model_writes_no_chats_with_untrained_template_tokens(tmp_path, monkeypatch):
    sampler = BaseModelSampler(load_model(import_with_template(tmp_path)[0]), max_new_tokens=8, seed=0)
    user_turn = sampler.tokenizer.encode(" now?<|im_end|>")
    monkeypatch.setattr(sampler, "generate_continuations", lambda prompts, *_: len(prompts) * [user_turn])
    prompts, is_chat_model = sampler.sample_prompts(12)
    assert (len(prompts), is_chat_model) == (12, False)


def test_chatml_renders_tools_and_reasoning_that_transformers_parses(tmp_path):
    _, tokenizer = import_with_template(tmp_path, tokenizer=make_tokenizer(adds_bos=True))
    calls = assistant("Wait.", tool_calls=[call("hall"), call("den")], reasoning_content="hm")
    messages = [{"role": "system", "content": "Be brief."}, user("q"), calls, result("lit"), result("dark")]
    prompt, text = (
        tokenizer.apply_chat_template(part, tools=TOOLS, add_generation_prompt=True, tokenize=False)
        for part in (messages[:2], messages)
    )
    assert prompt.startswith('<s><|im_start|>system\nBe brief.\n\n<tools>\n{"name": "look"')
    response, _, results = text.removeprefix(prompt).partition("<|im_end|>\n")
    assert tokenizer.parse_response(response + "<|im_end|>", prefix=prompt) == calls | {
        "tool_calls": [{"type": "function", "function": entry["function"]} for entry in calls["tool_calls"]]
    }
    assert results == (
        "<|im_start|>user\n<tool_response>\nlit\n</tool_response>\n<tool_response>\ndark\n</tool_response><|im_end|>\n"
        "<|im_start|>assistant\n"
    )
    for answer in (assistant("on", reasoning_content="hm"), assistant("<think>hm</think>on")):
        examples = ChatFormat(tokenizer).render_conversation(conversation(user("q"), answer, user("r"), answer))
        assert [example.text.count("<think>\nhm\n</think>\n\non<|im_end|>") for example in examples] == [1, 1]


@pytest.mark.parametrize(("tied", "row_count"), [(True, 260), (False, 260), (False, 267)])
def test_new_tokens_are_initialized_trained_with_lora_and_exported(tmp_path, tied, row_count):
    base, tokenizer = import_with_template(tmp_path, tie_word_embeddings=tied, vocab_size=row_count)
    assert tokenizer.encode("<|im_start|><|im_end|>") == Manifest.load(base).added_token_ids == NEW_IDS
    assert tokenizer.eos_token_id == 261
    original, initial = load_weights(tmp_path / "source"), load_weights(base)
    head, embedding = "model.embed_tokens.weight" if tied else "lm_head.weight", "model.embed_tokens.weight"
    assert all(torch.equal(initial[name][:260], values[:260]) for name, values in original.items())
    assert len(initial[head]) == max(row_count, 262)
    assert torch.equal(initial[head][261], original[head][1])
    torch.testing.assert_close(
        initial[embedding][260], original[embedding][make_tokenizer().encode("<|im_start|>")].mean(0)
    )

    chat, model = ChatFormat(tokenizer), load_lora_model(base, kernels=False, rank=8)
    ((example, (start,)),) = chat.encode_examples(chat.render_conversation(conversation(user("q"), assistant("y"))))
    train_lora(model, tmp_path / "state", [Stage([example] * 160)], rate=0.03)
    trained = save_and_read_weights(model, tmp_path / "trained")
    for name in (head, embedding):
        assert (trained[name] != initial[name]).any(1).nonzero().flatten().tolist() == NEW_IDS
    prompt = torch.tensor(example.input_ids[None, :start]).long()
    generated = load_reference_model(tmp_path / "trained").generate(prompt, max_new_tokens=9)
    assert AutoTokenizer.from_pretrained(tmp_path / "trained").decode(generated[0, start:]) == "y<|im_end|>"

    # The adapter applies to the original model, whose rows for the new tokens are arbitrary.
    export_adapter(base, tmp_path / "trained", 8, tmp_path / "adapter")
    source = load_reference_model(tmp_path / "source")
    source.resize_token_embeddings(max(row_count, 262), mean_resizing=False)
    adapted, merged = (
        PeftModel.from_pretrained(source, tmp_path / "adapter"),
        load_reference_model(tmp_path / "trained"),
    )
    torch.testing.assert_close(adapted(prompt).logits, merged(prompt).logits, rtol=0, atol=1e-3)


def test_only_unknown_special_tokens_are_added(tmp_path):
    template = "{% for m in messages %}<|turn|><|old|>[INST]<|{{ m.role }}|>{{ m.content }}<end_of_turn>{% endfor %}"
    template += "{{ '<|turn|><|old|>[INST]<|assistant|>' if add_generation_prompt }}"
    tokenizer = make_tokenizer(template="{% for m in messages %}<|old|>{{ m.content }}{% endfor %}")
    _, tokenizer = import_with_template(tmp_path, template, tokenizer=tokenizer)
    added = tokenizer.get_added_vocab().keys() - make_tokenizer().get_added_vocab().keys()
    assert added == {"<|user|>", "<|assistant|>", "<|system|>", "<|tool|>", "<end_of_turn>"}
    assert tokenizer.eos_token == "<end_of_turn>"


def test_tokens_are_not_added_for_existing_fine_tunes_or_external_models():
    def make_config(template="chatml", **task):
        compared = [{"name": "old", "model": "org/old", "chat_template": "chatml"}]
        return Config(model="org/m", chat_template=template, tasks=[{"name": "t", **task}], compare=compared)

    assert ImportModelConfig.from_config(make_config(train="t.jsonl")).adds_tokens
    assert not ImportModelConfig.from_config(make_config(checkpoint="org/tuned")).adds_tokens
    assert not ImportModelConfig.for_compared_model(make_config(train="t.jsonl"), "old").adds_tokens
    with pytest.raises(UserError, match="name a built-in template: chatml"):
        ImportModelConfig.from_config(make_config("chatlm", train="t.jsonl"))


@pytest.mark.parametrize("family", ["phi", "gemma"])
def test_error_for_a_template_without_tools_names_chatml(family):
    dialogue = conversation(user("q"), assistant("", tool_calls=[call("hall")]), tools=TOOLS)
    with pytest.raises(UserError, match="`chat_template: chatml`"):
        chat_format(family).render_conversation(dialogue)
