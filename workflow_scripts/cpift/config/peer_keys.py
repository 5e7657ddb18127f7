"""The cpift equivalents of common config keys of TRL, PEFT, axolotl and LlamaFactory. docs/migrating.md lists them."""

_HINTS = {
    "model_name_or_path base_model": "use `model`",
    "model_revision revision_of_model": "use `revision`",
    "output_dir": "use `output`",
    "overwrite_output_dir": "use `overwrite`",
    "dataset datasets dataset_name": "use `tasks`, with a `train` source for each",
    "eval_dataset test_datasets": "use a task's `validation` or `test`",
    "val_size val_set_size": "use a task's `holdout`",
    "max_samples": "use a task's `max_examples`",
    "template chat_template_path chat_template_jinja": "use `chat_template`",
    "num_train_epochs num_epochs": "use `train.epochs`",
    "per_device_train_batch_size micro_batch_size gradient_accumulation_steps": (
        "use `train.batch_size`, the examples per optimizer step over all GPUs. Micro-batches are sized automatically"
    ),
    "max_seq_length sequence_len cutoff_len": "use `train.max_length`",
    "warmup_ratio warmup_steps": "use `train.warmup`, a fraction of all steps",
    "save_steps": "use `train.save_every_steps`",
    "bf16 fp16": "use `precision`",
    "report_to wandb_project": "use `tracking`",
    "use_peft adapter finetuning_type": "use `lora: true`. A trained adapter can be a task's `checkpoint`",
    "lora_r lora_rank r": "use `lora.rank`",
    "lora_alpha": "use `lora.alpha`",
    "lora_dropout": "use `lora.dropout`",
    "lora_target_modules lora_target lora_target_linear target_modules": "use `lora.modules`",
    "load_in_4bit quantization_bit": "use `lora.quantize: 4bit`",
    "packing sample_packing padding_free": "remove it: batches are packed automatically",
    "gradient_checkpointing activation_checkpointing": "remove it: activations are recomputed when memory requires it",
    "deepspeed fsdp fsdp_config": "use `resources.gpus`. Full training on several GPUs is sharded automatically",
    "resume_from_checkpoint": "remove it: an interrupted run resumes when it is started again",
    "lr_scheduler_type lr_scheduler optim optimizer": "remove it: training uses AdamW with a cosine schedule",
    "assistant_only_loss completion_only_loss train_on_inputs train_on_prompt": (
        "remove it: only the assistant's tokens are supervised"
    ),
}
PEER_KEY_HINTS = {key: hint for keys, hint in _HINTS.items() for key in keys.split()}
