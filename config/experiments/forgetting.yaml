# The paper's forgetting experiment: train on task A, then on task B. `backbone` freezes A's core, and
# `manual_stages` does not. The report's "Forgetting by stage" shows the effect on A.
# Pass this file after the paper's config:
#   snakemake --cores 2 --profile slurm --configfile config/paper.yaml config/experiments/forgetting.yaml
# To train on B first, also append config/experiments/forgetting-reversed.yaml.
output: results/forgetting
tasks:
  - name: gsm8k
    train: { hub: openai/gsm8k, config: main, split: train }
    test: { hub: openai/gsm8k, config: main, split: test }
    metric: final_number
  - name: alpaca
    train: { hub: tatsu-lab/alpaca }
    metric: rouge_l
cluster: { threshold: 1, order: [gsm8k, alpaca] }
baseline: { stages: [[gsm8k], [alpaca]] }
baselines: [manual_stages]
