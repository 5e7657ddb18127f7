"""Download and validation of the base model and of users' checkpoints."""
