"""Public benchmarks. `harness` and `results` import lm-evaluation-harness, which is an optional dependency."""
