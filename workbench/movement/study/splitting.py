"""The tables of neuron partitioning."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import util
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn
from torch.nn.utils import prune

from workbench.core.agreement import relative_error, snapshot
from workbench.core.checks import as_annotated, number
from workbench.core.progress import progress
from workbench.core.rivals import OK
from workbench.core.threads import torch_threads
from workbench.core.timing import compare
from workbench.movement import partition
from workbench.movement.partitioning import hypergraph, oracles
from workbench.movement.partitioning.split_model import SplitModel
from workbench.movement.study.rival_rows import Row, rows_of, table_of, without_partial_results
from workbench.movement.study.setup import FINE_TUNING_SEED_OFFSET, OURS, UNSPLIT, Setup
from workbench.ranks.dtensor import TensorParallel

KEEP, HEADLINE_RANKS = 0.08, 4
LEARNING_RATE = 5e-3  # for dense and pruned models alike
ALL_GATHER, SPARSE = "all-gather", "MLP, 90% of weights pruned"
DTENSOR = {"DTensor, column then row": "column", "DTensor, row then column": "row"}


def pruned_name(keep: float, method: str = "assigned") -> str:
    """The name of a method's row when it prunes."""
    return f"{method}, {number('keep', keep, 0, 1):.0%} of remote groups"


@dataclass(frozen=True)
class Trained:
    """Pruning starts from `start` and fine-tunes. So that this gives it no lead, `dense` is tuned as long."""

    name: str
    seed: int
    start: nn.Module
    dense: nn.Module


def _tuned(setup: Setup, model: nn.Module, seed: int, **options: Any) -> SplitModel:
    options |= {"steps": setup.scale.fit_steps, "learning_rate": LEARNING_RATE, "seed": seed}
    return partition(model, setup.digits.inputs, setup.digits.labels, **options).eval()


@as_annotated
def train(setup: Setup) -> list[Trained]:
    """An MLP for each seed, and for the first a CNN and a sparse MLP."""
    models = [("MLP", seed, setup.mlp([setup.scale.width] * 3, seed)) for seed in setup.seeds]
    found = []
    for name, seed, model in progress(
        [*models, ("CNN", setup.first_seed, setup.cnn(setup.first_seed))], "training"
    ):
        start = _tuned(setup, model, seed, ranks=1).unsplit()
        found.append(
            Trained(
                name, seed, start, _tuned(setup, start, seed + FINE_TUNING_SEED_OFFSET, ranks=1).unsplit()
            )
        )
    sparse = copy.deepcopy(found[0].start)
    for layer in sparse[::2]:  # type: ignore[index]
        prune.l1_unstructured(layer, "weight", 0.9)
    sparse = _tuned(setup, sparse, setup.first_seed + FINE_TUNING_SEED_OFFSET, ranks=1).unsplit()
    return [*found, Trained(SPARSE, setup.first_seed, sparse, sparse)]


@as_annotated
def checked(split: SplitModel, inputs: torch.Tensor) -> dict[str, float]:
    """One pass forward and backward on the ranks, against the unsplit model."""
    whole = split.unsplit()
    outputs = split(inputs), whole(inputs)
    for output in outputs:
        output.square().mean().backward()
    pairs: list[Any] = [
        (name, ours.grad, theirs.grad)
        for (name, ours), theirs in zip(split.named_parameters(), whole.parameters(), strict=True)
        if theirs.grad is not None
    ]
    ours = torch.cat([one.flatten() for _, one, _ in pairs])
    theirs = torch.cat(
        [(one * split.masks.get(name.removesuffix(".weight"), 1)).flatten() for name, _, one in pairs]
    )
    split.zero_grad()
    return {
        "values_per_sample": split.values_per_sample,
        "input_values": split.by_layer.values_per_sample[0],
        "imbalance": split.imbalance,
        **split.moved["forward"],
        **{f"backward_{name}": count for name, count in split.moved["backward"].items()},
        "output_error": relative_error(*map(snapshot, outputs)),
        "gradient_error": relative_error(snapshot(ours), snapshot(theirs)),
    }


def _cases(setup: Setup, model: Trained, count: int) -> list[tuple[str, float]]:
    """Methods, and the share that each keeps. A rival gets every case that "assigned" gets."""
    compared = ["assigned", *setup.partition_rivals]
    if model.name == SPARSE:
        return [(method, 1) for method in (ALL_GATHER, "random", *compared)]
    is_headline, keeps = count == HEADLINE_RANKS, []
    if is_headline and model.seed == setup.first_seed:
        keeps = [keep for keep in setup.scale.further_keeps if model.name == "MLP" or keep > KEEP]
    return [
        (ALL_GATHER, 1),
        *((method, KEEP) for method in compared + ["random"] * is_headline),
        *((method, keep) for keep in keeps for method in compared),
    ]


def _rows(setup: Setup, model: Trained, count: int, kept: dict[tuple[int, str], SplitModel]) -> Iterator[Row]:
    digits, case = setup.digits, {"model": model.name, "ranks": count}

    def split_by(name: str, method: str, keep: float) -> Iterator[Row]:
        options: Any = {"ranks": setup.ranks(count), "method": setup.partition_rivals.get(method, method)}
        if keep == 1:
            split = partition(model.dense, digits.inputs, seed=model.seed, **options).eval()
        else:
            split = _tuned(setup, model.start, model.seed + FINE_TUNING_SEED_OFFSET, keep=keep, **options)
        with split:
            yield {"accuracy": digits.accuracy(split), **checked(split, digits.test_inputs[:256])}
        if model.name == "MLP":
            kept.setdefault((count, name), split)

    def by_dtensor(first: str) -> Iterator[Row]:
        dtensor, batch = TensorParallel(model.dense, setup.ranks(count), first), digits.test_inputs[:256]
        accuracy = digits.accuracy(dtensor)
        with torch.no_grad():
            error = relative_error(snapshot(dtensor(batch)), snapshot(model.dense(batch)))
        dtensor.close()
        yield {
            "accuracy": accuracy,
            "values_per_sample": dtensor.values_per_sample,
            "input_values": dtensor.input_values,
            **dtensor.moved["forward"],
            "output_error": error,
        }

    for method, keep in _cases(setup, model, count):
        name, is_rival = method if keep == 1 else pruned_name(keep, method), method in setup.partition_rivals
        yield from rows_of(case | {"method": name}, is_rival, partial(split_by, name, method, keep))
    for name, first in DTENSOR.items() if model.name == "MLP" else ():
        yield from rows_of(case | {"method": name}, False, partial(by_dtensor, first))


@as_annotated
def partitions(
    setup: Setup, models: Sequence[Trained]
) -> tuple[pd.DataFrame, dict[tuple[int, str], SplitModel]]:
    """Every model, number of ranks and method, run on real ranks; and the first seed's split MLPs."""
    kept: dict[tuple[int, str], SplitModel] = {}
    cases = [
        (model, count)
        for model in models
        for count in setup.scale.rank_counts
        if model.name != "CNN" or count == HEADLINE_RANKS
    ]
    keys = ["model", "ranks", "method"]
    rows = table_of(row for case in progress(cases, "partitioning") for row in _rows(setup, *case, kept))
    rows = without_partial_results(rows, keys)
    for failed in rows[(rows.model == "MLP") & (rows.status != OK)].itertuples():
        kept.pop((failed.ranks, failed.method), None)
    groups = rows.groupby(keys, sort=False)
    table = (
        groups[list(rows.columns.drop([*keys, "is_rival", "status"]))]
        .mean()
        .assign(
            seeds=groups.accuracy.count(),
            **{name: groups[name].max() for name in ("imbalance", "output_error", "gradient_error")},
            **{name: groups[name].first() for name in ("is_rival", "status")},
        )
        .reset_index()
    )
    baseline = (
        table[table.method == ALL_GATHER]
        .set_index(["model", "ranks"])
        .reindex(pd.MultiIndex.from_frame(table[["model", "ranks"]]))
    )
    table.insert(3, "times_less", baseline.predicted_bytes.to_numpy() / table.predicted_bytes)
    first_seed = (
        rows[rows.method == ALL_GATHER]
        .groupby(["model", "ranks"])
        .accuracy.first()
        .reindex(baseline.index)
        .to_numpy()
    )
    table.insert(
        5,
        "points_lost",
        np.where(table.seeds == baseline.seeds.to_numpy(), baseline.accuracy, first_seed) - table.accuracy,
    )
    return table.assign(data=setup.digits.name, kind="measured"), kept


@as_annotated
def traffic(splits: Mapping[tuple[int, str], SplitModel]) -> dict[str, pd.DataFrame]:
    """The MLP's traffic from rank to rank under all-gather, and under each method that tries to lower it."""
    return {
        name: split.traffic
        for (count, name), split in splits.items()
        if count == HEADLINE_RANKS
        and (name == ALL_GATHER or name.endswith(pruned_name(KEEP, "")))
        and name != pruned_name(KEEP, "random")
    }


@as_annotated
@torch.no_grad()
def times(
    setup: Setup, models: Sequence[Trained], splits: Mapping[tuple[int, str], SplitModel]
) -> pd.DataFrame:
    """A forward pass of the test digits on two ranks, from the host's inputs to the host's outputs."""
    dense, inputs = models[0].dense, setup.digits.test_inputs
    ours: dict[str, Any] = {method: split for (count, method), split in splits.items() if count == 2}
    dtensors: dict[str, Any] = {
        method: TensorParallel(dense, setup.ranks(2), first) for method, first in DTENSOR.items()
    }
    calls = {name: partial(one, inputs) for name, one in {**ours, **dtensors, UNSPLIT: dense}.items()}
    rivals = [pruned_name(KEEP, name) for name in setup.partition_rivals]
    try:
        with torch_threads(1):
            table = compare(calls, rounds=setup.scale.rounds, check=False, may_fail=rivals)
    finally:
        for one in (*ours.values(), *dtensors.values()):
            one.close()
    table = table.assign(is_rival=table.name.isin(rivals), status=table.get("status", OK))
    timing = ["median_ms", "speedup", "low", "high", "verdict", "rounds"]
    return table[["name", *timing, "is_rival", "status", "kind", "samples_ms"]]


@as_annotated
def assignments(setup: Setup, models: Sequence[Trained]) -> pd.DataFrame:
    """Each assignment beside Mt-KaHyPar's on the sparse MLP, and beside the optimum on tiny networks."""
    rows: list[Row] = []

    def add(case: Row, name: str, values: int, imbalance: float) -> None:
        found = {"values_per_sample": values, "imbalance": imbalance}
        rows.extend(rows_of(case | {"assignment": name}, False, lambda: [found]))

    def add_methods(case: Row, model: nn.Module, **options: Any) -> SplitModel:
        def costs(method: Any) -> Iterator[Row]:
            split = partition(model, ranks=case["ranks"], method=method, **options)
            yield {"values_per_sample": split.values_per_sample, "imbalance": split.imbalance}

        ours = partition(model, ranks=case["ranks"], **options)
        add(case, OURS, ours.values_per_sample, ours.imbalance)
        for name, method in setup.partition_rivals.items():
            rows.extend(rows_of(case | {"assignment": name}, True, partial(costs, method)))
        return ours

    case = {"model": SPARSE, "ranks": HEADLINE_RANKS}
    split = add_methods(case, models[-1].dense, seed=setup.first_seed)
    if util.find_spec("mtkahypar"):
        wirings, owners = split.wirings, split.cut.owners
        counted = oracles.mtkahypar_volume(wirings, owners, HEADLINE_RANKS)
        add(case, "ours, counted by Mt-KaHyPar", counted, split.imbalance)
        theirs = oracles.mtkahypar_owners(wirings, [len(one) for one in owners], HEADLINE_RANKS, 1.05)
        add(
            case,
            "Mt-KaHyPar, with one limit for all layers",
            hypergraph.values_per_sample(wirings, theirs, HEADLINE_RANKS),
            hypergraph.imbalance(wirings, theirs, HEADLINE_RANKS),
        )
    for seed in setup.seeds:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            tiny = nn.Sequential(
                *[prune.l1_unstructured(nn.Linear(8, width), "weight", 0.7) for width in (8, 8, 4)]
            )
        case = {"model": f"8-8-8-4, 70% pruned, seed {seed}", "ranks": 2}
        split = add_methods(case, tiny, imbalance=1.1, seed=seed)
        add(case, "optimum, by HiGHS", oracles.least_volume(split.wirings, [8, 8, 8, 4], 2, 1.1), np.nan)
    return table_of(rows).assign(kind="measured")
