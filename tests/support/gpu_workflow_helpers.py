"""Builders and fixtures shared by test_gpu_workflow.py and other test modules."""

CONSOLIDATION = {"fraction": 1, "keep_stages": True, "keep_best": False, "weight_decay": 0.1, "save_every_steps": 4}
STAGES = {"cluster": {"threshold": 1, "order": ["copy", "parity"]}, "consolidation": CONSOLIDATION}
