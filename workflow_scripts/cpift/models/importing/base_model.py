"""Import the base model into the local directory that all later jobs read."""

import logging
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import torch
from transformers import AutoTokenizer, PreTrainedModel

from cpift.checkpoint.manifest import Manifest, TensorInfo
from cpift.checkpoint.safetensors_io import StoredTensor, index_stored_tensors
from cpift.data.chat.builtin_templates import BUILTIN_TEMPLATES
from cpift.data.chat.tokenization import ChatFormat
from cpift.errors import UserError, summarize_error
from cpift.models.dry_run import check_text_training
from cpift.models.importing.auxiliary_files import (
    copy_auxiliary_files,
    write_chat_template,
    write_eos_token,
    write_generation_config,
)
from cpift.models.importing.causality_check import check_causality
from cpift.models.importing.download import check_tensors_equal, download_model, link_weights
from cpift.models.importing.precision_check import needs_fp32
from cpift.models.importing.quantization_check import find_quantized_weights, get_declared_quantization
from cpift.models.importing.template_tokens import (
    add_special_tokens,
    find_new_tokens,
    initialize_token_rows,
    select_source_rows,
)
from cpift.models.meta_init import build_meta_model, get_decoder_layers, get_embedding_shape, get_language_model_prefix
from cpift.models.weight_mapping import WeightMapping

log = logging.getLogger(__name__)


def import_base_model(
    source: str,
    revision: str | None,
    chat_template: str | None,
    trust_remote_code: bool,
    target: Path,
    adds_tokens: bool = False,
) -> None:
    """Download and validate `source`, and write its weights, auxiliary files and manifest to `target`.

    With `adds_tokens`, the special tokens of `chat_template` that the model lacks are added to it.
    """
    directory, commit = download_model(source, revision)
    if not (directory / "config.json").exists():
        raise UserError(f"{source} has no config.json. Set `model` to a full model; an adapter goes in `checkpoint`")
    if evidence := get_declared_quantization(directory) or find_quantized_weights(directory):
        raise UserError(
            f"{source} is quantised ({evidence}), and training needs 16-bit or 32-bit weights. Use the original "
            "unquantised model, or a copy saved after `dequantize()`"
        )
    try:
        model = build_meta_model(directory, torch.float32, trust_remote_code)
        tokenizer = AutoTokenizer.from_pretrained(directory, trust_remote_code=trust_remote_code)
    except (ValueError, OSError, ImportError) as error:
        advice = " To run that code, set `trust_remote_code: true`." if "trust_remote_code" in str(error) else ""
        raise UserError(
            f"{source} does not load as a causal language model: {summarize_error(error)}{advice}"
        ) from None
    link_weights(directory, target, from_hub=commit is not None)
    copy_auxiliary_files(directory, target)

    vocabulary, embedding_size = get_embedding_shape(model)
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UserError(f"{source} contains no tokenizer files. Save the tokenizer there with `save_pretrained`.")
    original_template, original_eos_id = tokenizer.chat_template, tokenizer.eos_token_id
    write_chat_template(target, tokenizer, chat_template)
    new_tokens = find_new_tokens(tokenizer, original_template) if adds_tokens else []
    spellings = add_special_tokens(target, tokenizer, new_tokens) if new_tokens else {}
    chat = ChatFormat(tokenizer)
    write_generation_config(target, model, chat)
    terminator = chat.response_format.terminators[0]
    if terminator != tokenizer.eos_token and (terminator in new_tokens or chat_template in BUILTIN_TEMPLATES):
        write_eos_token(target, tokenizer, terminator)

    config = model.config.get_text_config()
    manifest = Manifest(
        describe_tensors(model, index_stored_tensors(target)),
        hidden_size=getattr(config, "hidden_size", embedding_size),
        layers=len(get_decoder_layers(model)),
        vocabulary=vocabulary,
        max_positions=getattr(config, "max_position_embeddings", None),
        source=source,
        revision=commit,
        trust_remote_code=trust_remote_code,
    )
    if spellings:
        log.info(f"adding the chat template's special tokens to the model: {' '.join(new_tokens)}")
        sources = select_source_rows(model, manifest, spellings, chat.stop_token_ids, original_eos_id)
        initialize_token_rows(target, manifest, sources)
        model = build_meta_model(target, torch.float32, trust_remote_code)
        manifest = replace(
            manifest,
            tensors=describe_tensors(model, index_stored_tensors(target)),
            vocabulary=get_embedding_shape(model)[0],
            added_token_ids=sorted(spellings),
        )
    manifest.save(target)
    check_text_training(model)
    check_causality(model, target, manifest)
    if needs_fp32(target, manifest):
        log.info("bf16 distorts this model's predictions, so `precision: auto` will compute in fp32")
        replace(manifest, needs_fp32=True).save(target)


def describe_tensors(model: PreTrainedModel, stored: dict[str, StoredTensor]) -> dict[str, TensorInfo]:
    """Match the `stored` tensors to the parameters of `model`. Duplicates of tied tensors are dropped."""
    mapping = WeightMapping(model, {name: tensor.shape for name, tensor in stored.items()})
    parameters = dict(model.named_parameters(remove_duplicate=False))
    names_by_parameter = defaultdict(list)
    for name, shared_parameter in parameters.items():
        names_by_parameter[id(shared_parameter)].append(name)
    group_by_name = {name: group for group in mapping.iter_groups() for name in group.loaded_names}

    duplicates: set[str] = set()
    for names in names_by_parameter.values():
        present = [name for name in names if name in group_by_name]
        if not present:
            raise UserError(f"the weights lack {names[0]}. Use a complete checkpoint that matches config.json.")
        if (shape := mapping.loaded_shapes[present[0]]) != list(parameters[names[0]].shape):
            raise UserError(
                f"{present[0]} has shape {shape}, and config.json implies {list(parameters[names[0]].shape)}. Use the "
                "config.json that was saved with these weights, or correct its sizes, such as `vocab_size`."
            )
        for name in present[1:]:
            first, duplicate = (next(iter(group_by_name[loaded].stored_names)) for loaded in (present[0], name))
            check_tensors_equal(stored, first, duplicate)
            duplicates.add(duplicate)

    prefix, decoder_prefix = f"{model.base_model_prefix}.", get_language_model_prefix(model)
    tensors = {name: TensorInfo(name, t.shape, t.dtype, trainable=False) for name, t in stored.items()}
    for group in mapping.iter_groups():
        parameter = parameters.get(group.loaded_names[0])
        for name in group.stored_names:
            known_names = [name] if group.converter else [name, group.loaded_names[0]]
            if decoder_prefix and not group.converter:  # the name in a text-only checkpoint
                known_names.append(group.loaded_names[0].replace(decoder_prefix, prefix, 1))
            aliases = {form for alias in known_names for form in (alias.removeprefix(prefix), prefix + alias, alias)}
            tied = [other for other in names_by_parameter.get(id(parameter), ()) if other not in group.loaded_names]
            trainable = parameter is not None and parameter.requires_grad
            tensors[name] = TensorInfo(
                name,
                stored[name].shape,
                stored[name].dtype,
                trainable,
                group.loaded_names,
                sorted(aliases - {name}),
                tied,
            )
    if unused := [name for name, info in tensors.items() if not info.loaded]:
        log.info(f"{len(unused)} stored tensors, such as {unused[0]}, are not loaded; they are copied unchanged")
    return {name: info for name, info in tensors.items() if name not in duplicates}
