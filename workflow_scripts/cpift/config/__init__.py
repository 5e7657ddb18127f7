"""The schema of the user's config, each job's view of it, and the registries of metrics, methods and baselines.

Nothing in this package imports a large library.
"""

from cpift.config.loader import parse_config
from cpift.config.schema import Config, Judge
from cpift.config.tasks import SPLITS, Choices, DemoSource, HubSource, Task, TaskData

__all__ = ["SPLITS", "Choices", "Config", "DemoSource", "HubSource", "Judge", "Task", "TaskData", "parse_config"]
