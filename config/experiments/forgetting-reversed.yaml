# Reverses the task order of forgetting.yaml. Pass it to --configfile after that file.
# It reuses that run's probes and replaces its report, so copy the report first.
cluster: { order: [alpaca, gsm8k] }
baseline: { stages: [[alpaca], [gsm8k]] }
