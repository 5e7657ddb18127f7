"""Core Parameter Isolation Fine-Tuning as a Snakemake workflow."""
