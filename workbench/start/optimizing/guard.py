"""Whether a candidate in lower precision keeps the user's metric."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from workbench.core.errors import WorkbenchError, first_line
from workbench.models.layout import arrays_in, as_array
from workbench.start.optimizing.subject import Batch, rows_of

Metric = Callable[[Any, Any], float]
_RESAMPLES = 2000


class Drop(NamedTuple):
    """What the metric loses, with a 95% interval from a paired bootstrap."""

    drop: float
    drop_low: float
    drop_high: float
    expected_drop: float = math.nan


def drop_of(outputs: list[Any], exact: list[Any], batches: list[Batch], metric: Metric | None) -> Drop:
    """The default is top-1 accuracy on the first output, or without labels its agreement with the original.

    On a few hundred rows, luck moves accuracy by over a point. So with labels the drop is also estimated
    without them, as the probability that the original gives its own answer less that it gives the new one.
    """
    if metric:
        lost = [
            _score(metric, before, before, batch) - _score(metric, after, before, batch)
            for after, before, batch in zip(outputs, exact, batches, strict=True)
        ]
        return _with_interval(np.array(lost), np.array([rows_of(batch.call) or 1 for batch in batches]))
    lost, expected = [], []
    for after, before, batch in zip(outputs, exact, batches, strict=True):
        new, old = (_scores_by_row(each) for each in (after, before))
        truth = old.argmax(1) if batch.labels is None else _labels(batch.labels, len(old))
        known = truth >= 0
        answers = np.where(np.isfinite(new).all(1), new.argmax(1), old.argmin(1))
        lost += list(((old.argmax(1) == truth).astype(float) - (answers == truth))[known])
        chances = _probabilities(old)
        expected += list((chances.max(1) - chances[np.arange(len(old)), answers])[known])
    if not lost:
        raise WorkbenchError("validation has no row with a label of 0 or more.")
    drop = _with_interval(np.array(lost), np.ones(len(lost)))
    return drop if batches[0].labels is None else drop._replace(expected_drop=float(np.mean(expected)))


def _score(metric: Metric, output: Any, exact: Any, batch: Batch) -> float:
    try:
        return float(metric(output, exact if batch.labels is None else batch.labels))
    except Exception as error:  # the user's function may raise anything
        raise WorkbenchError(
            f"metric(outputs, labels) raised {type(error).__name__}: {first_line(error)}"
        ) from error


def _scores_by_row(output: Any) -> np.ndarray:
    scores = arrays_in(output)[0]
    if scores.ndim not in (2, 3) or scores.shape[-1] < 2:
        raise WorkbenchError(
            f"The first output, of shape {scores.shape}, holds no classes' scores; pass metric."
        )
    return scores.reshape(-1, scores.shape[-1])


def _labels(given: Any, rows: int) -> np.ndarray:
    labels = np.asarray(as_array(given)).reshape(-1)
    if labels.dtype.kind not in "iub" or len(labels) != rows:
        raise WorkbenchError(
            f"Top-1 accuracy needs a class's number for each of a batch's {rows} rows, not {len(labels)} "
            f"of {labels.dtype}; or pass metric."
        )
    return labels


def _probabilities(scores: np.ndarray) -> np.ndarray:
    if scores.min() >= 0 and np.allclose(scores.sum(1), 1, atol=1e-3):
        return scores
    weights = np.exp(scores - scores.max(1, keepdims=True))
    return weights / weights.sum(1, keepdims=True)


def _with_interval(lost: np.ndarray, weights: np.ndarray) -> Drop:
    rng = np.random.default_rng(0)
    draws = (rng.integers(0, len(lost), len(lost)) for _ in range(_RESAMPLES))
    means = [np.average(lost[draw], weights=weights[draw]) for draw in draws]
    low, high = np.percentile(means, [2.5, 97.5]) if len(lost) > 1 else (math.nan, math.nan)
    return Drop(float(np.average(lost, weights=weights)), float(low), float(high))
