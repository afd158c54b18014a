"""The time of one run, by its shape and thread count."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class Sample(NamedTuple):
    threads: int
    rows: int
    width: int
    time_ms: float


@dataclass(frozen=True)
class CostModel:
    """time_ms = a + b * rows * width + c * rows * width**2, with one (a, b, c) for each thread count.

    `a` is mostly the reading of the weights, which merging shares out; `c` is attention.
    """

    coefficients: dict[int, tuple[float, float, float]]

    def time_ms(self, threads: int, rows: int, width: int) -> float:
        fixed, linear, quadratic = self.coefficients[threads]
        return fixed + rows * width * (linear + quadratic * width)

    def fastest_threads(self, rows: int, width: int) -> int:
        return min(self.coefficients, key=lambda threads: self.time_ms(threads, rows, width))

    def row_ms(self, width: int) -> float:
        """What one more row costs on one thread."""
        _, linear, quadratic = self.coefficients[1]
        return width * (linear + quadratic * width)

    @property
    def fixed_ms(self) -> float:
        return self.coefficients[1][0]

    @classmethod
    def fit(cls, samples: Sequence[Sample]) -> "CostModel":
        """Least squares on the relative error, with no coefficient below zero."""
        from scipy.optimize import nnls

        coefficients = {}
        for threads in sorted({sample.threads for sample in samples}):
            _, rows, width, time_ms = np.array([s for s in samples if s.threads == threads], float).T
            # A term that the samples cannot tell from the linear one is left out.
            sizes_differ = (rows * width).max() >= 1.5 * (rows * width).min()
            widths_differ = len(set(width)) > 2 and width.max() >= 2 * width.min()
            terms = np.stack(
                [np.full_like(rows, sizes_differ), rows * width, rows * width**2 * widths_differ], 1
            )
            terms /= time_ms[:, None]
            norms = np.maximum(np.linalg.norm(terms, axis=0), 1e-300)
            fixed, linear, quadratic = nnls(terms / norms, np.ones(len(rows)))[0] / norms
            coefficients[threads] = (float(fixed), max(float(linear), 1e-12), float(quadratic))
        return cls(coefficients)


def thread_ladder(cores: int) -> list[int]:
    """The thread counts that `auto` chooses from. Few, so that few sessions are needed."""
    return sorted({*(2**power for power in range(cores.bit_length())), cores})
