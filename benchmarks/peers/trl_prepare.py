"""Times TRL's tokenization of a JSON Lines file. Imports and model loading are not timed."""

import json
import sys
import tempfile
import time
from pathlib import Path

from datasets import load_dataset
from transformers import AutoModelForCausalLM
from trl import SFTConfig, SFTTrainer

request, answer = json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2])
model = AutoModelForCausalLM.from_pretrained(request["model"])
with tempfile.TemporaryDirectory() as empty:
    started = time.monotonic()
    rows = load_dataset("json", data_files=request["file"], split="train", cache_dir=empty)
    SFTTrainer(model, SFTConfig(empty, use_cpu=True, dataset_num_proc=request["processes"]), train_dataset=rows)
    answer.write_text(json.dumps({"work_seconds": time.monotonic() - started}))
