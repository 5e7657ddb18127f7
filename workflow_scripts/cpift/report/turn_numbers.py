"""Gives each scored turn one number, by which the report matches the predictions of different models."""

import pandas as pd


def number_turns(predictions: pd.DataFrame) -> pd.DataFrame:
    """Return `predictions` with `example` numbering the scored turns of each task and split, which all models share."""
    return predictions.assign(example=predictions.groupby(["model", "task", "split"]).cumcount())
