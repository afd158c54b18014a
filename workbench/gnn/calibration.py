"""Profiling each primitive on generated inputs, and fitting the cost models."""

import math
import random
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import torch

from workbench.core.checks import number, whole_number
from workbench.core.progress import progress
from workbench.core.timing import compare
from workbench.gnn import generators
from workbench.gnn.cost_model import (
    CostModel,
    Forest,
    Work,
    analytic_ns,
    feature_vector,
    save_for_this_machine,
)
from workbench.gnn.graph_features import graph_features
from workbench.gnn.kernels import attention, dense, sparse, zero_skipping
from workbench.gnn.pattern import Loops, Pattern, build_pattern

_WIDTHS = (2, 7, 16, 32, 32, 48, 64, 128, 256, 256, 512, 1024)
_MOST_FLOATS = 2**25  # in one operand
_MOST_SAMPLE_MS = 25  # by the analytic model
_SLICES = 20
_FEWEST_SAMPLES = 4

Jobs = dict[Work, Callable[[], Any]]
Primitives = Callable[[Pattern, torch.Tensor, random.Random], Jobs]  # from a graph, and noise for operands


def calibrate(*, budget_s: float = 60.0, seed: int = 0) -> pd.DataFrame:
    """Fit this machine's cost models and cache them; optimized layers use them from their next call.

    Run it on an idle machine, with the number of torch threads that you will use.

    Args:
        budget_s: about how long to time the primitives on generated graphs.
        seed: for those graphs, their widths and the boosted trees.

    Returns:
        A row for each `primitive`: its number of `samples`, and the median relative error of the analytic
        and of the learned model (`analytic_error`, `learned_error`) on samples held out from fitting.

    Example:
        >>> from workbench import gnn
        >>> report = gnn.calibrate(budget_s=0.1)  # leave it at 60 for models that you will use
        >>> "spmm" in set(report.primitive)
        True
    """
    model, report = fit_cost_model(budget_s, seed)
    save_for_this_machine(model)
    return report


def fit_cost_model(
    budget_s: float, seed: int = 0, jobs_on: Primitives | None = None
) -> tuple[CostModel, pd.DataFrame]:
    """To our kernels, or to the primitives that `jobs_on` sets up."""
    budget_s = number("budget_s", budget_s, positive=True)
    seed = whole_number("seed", seed, most=2**32 - 1)
    samples = _profile(0.9 * budget_s, random.Random(seed), jobs_on or _our_jobs)
    forests, rows = {}, []
    for primitive in sorted({work.primitive for work, _ in samples}):
        inputs = np.array([feature_vector(work) for work, _ in samples if work.primitive == primitive])
        residuals = np.array([residual for work, residual in samples if work.primitive == primitive])
        held_out = np.arange(len(inputs)) % 4 == 0
        misses = residuals[held_out] - _fit(inputs[~held_out], residuals[~held_out], seed).predict(
            inputs[held_out]
        )
        forests[primitive] = _flattened(_fit(inputs, residuals, seed))
        rows.append(
            (primitive, len(inputs), _typical_error(residuals[held_out]), _typical_error(misses), "measured")
        )
    return CostModel(forests), pd.DataFrame(
        rows, columns=["primitive", "samples", "analytic_error", "learned_error", "kind"]
    )


def _typical_error(log_ratios: np.ndarray) -> float:
    return float(np.expm1(np.median(np.abs(log_ratios))))


def _fit(inputs: np.ndarray, residuals: np.ndarray, seed: int) -> Any:
    from sklearn.ensemble import GradientBoostingRegressor

    trees = min(100, 2 * len(inputs))
    return GradientBoostingRegressor(n_estimators=trees, min_samples_leaf=4, random_state=seed).fit(
        inputs, residuals
    )


def _flattened(regressor: Any) -> Forest:
    trees = [estimator.tree_ for estimator in regressor.estimators_[:, 0]]
    roots = np.cumsum([0, *(tree.node_count for tree in trees[:-1])])

    def children(side: str) -> np.ndarray:
        local = (np.where(getattr(t, side) < 0, np.arange(t.node_count), getattr(t, side)) for t in trees)
        return np.concatenate([nodes + root for nodes, root in zip(local, roots, strict=True)])

    return Forest(
        offset=float(regressor.init_.constant_.item()),
        depth=max(tree.max_depth for tree in trees),
        roots=roots,
        feature=np.concatenate([np.maximum(tree.feature, 0) for tree in trees]),
        threshold=np.concatenate([tree.threshold for tree in trees]),
        left=children("children_left"),
        right=children("children_right"),
        value=regressor.learning_rate * np.concatenate([tree.value.ravel() for tree in trees]),
    )


def _profile(budget_s: float, rng: random.Random, jobs_on: Primitives) -> list[tuple[Work, float]]:
    """Works with log(measured / analytic). Each sample's primitives are interleaved, as in a layer."""
    threads, start = torch.get_num_threads(), time.monotonic()
    samples: list[tuple[Work, float]] = []
    noise = torch.rand(2 * _MOST_FLOATS, dtype=torch.float32, generator=torch.Generator().manual_seed(0))
    for part in progress(range(_SLICES), "Calibrating"):
        while (
            time.monotonic() < start + budget_s * (part + 1) / _SLICES or len(samples) < 14 * _FEWEST_SAMPLES
        ):
            pattern = _random_pattern(rng, small=time.monotonic() > start + budget_s)
            for _ in range(2):
                jobs = jobs_on(pattern, noise, rng)
                times = compare(
                    {str(work): job for work, job in jobs.items()},
                    rounds=3,
                    warmup=0,
                    check=False,
                    min_sample_s=0,
                )
                for work, time_ms in zip(jobs, times.median_ms, strict=True):
                    samples.append((work, math.log(1e6 * time_ms / analytic_ns(work, threads))))
    return samples


def _random_pattern(rng: random.Random, small: bool) -> Pattern:
    nodes, seed = round(2 ** rng.uniform(9, 11 if small else 16.5)), rng.randrange(2**32)
    family = rng.random()
    if family < 0.1 and not small:
        edges, nodes = generators.mycielski(rng.randint(8, 12))
    elif family < 0.35:
        edges, nodes = generators.road(nodes, seed=seed)
    else:
        degree = min(round(2 ** rng.uniform(1, 7)), 1_000_000 // nodes)
        edges, nodes = generators.power_law(nodes, degree, seed=seed)
    return build_pattern(edges[1], edges[0], (nodes, nodes), rng.choice([Loops.KEEP, Loops.REPLACE]))


def _affordable(draw: Callable[[], Work]) -> Work:
    while True:
        work = draw()
        fits = work.rows * work.heads * max(work.width, work.depth) <= _MOST_FLOATS
        if fits and analytic_ns(work, 2) <= 1e6 * _MOST_SAMPLE_MS:
            return work


def _matrices(
    noise: torch.Tensor, first: tuple[int, int], second: tuple[int, int]
) -> tuple[torch.Tensor, ...]:
    return noise[: math.prod(first)].view(first), noise[_MOST_FLOATS:][: math.prod(second)].view(second)


def random_operands(pattern: Pattern, noise: torch.Tensor, rng: random.Random) -> tuple[tuple[Any, ...], ...]:
    """An SpMM with its features, and a GEMM with its two matrices."""
    rows, graph = pattern.shape[0], graph_features(pattern)
    gathering = _affordable(lambda: Work("spmm", rows, rng.choice(_WIDTHS), graph=graph))
    product = _affordable(lambda: Work("blas", rows, rng.choice(_WIDTHS), rng.choice(_WIDTHS)))
    x = noise[: rows * gathering.width].view(rows, -1)
    return (gathering, x), (product, *_matrices(noise, (rows, product.depth), (product.depth, product.width)))


def _our_jobs(pattern: Pattern, noise: torch.Tensor, rng: random.Random) -> Jobs:
    return _sparse_jobs(pattern, noise, rng) | _dense_jobs(pattern.shape[0], noise, rng)


def _sparse_jobs(pattern: Pattern, noise: torch.Tensor, rng: random.Random) -> Jobs:
    rows, graph = pattern.shape[0], graph_features(pattern)
    attending = _affordable(
        lambda: Work("attention", rows, rng.choice(_WIDTHS), 0, rng.choice([1, 1, 1, 4, 8]), graph)
    )
    work = attending._replace(primitive="spmm", heads=1)
    x, other = _matrices(noise, *[(rows, work.width)] * 2)
    wide, grad = _matrices(noise, *[(rows, attending.heads * work.width)] * 2)
    values, scale, scores = (
        noise[: pattern.entries],
        noise[:rows],
        noise[: 2 * rows * attending.heads].view(rows, -1),
    )
    coefficients = noise.new_empty(attending.heads, pattern.entries)
    attention.forward(pattern, scores, wide, False, 0.2, coefficients=coefficients)
    return {
        work: lambda: sparse.spmm(pattern, None, x, scale),
        work._replace(weighted=True): lambda: sparse.spmm(pattern, values, x),
        work._replace(gathers_scale=True): lambda: sparse.spmm(pattern, None, x, scale, scale),
        work._replace(primitive="entry dots"): lambda: sparse.entry_dots(pattern, x, other),
        work._replace(primitive="entry scaling", width=1): lambda: sparse.scale_entries(
            pattern, None, scale, scale
        ),
        Work("elementwise", rows, work.width): lambda: x + other,
        attending: lambda: attention.forward(pattern, scores, wide, False, 0.2),
        attending._replace(primitive="attention gradient"): lambda: attention.backward(
            pattern, scores, wide, False, 0.2, None, coefficients, grad, for_x=False
        ),
    }


def _dense_jobs(rows: int, noise: torch.Tensor, rng: random.Random) -> Jobs:
    work = _affordable(lambda: Work("tiled", rows, rng.choice(_WIDTHS), rng.choice(_WIDTHS)))
    x, grad = _matrices(noise, (rows, work.depth), (rows, work.width))
    weight = noise[: work.width * work.depth].view(work.width, work.depth).t()
    density = 2 ** rng.uniform(-8, -1)
    thin = torch.nn.functional.threshold(x, 1 - density, 0)
    nonzeros = zero_skipping.room_for_nonzeros(thin)
    zero_skipping.gemm(thin, weight, nonzeros=nonzeros)
    return {
        work: lambda: dense.gemm(x, weight),
        work._replace(primitive="tiled gradient"): lambda: dense.weight_gradient(x, grad),
        work._replace(primitive="blas"): lambda: x @ weight,
        work._replace(primitive="blas gradient"): lambda: grad.t() @ x,
        work._replace(primitive="skip zeros", density=density): lambda: zero_skipping.gemm(thin, weight),
        work._replace(primitive="skip zeros gradient", density=density): lambda: (
            zero_skipping.weight_gradient(thin, grad, None, nonzeros)
        ),
    }
