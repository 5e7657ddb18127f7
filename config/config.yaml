# The demo: a chat model learns four small generated tasks, and can still chat afterwards.
# This file is ignored when you pass --configfile. cpift's config/README.md documents every key.
model: HuggingFaceTB/SmolLM2-135M-Instruct # a Hugging Face Hub id or a local directory
output: demo-results # the output directory; the default is `results`

tasks:
  - { name: dates, train: { demo: dates, rows: 200 }, holdout: 0.15, max_examples: 112 }
  - { name: deadlines, train: { demo: deadlines, rows: 200 }, holdout: 0.15, max_examples: 112 }
  - { name: contacts, train: { demo: contacts, rows: 200 }, holdout: 0.15, max_examples: 112 }
  - { name: tickets, train: { demo: tickets, rows: 200 }, holdout: 0.15, max_examples: 112 }
  # To use your data, replace the tasks above with entries like this. Only `name` and `train` are required.
  # - name: math
  #   train: data/math.jsonl    # a file, directory or glob, or {hub: ID, split: NAME}
  #   test: data/test.jsonl     # if omitted, split from `train`; the same goes for `validation`
  #   prompt: "{problem}"       # not needed for chat, Alpaca or question/answer records
  #   completion: "{solution}"
  #   metric: final_number      # or exact_match, choice, f1, rouge_l, codebleu, judge

# train: { learning_rate: auto, epochs: 1, batch_size: 16, max_length: auto }
# lora: { rank: 16 } # train adapters, which fits a 7B model on one GPU
# backbone: { kind: base } # fine-tune on each task independently, so that changing a task retrains only that task

# These three lines shorten the demo. Remove them for real runs.
retention: { examples: 64, max_new_tokens: 64 }
fusion: { examples: 24 }
evaluation: { max_validation_examples: 12 }

# Models to compare with: `mixed` is ordinary training at the same cost.
baselines: [mixed]
