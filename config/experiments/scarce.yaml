# The paper's scarce-data experiment: two tasks use about 10% of their rows, and two use all of them.
# Pass this file to --configfile after config/paper.yaml.
output: results/scarce
tasks:
  - name: gsm8k
    train: { hub: openai/gsm8k, config: main, split: train }
    test: { hub: openai/gsm8k, config: main, split: test }
    metric: final_number
    max_examples: 750
  - { name: codealpaca, train: { hub: sahil2801/CodeAlpaca-20k }, metric: codebleu, max_examples: 2000 }
  - { name: alpaca, train: { hub: tatsu-lab/alpaca }, metric: rouge_l }
  - { name: ultrachat, train: { hub: HuggingFaceH4/ultrachat_200k, split: train_sft }, metric: rouge_l }
baselines: [mixed, mixed_balanced]
