"""Greedy answers from lm-evaluation-harness's Hugging Face backend."""

import json
import sys
from pathlib import Path

import torch
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

request, answer = json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2])
device = "cuda" if torch.cuda.is_available() else "cpu"
model = HFLM(request["model"], dtype=request["dtype"], batch_size=request["batch_size"], device=device)
options = {"until": [], "max_gen_toks": request["limit"], "do_sample": False}
asked = [Instance("generate_until", {}, (prompt, options), index) for index, prompt in enumerate(request["prompts"])]
answer.write_text(json.dumps({"answers": [text.strip() for text in model.generate_until(asked)]}))
