"""Base model import: outputs load like the base model, and a multimodal model's language model is trainable."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from cpift.checkpoint.lora_adapter import open_checkpoint
from cpift.checkpoint.safetensors_io import get_fp32_dtypes
from cpift.errors import UserError
from cpift.evaluation.generation import GenerationRequest, generate_tokens
from cpift.models.importing.base_model import import_base_model
from cpift.models.importing.user_checkpoint import import_user_checkpoint
from cpift.training.optimizer import Optimizer
from cpift.utils.files import read_json, write_json
from running import load_weights
from tiny import MULTIMODAL, load_model, make_model, make_multimodal, make_random_examples, make_tokenizer

TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }}:{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant:{% endif %}"
)


def read_directory_files(directory):
    return {str(file.relative_to(directory)): file.read_bytes() for file in directory.rglob("*") if file.is_file()}


def import_and_save(source, template=None):
    import_base_model(str(source), None, template, False, source.parent / "base")
    load_model(source.parent / "base").save_checkpoint(source.parent / "result", {})
    return source.parent / "result"


def edit_json(file, **changes):
    write_json(file, read_json(file) | changes)


def test_auxiliary_files_are_copied_unchanged_and_training_files_are_excluded(tmp_path):
    source = make_model(tmp_path / "source", tokenizer=make_tokenizer(template={"default": TEMPLATE, "rag": "x"}))
    for name in ("preprocessor_config.json", "tekken.json", "special_tokens_map.json", "LICENSE"):
        (source / name).write_text("{ }")
    expected = read_directory_files(source)
    for name in ("trainer_state.json", "training_args.bin", "README.md", "train.py", "params.json", "cpift.json"):
        (source / name).write_text("{}")
    actual = read_directory_files(import_and_save(source))
    assert "additional_chat_templates/rag.jinja" in actual
    assert actual.keys() == expected.keys()
    assert {name for name in actual if actual[name] != expected[name]} <= {
        "generation_config.json",
        "model.safetensors",
    }


def test_missing_chat_template_adds_only_the_template_file(tmp_path):
    source = make_model(tmp_path / "source")
    before, after = read_directory_files(source), read_directory_files(result := import_and_save(source))
    assert after.keys() - before.keys() == {"chat_template.jinja"}
    assert after["tokenizer_config.json"] == before["tokenizer_config.json"]
    assert "Answer:" in AutoTokenizer.from_pretrained(result).chat_template


def test_configured_template_replaces_all_others_without_modifying_the_source(tmp_path):
    source = make_model(tmp_path / "source", tokenizer=make_tokenizer(template={"default": "old", "tool_use": "old"}))
    edit_json(source / "tokenizer_config.json", chat_template="old")
    write_json(source / "chat_template.json", {"chat_template": "old"})
    (source / "tokenizer_config.json").rename(tmp_path / "blob")  # as in the Hub's cache
    (source / "tokenizer_config.json").symlink_to(tmp_path / "blob")
    before, result = read_directory_files(source), import_and_save(source, TEMPLATE)
    assert AutoTokenizer.from_pretrained(result).chat_template == TEMPLATE
    for name in ("tokenizer_config.json", "chat_template.json"):
        assert read_json(result / name)["chat_template"] == TEMPLATE
    assert read_directory_files(source) == before


def test_processor_template_is_used_if_the_tokenizer_has_none(tmp_path):
    source = make_model(tmp_path / "source")
    write_json(source / "chat_template.json", {"chat_template": TEMPLATE})
    assert AutoTokenizer.from_pretrained(import_and_save(source)).chat_template == TEMPLATE


def test_dtype_is_written_under_the_base_config_key(tmp_path):
    source = make_model(tmp_path / "source", dtype=torch.bfloat16)
    (source / "config.json").write_text((source / "config.json").read_text().replace('"dtype"', '"torch_dtype"'))
    assert (import_and_save(source) / "config.json").read_bytes() == (source / "config.json").read_bytes()
    model = load_model(tmp_path / "base")
    model.save_checkpoint(tmp_path / "fp32", get_fp32_dtypes(model.manifest))
    assert read_json(tmp_path / "fp32/config.json") == read_json(source / "config.json") | {"torch_dtype": "float32"}


def test_imported_directory_is_independent_of_the_project_path(tmp_path, monkeypatch):
    for project in (tmp_path / "here", tmp_path / "there"):
        make_model(project / "model")
        monkeypatch.chdir(project)
        import_base_model("model", None, None, False, project / "base")
        assert (project / "base/model.safetensors").readlink() == project / "model/model.safetensors"
    assert read_directory_files(tmp_path / "here/base") == read_directory_files(tmp_path / "there/base")


def test_declared_quantization_and_gguf_are_rejected(tmp_path):
    edit_json(make_model(tmp_path / "source") / "config.json", quantization_config={"quant_method": "awq"})
    (tmp_path / "other").mkdir()
    (tmp_path / "other/q4.gguf").touch()
    for source in ("source", "other", "other/q4.gguf"):
        with pytest.raises(UserError, match=r"quantised.*Use"):
            import_base_model(str(tmp_path / source), None, None, False, tmp_path / "base")


@pytest.fixture(scope="module", params=MULTIMODAL)
def multimodal(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp(request.param)
    import_base_model(str(make_multimodal(directory / "source", request.param)), None, None, False, directory / "base")
    return directory / "base"


def load_multimodal_model(directory):
    model, loading_info = AutoModelForImageTextToText.from_pretrained(directory, output_loading_info=True)
    assert not any(loading_info.values())
    return model


def assert_same_losses(model, reference):
    examples = make_random_examples([9, 20, 4])
    actual = model.model_with_loss(examples).losses.split([len(example.target_ids) for example in examples])
    for example, losses in zip(examples, actual, strict=True):
        ids = torch.tensor(example.input_ids).long()[None]
        expected = reference(input_ids=ids, labels=ids.masked_fill(~torch.tensor(example.loss_mask), -100)).loss
        torch.testing.assert_close(losses.mean(), expected, rtol=1e-4, atol=1e-4)


def test_multimodal_training_changes_only_the_language_model(multimodal, tmp_path):
    model = load_model(multimodal, for_training=True)
    model.model_with_loss.train()(make_random_examples([9, 20])).losses.mean().backward()
    Optimizer(model).step(1, 0.01, 0.1, 1.0)
    model.save_checkpoint(tmp_path / "result", {})
    before, after = load_weights(multimodal), load_weights(tmp_path / "result")
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {name for name in before if "language_model" in name or "lm_head" in name}
    reference, prompts = (
        load_multimodal_model(tmp_path / "result"),
        [example.input_ids.tolist() for example in make_random_examples([7, 3])],
    )
    assert_same_losses(model, reference)
    expected = [reference.generate(torch.tensor([p]), max_new_tokens=5)[0, len(p) :].tolist() for p in prompts]
    assert generate_tokens(model, [GenerationRequest(prompt, 5) for prompt in prompts], [1]) == expected


def import_and_load(checkpoint, base):
    import_user_checkpoint(str(checkpoint), base, checkpoint.with_name("imported"))
    model = load_model(base)
    model.load_weights(open_checkpoint(checkpoint.with_name("imported"), model.manifest, base).read_block)
    return model


@pytest.mark.parametrize("saved_as", ["whole", "text-only", "adapter"])
def test_multimodal_fine_tune_is_imported_from_every_format(multimodal, tmp_path, saved_as):
    tuned = load_multimodal_model(multimodal)
    if saved_as == "adapter":
        tuned = get_peft_model(tuned, LoraConfig(target_modules="all-linear"))
    torch.manual_seed(0)
    for parameter in tuned.parameters():
        parameter.data += 0.03 * torch.randn_like(parameter) * parameter.requires_grad
    model_to_save = tuned
    if saved_as == "text-only":
        if tuned.config.model_type == "qwen3_vl":
            pytest.skip("transformers cannot save this language model alone")
        model_to_save = AutoModelForCausalLM.from_config(tuned.config.text_config)
        model_to_save.model, model_to_save.lm_head = tuned.get_decoder(), tuned.lm_head
    model_to_save.save_pretrained(tmp_path / "tuned")
    assert_same_losses(import_and_load(tmp_path / "tuned", multimodal), tuned)


def test_multimodal_fine_tune_with_untied_head_is_rejected(tmp_path):
    import_base_model(str(make_multimodal(tmp_path / "source", "mistral3")), None, None, False, tmp_path / "base")
    tuned = load_multimodal_model(tmp_path / "base")
    tuned.config.tie_word_embeddings = False
    tuned.lm_head.weight = torch.nn.Parameter(tuned.lm_head.weight * 1.1)
    tuned.save_pretrained(tmp_path / "tuned")
    with pytest.raises(UserError, match=r"lm_head.weight differs"):
        import_and_load(tmp_path / "tuned", tmp_path / "base")
