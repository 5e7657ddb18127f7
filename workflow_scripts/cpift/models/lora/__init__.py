"""LoRA training, and export of PEFT adapters."""
