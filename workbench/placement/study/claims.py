"""The scorecard: our figures for the claims in published.csv, and this project's targets."""

import math
from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np
import pandas as pd

from workbench.core import scorecard as core
from workbench.core.checks import of_type
from workbench.core.claims import Ours, Rule, published_claims, target
from workbench.core.intervals import mean_with_interval
from workbench.placement.study.deployments import CHOSEN
from workbench.placement.study.networks import INCEPTION
from workbench.placement.study.paper import ALL, RECIPE
from workbench.placement.study.rows import (
    BEAM,
    BEAM_CONTROL,
    HSDAG,
    HSDAG_CONTROL,
    LABELS,
    OUR_NAMES,
    TIED,
    checked_table,
)
from workbench.placement.study.setup import Setup, check_setup
from workbench.placement.study.stepping import OURS

# What an independent prototype proved for Inception-V3 on two CPU threads.
_OPTIMA_MS = {"redmi": 485.98, "vivo_z3": 187.91, "oneplus5t": 137.44, "huawei_p40": 91.85}
_TABLES = ("runs", "graphs", "latency", "deployed", "agreement", "wide", "largest", "pipelines")
_OPTIONAL = ("searches", "features", "generalisation", "environment")
_RANGE = ("low_pct", "high_pct")
_simulated = partial(Ours, kind="simulated")
Tables = Mapping[str, pd.DataFrame]
Target = tuple[str, Rule, str, Ours]


def scorecard(setup: Setup, tables: Tables) -> pd.DataFrame:
    """From the experiments' tables, by the names that the notebook gives them.

    Without `searches`, `features`, `generalisation` or `environment`, what rests on it is not comparable.
    """
    check_setup(setup)
    tables = _without_rivals(tables)
    is_full = setup.scale.name == "paper"
    unless = (
        "" if is_full and setup.input == "real" else "the target is set for the paper scale on the real data"
    )
    absent = "" if tables["pipelines"].input.iloc[0] == "real" else "dnn-partitioning is not on this machine"
    figures, too_small = _papers_figures(tables), "" if is_full else "it needs the paper scale"
    claims = [
        claim.judged(
            figures.get(key, Ours(math.nan)), too_small or "the run lacks its table" * (key not in figures)
        )
        for key, claim in published_claims(__package__).items()
    ]
    targets = [*_generalisation(tables), *_real_runs(tables), *_environment(tables), *_proofs(tables)]
    claims += [target(*each, unless) for each in targets]
    claims += [target(*_pipelines(tables["pipelines"]), unless or absent)]
    claims += [target(*each, unless) for each in (*_searches(tables), *_learning(tables), _agreement(tables))]
    return core.scorecard(claims)


def _without_rivals(tables: Tables) -> Tables:
    of_type("tables", tables, Mapping, "a dict of the experiments' tables")
    ours = {}
    for name in (*_TABLES, *(name for name in _OPTIONAL if name in tables)):
        table = checked_table(f"tables[{name!r}]", tables.get(name))
        ours[name] = table[table.method.isin(OUR_NAMES)] if "method" in table else table
    return ours


def _proofs(tables: Tables) -> Iterator[Target]:
    exact = tables["runs"].query("method == 'exact'")
    matched = (exact.proved & ((exact.cost_ms - exact.phone.map(_OPTIMA_MS)).abs() <= 0.01)).sum()
    yield (
        "exact proves the Inception-V3 optima, to 0.01 ms",
        Rule("at least", 4),
        "phones",
        _simulated(matched),
    )
    yield "exact's longest proof", Rule("at most", 15), "s", Ours(exact.search_s.max())


def _pipelines(graphs: pd.DataFrame) -> Target:
    matched = _simulated((graphs.proved & ((graphs.cost_ms - graphs.authors_ms).abs() <= 0.01)).sum())
    return "exact proves dnn-partitioning's optima, to 0.01 ms", Rule("at least", 9), "graphs", matched


def _searches(tables: Tables) -> Iterator[Target]:
    auto, wide, largest = tables["runs"].query("method == 'auto'"), tables["wide"], tables["largest"].iloc[0]
    yield "auto's gap on Inception-V3, worst run", Rule("at most", 1), "%", _simulated(auto.gap_pct.max())
    yield "auto's time there, worst run", Rule("at most", 2), "s", Ours(auto.search_s.max())
    each = (f"{row.problem.rpartition('/')[2]} {row.gain_over_heft_pct:.1f}%" for row in wide.itertuples())
    gain = _simulated(wide.gain_over_heft_pct.min(), note=", ".join(each))
    yield "auto's gain over HEFT on NASNet-large, worst phone", Rule("at least", 4), "%", gain
    yield "auto's time there, worst phone", Rule("at most", 10), "s", Ours(wide.search_s.max())
    size = f"{largest.operators:,} operators and {largest.devices} devices"
    yield f"auto's time on {size}", Rule("at most", 60), "s", Ours(largest.search_s)
    yield "its peak memory", Rule("at most", 2), "GB", Ours(largest.peak_gb)


def _learning(tables: Tables) -> Iterator[Target]:
    runs = tables["runs"]
    ours = runs[runs.method == "hsdag"]
    gap = _simulated(ours.gap_pct.max(), note=f"{ours.samples.max():,} samples")
    yield "improved HSDAG's gap, worst run", Rule("at most", 3), "%", gap
    time = Ours(ours.search_s.max(), note="beside another search on each other core")
    yield "its time, worst run", Rule("at most", 60), "s", time
    medians = runs.pivot_table("gap_pct", "phone", "method", "median")
    for baseline in ("random", "rnn", "placeto"):
        lead = _simulated((medians[baseline] - medians.hsdag).min(), note="medians over seeds")
        yield (
            f"its lead over {LABELS[baseline]} at equal samples, closest phone",
            Rule("above", 0),
            "points",
            lead,
        )


def _generalisation(tables: Tables) -> Iterator[Target]:
    if "generalisation" not in tables:
        return
    gaps = tables["generalisation"].pivot_table("gap_pct", "problem", "method")
    means = 100 * (np.exp(np.log1p(gaps / 100).mean()) - 1)
    policies = (
        (BEAM, BEAM_CONTROL, "the shipped policy", "a beam of 100 schedules"),
        (HSDAG, HSDAG_CONTROL, "HSDAG's trained policy", "the best of 100 independent samples"),
    )
    for method, control, name, samples in policies:
        gap = _simulated(means[method], note=f"{samples}; the worst problem's is {gaps[method].max():.1f}%")
        yield f"{name} on unseen networks and phones, geomean gap", Rule("at most", 2), "%", gap
        for rival, label in (("heft", "HEFT"), (control, "its control with no network")):
            leads = gaps[rival] - gaps[method]
            note = f"ahead on {(leads > 1e-9).sum()} of {len(leads)} problems; a t interval over them"
            lead = _simulated(*mean_with_interval(leads), note=note)
            yield f"{name}: its lead there over {label}", Rule("above", 0), "points", lead


def _real_runs(tables: Tables) -> Iterator[Target]:
    times = tables["deployed"]
    splits, claim = times[times.segments > 1], "predicted against measured time of split plans, worst error"
    for column, proviso in (("error_pct", ""), ("error_less_drift_pct", ", less the machine's drift")):
        if len(splits) and column in splits:
            errors = splits[column].abs()
            worst = splits.loc[errors.idxmax()]
            note = f"{worst.network}, {worst.plan}; the median of {len(splits)} is {errors.median():.1f}%"
            yield claim + proviso, Rule("at most", 10), "%", Ours(errors.max(), note=note)
    chosen = times[times.plan == CHOSEN]
    slower = Ours((chosen.verdict == "slower").sum(), note=f"of {len(chosen)}, by the 95% interval")
    yield "real runs in which auto's plan is slower than one back end", Rule("at most", 0), "networks", slower


def _environment(tables: Tables) -> Iterator[Target]:
    if "environment" in tables:
        row = tables["environment"].query(f"form == {OURS!r}").sort_values("steps_per_s").iloc[0]
        speed = Ours(row.steps_per_s, row.low, row.high, note=f"{row.problem}, with the whole graph observed")
        yield "PlacementEnv on Inception-V3, vectorised", Rule("at least", 200_000), "steps/s", speed


def _agreement(tables: Tables) -> Target:
    cosine = Ours(1 - tables["agreement"].one_minus_cosine.max(), note="across this machine's back ends")
    return "cosine of outputs across back ends, worst", Rule("at least", 0.999), "cosine", cosine


def _papers_figures(tables: Tables) -> dict[str, Ours]:
    """An interval is the range over the fitted machines."""
    ours = {}
    for name, rows in tables["latency"].set_index("method").groupby("network"):
        recipe, best = (
            rows.reindex(columns=["gain_over_best_single_pct", *_RANGE]).loc[[RECIPE, "exact"]].values
        )
        note = f"the optimum gains {best[0] + 0.0:.1f}%, and at most {best[2] + 0.0:.1f}%, on those machines"
        ours[f"gpu/{name}"] = _simulated(*recipe, note=note)
        ours[f"cpu/{name}"] = _simulated(rows.gain_over_cpu_pct[RECIPE])
    for row in tables["graphs"].itertuples():
        note = "the count depends on the exporter's and OpenVINO's versions"
        ours[f"nodes/{row.network}"] = Ours(row.openvino_nodes, note=note)
    if "features" in tables:
        for row in tables["features"].query(f"network == {INCEPTION!r}").itertuples():
            ours[row.features] = _simulated(row.added_pct, row.low_pct, row.high_pct)
    if "searches" in tables:
        runs = tables["searches"].query(f"features == {ALL!r}")
        gains = runs.pivot_table("gain_over_best_single_pct", ["machine", "network"], "method")
        leads = (gains[RECIPE] - gains[["rnn", "placeto"]].max(axis=1)).groupby("machine").min()
        tied = (gains[RECIPE] - gains[list(TIED)].max(axis=1)).groupby("machine").min()
        note = f"on its worst network; with weights tied to their readers for those two, {tied.median():.1f}"
        ours["order"] = _simulated(leads.median(), leads.min(), leads.max(), note=note)
    ours["cosine"] = _agreement(tables)[-1]
    chosen = tables["deployed"][tables["deployed"].plan == CHOSEN]
    wins = ((chosen.verdict == "faster") & (chosen.segments > 1)).sum()
    return {**ours, "splits": Ours(wins, note=f"of {len(chosen)} on this machine's back ends")}
