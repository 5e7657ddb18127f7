"""Import, load, run and save transformers models."""
