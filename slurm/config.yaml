# snakemake --cores 2 --profile slurm
# Each job's GPUs, memory and time are estimated from the model and the data. See docs/clusters.md.
executor: slurm
jobs: 50

# A job that hit its time limit or lost its node resumes from its last checkpoint, with more time and memory.
# A preempted job is always submitted again.
retries: 2
keep-going: true
latency-wait: 60

# The number of models that are evaluated in one allocation, if each takes only minutes.
group-components: { scoring: 8 }

# Unlike sacct, squeue also works on clusters without accounting.
slurm-status-command: squeue
slurm-init-seconds-before-status-checks: 10
seconds-between-status-checks: 10

# For every job:
# default-resources:
#   slurm_account: my-account
#   slurm_partition: cpu

# For every GPU job, set `resources.gpu_partition` and `resources.gpu_model` in the workflow's config. For one rule:
# set-resources:
#   probe: { gpu: 4, gpu_model: a100, slurm_partition: gpu, mem_mb: 64000, runtime: 240 }
