"""Tables of scores from the answers that scores.py keeps, as `<model>/<seed>/*.parquet` under a suite's directory."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import groupby
from operator import itemgetter
from pathlib import Path

import numpy as np

from cpift.evaluation.intervals import (
    BootstrapSamples,
    WeightedScores,
    compute_confidence_interval,
    draw_bootstrap_samples,
)
from cpift.evaluation.metrics.text import load_metric
from cpift.evaluation.scoring import compute_token_loss, token_accuracy
from cpift.utils.parquet import read_rows


class ScoreTable:
    def __init__(self, directory: Path, metrics: Mapping[str, str], split: str) -> None:
        self._directory, self._metrics, self._split = directory, metrics, split
        self._resamples_of_seed = cache(self._bootstrap_tasks)

    def list_seeds(self, model: str) -> list[int]:
        return sorted({int(path.parent.name) for path in (self._directory / model).glob("*/*.parquet")})

    def _iter_task_scores(self, model: str, seed: int, loss: bool) -> Iterator[tuple[str, WeightedScores]]:
        for path in (self._directory / model / str(seed)).iterdir():
            for task, rows in groupby((r for r in read_rows(path) if r["split"] == self._split), itemgetter("task")):
                name = "loss" if loss else self._metrics[task]
                if name in ("loss", "token_accuracy"):
                    yield task, (compute_token_loss if loss else token_accuracy)(list(rows))
                else:
                    scores = np.array([load_metric(name)(row["prediction"], row["reference"]) for row in rows])
                    yield task, WeightedScores(scores, np.ones(len(scores)))

    def _bootstrap_tasks(self, model: str, seed: int, loss: bool) -> list[BootstrapSamples]:
        scores = dict(self._iter_task_scores(model, seed, loss))
        return [
            draw_bootstrap_samples([scores[task]], np.arange(len(scores[task].weights)), task)[0]
            for task in self._metrics
        ]

    def _get_scores(self, model: str, seeds: Sequence[int], loss: bool = False) -> np.ndarray:
        """Return the scores as a [seeds, tasks] array."""
        return np.array([[task.value for task in self._resamples_of_seed(model, seed, loss)] for seed in seeds])

    def _average_over_seeds(self, model: str, seeds: Sequence[int], loss: bool) -> list[BootstrapSamples]:
        """Return each task's bootstrap samples, averaged over `seeds`, which share the same resampling weights."""
        tasks = zip(*(self._resamples_of_seed(model, seed, loss) for seed in seeds), strict=True)
        return [BootstrapSamples(*(np.mean(field, axis=0) for field in zip(*task, strict=True))) for task in tasks]

    def format_row(self, model: str) -> str:
        scores, losses = (self._get_scores(model, self.list_seeds(model), loss) for loss in (False, True))
        tasks, seeds = (" ".join(f"{100 * value:.1f}" for value in scores.mean(axis)) for axis in (0, 1))
        return f"{model:17} {100 * scores.mean():.1f}  tasks {tasks}  loss {losses.mean():.3f}  seeds {seeds}"

    def format_difference(self, model: str, versus: str) -> str:
        """Format the paired difference between `model` and `versus`, over the seeds that both have."""
        seeds = sorted(set(self.list_seeds(model)) & set(self.list_seeds(versus)))
        if not seeds:
            return f"{model} and {versus} share no seed"
        score, loss = (
            compute_confidence_interval(
                list(
                    map(
                        BootstrapSamples.subtract_paired,
                        *(self._average_over_seeds(m, seeds, kind) for m in (model, versus)),
                        strict=True,
                    )
                )
            )
            for kind in (False, True)
        )
        by_seed = (self._get_scores(model, seeds) - self._get_scores(versus, seeds)).mean(1)
        return (
            f"{model} - {versus}: "
            + "{:+.1f} ({:+.1f} to {:+.1f})".format(*100 * np.array(score))
            + "  loss {:+.3f} ({:+.3f} to {:+.3f})".format(*loss)
            + f"  seeds {' '.join(f'{100 * value:+.1f}' for value in by_seed)}"
        )
