"""Trains with TRL on the given tokens at the given rates, and records each step."""

import json
import sys
import time
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl import SFTConfig, SFTTrainer

request, answer = json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2])
steps = []
# cuDNN's attention plans anew for each shape, which would slow batches of varying length.
torch.backends.cuda.enable_cudnn_sdp(False)


class StepRecorder(TrainerCallback):
    def on_log(self, args, state, control, logs, **_):
        if "loss" in logs:
            steps.append({"loss": logs["loss"], "tokens": logs["num_tokens"], "clock": time.monotonic()})


config = SFTConfig(
    str(answer.parent / "trl"),
    use_cpu=not torch.cuda.is_available(),
    num_train_epochs=1,
    learning_rate=1.0,
    logging_steps=1,
    save_strategy="no",
    **request["options"],
)
rows, adapter = Dataset.from_list(request["rows"]), request.get("lora") and LoraConfig(**request["lora"])
trainer = SFTTrainer(request["model"], config, train_dataset=rows, callbacks=[StepRecorder()], peft_config=adapter)
trainer.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(trainer.create_optimizer(), [*request["rates"], 0].__getitem__)
trainer.train()
if request.get("saves", True):
    trainer.save_model()
answer.write_text(json.dumps({"steps": steps}))
