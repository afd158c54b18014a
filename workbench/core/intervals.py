"""The interval of a mean over a few seeds or problems."""

import pandas as pd
from scipy import stats


def mean_with_interval(values: pd.Series) -> tuple[float, float, float]:
    """The mean, and the ends of Student's 95% interval, which are NaN for a single value."""
    mean, margin = values.mean(), stats.t.ppf(0.975, len(values) - 1) * values.sem()
    return mean, mean - margin, mean + margin
