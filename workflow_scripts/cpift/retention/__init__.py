"""The base model's samples, on which fusion and consolidation preserve its behavior and drift is measured."""
