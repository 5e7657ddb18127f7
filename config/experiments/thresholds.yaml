# The paper's sweep of the cluster threshold.
# Pass this file to --configfile after config/paper.yaml, whose probes and cores it reuses.
cluster: { threshold: [0, 0.05, 0.1, 0.2, 0.3, 0.5] }
