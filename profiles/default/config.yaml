# Snakemake reads this profile on every run. Results are committed atomically, so rerunning an incomplete job is safe.
rerun-incomplete: true
# The greedy scheduler starts and schedules faster than the default ILP solver.
scheduler: greedy
# Lets `snakemake check` run without --cores, which overrides this value.
cores: all
# Omits software-env, so that a version change in the conda environment does not rerun every job.
rerun-triggers: [mtime, params, input, code]
