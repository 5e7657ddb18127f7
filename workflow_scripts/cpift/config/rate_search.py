"""Which searches determine each phase's learning rate, and the rates that their trials use.

A search is named after the task that it trains on, or MIXTURE_SEARCH if it trains on all tasks together.
"""

from cpift.config.phase_defaults import Phase
from cpift.config.schema import Config
from cpift.config.section import as_list

MIXTURE_SEARCH = "_mixture"  # cannot collide with a task name, which starts with a letter or a digit
# The learning rates of the trials of `learning_rate: auto`, relative to `estimate_learning_rate`.
TRIAL_RATE_FACTORS = 1 / 8, 8**-0.5, 1.0, 8**0.5
TRIAL_FRACTION = 0.05  # of the rows of the training that the search is for
_LORA_RATE_FACTOR = 10


def estimate_learning_rate(parameter_count: int, uses_lora: bool) -> float:
    """Return the center of the search: 3e-4 up to 135M parameters, then a power law to about 2e-5 at 7B."""
    rate: float = 3e-4 * min(1, 135e6 / parameter_count) ** 0.7
    return rate * (_LORA_RATE_FACTOR if uses_lora else 1)


def get_swept_rates(config: Config) -> list[float]:
    """Return the rates that `train.learning_rate` lists, or [] if it is not a list."""
    rates = config.train.learning_rate
    return as_list(rates) if isinstance(rates, tuple) else []


def count_trials(config: Config) -> int:
    return len(get_swept_rates(config) or TRIAL_RATE_FACTORS)


def list_searches(config: Config, phase: Phase, task: str | None = None) -> list[str]:
    """Return the searches whose geometric mean is the rate of `phase`, or of the probe of `task`.

    Return [] if the config sets a number, or if consolidation is the only training and is too short for trials.
    """
    if config.get_hyperparameters(phase, task).learning_rate != "auto":
        return []
    if phase in ("backbone", "baseline") or config.backbone_kind == "mixed":
        return [MIXTURE_SEARCH]
    if task:
        return [task]
    trained_tasks = [name for name in config.probe_task_names if not config.get_task(name).checkpoint]
    searches = [search for name in trained_tasks for search in list_searches(config, "probe", name)]
    return searches or ([MIXTURE_SEARCH] if get_swept_rates(config) else [])


def list_searched_tasks(config: Config, search: str) -> list[str]:
    """Return the tasks that the trials of `search` train on."""
    return (config.probe_task_names or config.train_task_names) if search == MIXTURE_SEARCH else [search]
