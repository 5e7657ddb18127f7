# The CPI-FT paper's five tasks and recipe, as interpreted in docs/method.md.
#   snakemake --cores 2 --profile slurm --configfile config/paper.yaml
# Needs the `codebleu` extra. CodeAlpaca, LogiQA and Alpaca are licensed for non-commercial use only.
model: mistralai/Mistral-7B-v0.1
output: results/paper

tasks:
  - name: gsm8k
    train: { hub: openai/gsm8k, config: main, split: train }
    test: { hub: openai/gsm8k, config: main, split: test }
    metric: final_number
  - name: codealpaca
    train: { hub: sahil2801/CodeAlpaca-20k }
    metric: codebleu
  - name: logiqa
    train: { hub: lucasmccabe/logiqa, revision: refs/convert/parquet, split: train }
    validation: { hub: lucasmccabe/logiqa, revision: refs/convert/parquet, split: validation }
    test: { hub: lucasmccabe/logiqa, revision: refs/convert/parquet, split: test }
    prompt: "{context}\n{query}\n{options}"
    choices: { options: options, answer: correct_option }
    metric: choice
  # The paper scores the next two tasks with an LLM judge. To do the same, set `metric: judge` and `evaluation.judge`.
  - name: alpaca
    train: { hub: tatsu-lab/alpaca }
    metric: rouge_l
  - name: ultrachat
    train: { hub: HuggingFaceH4/ultrachat_200k, split: train_sft }
    test: { hub: HuggingFaceH4/ultrachat_200k, split: test_sft }
    metric: rouge_l

train: { batch_size: 64, max_length: 2048 }
backbone: { kind: staged }
core: { percent: 1 }
cluster: { threshold: 0.1 }
fusion: { omega: 0.5 }
consolidation: { data: cluster, keep_best: false }
evaluation: { max_new_tokens: 512 }
baselines: [mixed, random_stages]
