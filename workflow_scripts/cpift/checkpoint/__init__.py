"""Block-wise reading and writing of checkpoints. Imports neither transformers nor torch."""
