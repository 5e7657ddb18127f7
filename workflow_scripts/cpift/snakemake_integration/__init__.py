"""The API that the rule files call. No other package imports Snakemake, and this package does not import torch."""
