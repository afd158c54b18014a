"""The scorecard: our figures for the claims in published.csv, and this project's targets."""

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import pairwise

import pandas as pd

from workbench.core import scorecard as core
from workbench.core.claims import Ours, Rule, paper_claims, published_claims, target
from workbench.core.scorecard import Claim
from workbench.core.timing import geomean
from workbench.translation.study.predictions import CLAIMED
from workbench.translation.study.setup import Setup

_CLEAR_GAP = 1.01  # a smaller ratio is a tie, which confirms no order


def _papers_figures(gains: pd.DataFrame) -> Iterator[tuple[str, Ours]]:
    """A key such as "a > b" is an order of gains. The interval is the range over the fits."""
    speedups = gains[gains.design.isin(CLAIMED)]
    means = speedups.pivot_table("speedup", "fit", "design").assign(baseline=1.0)
    for key, claim in published_claims(__package__).items():
        names = key.split(" > ")
        if len(names) == 1:
            by_fit, best = means[key], speedups[(speedups.design == key) & (speedups.fit == 0)].speedup
            note = f"mean of {len(best)} workloads, from {best.min():.3g} to {best.max():.3g}"
        else:
            order = means[names].copy()
            if claim.paper == "OASIS":  # GRIT on OASIS's applications, and not on its own
                oasis = speedups[speedups.paper == "OASIS"].pivot_table(
                    "speedup", ["fit", "workload"], "design"
                )
                order["grit/on-touch"] = (oasis["oasis/on-touch"] / oasis["oasis/grit"]).groupby("fit").mean()
            by_fit = sum(order[better] > _CLEAR_GAP * order[worse] for better, worse in pairwise(names))
            note = "ours: " + ", ".join(f"{name.partition('/')[0]} {order[name][0]:.3f}x" for name in names)
        yield key, Ours(by_fit[0], by_fit.min(), by_fit.max(), note=note, kind="simulated")


def _on_the_presets(tables: Mapping[str, pd.DataFrame]) -> dict[str, Ours]:
    """From the tables that use neither the papers' kernels nor a fit."""
    mixes = tables["mixes"].query("machine == 'star' or design != 'static-ways'")
    speedups = dict(list(pd.concat([tables["tlbs"], mixes, tables["walks"]]).groupby("design").speedup))
    times = tables["placement"].pivot_table("modelled_ms", "workload", "policy")
    speedups |= {f"{ours}/{other}": times[other] / times[ours] for ours in times for other in times}
    means = {key: geomean(each) for key, each in speedups.items()} | {"baseline": 1.0}
    figures = {}
    for key in published_claims(__package__):
        order = [means[name] for name in key.split(" > ")]
        steps = sum(better > _CLEAR_GAP * worse for better, worse in pairwise(order))
        figures[key] = Ours(steps if len(order) > 1 else order[0], kind="simulated")
    return figures


def _unless(setup: Setup) -> str:
    is_full = setup.scale_name == "paper" and setup.has_transformers
    return "" if is_full else "it is judged at the paper scale, with transformers installed"


def _targets(setup: Setup, tables: Mapping[str, pd.DataFrame]) -> Iterator[Claim]:
    judge = partial(target, unless=_unless(setup))
    if "baselines" in tables:
        matched, unseen = tables["baselines"].matched, tables["baselines"].query("not fitted").matched
        note = f"{matched.sum()} of {len(matched)}; of the {len(unseen)} that were not fitted, {unseen.sum()}"
        ours = Ours(100 * matched.mean(), note=note, kind="simulated")
        yield judge("The papers' baseline figures that ours match", Rule("at least", 75), "%", ours)
    for engine, goal in (("counting", 10), ("timing", 4.5)):
        slowest = tables["engines"].query("engine == @engine").sort_values("million_per_s").iloc[0]
        note = f"on the slowest model, {slowest.workload}; one core, baseline design"
        ours = Ours(slowest.million_per_s, note=note)
        yield judge(f"Speed of the {engine} engine", Rule("at least", goal), "million requests/s", ours)
    whole, long = tables["module_to_table"].iloc[0], tables["long_run"].iloc[0]
    ours = Ours(whole.total_s, note=f"{whole.workload}: three designs on both engines, already compiled")
    yield judge("From module to table", Rule("at most", 60), "s", ours)
    ours = Ours(long.peak_gb, note=f"the notebook's whole process, over {long.requests:,} requests")
    yield judge("Memory for a billion requests", Rule("below", 2), "GB", ours)


def scorecard(setup: Setup, **tables: pd.DataFrame) -> pd.DataFrame:
    """Takes the tables `gains`, `baselines`, `engines`, `module_to_table` and `long_run`.

    In place of the first two it takes `tlbs`, `mixes`, `walks` and `placement`, and then judges no claim.
    """
    if "gains" in tables:
        unless = "" if setup.scale_name == "paper" else "it is judged at the paper scale, over all fits"
        claims = paper_claims(__package__, dict(_papers_figures(tables["gains"])), unless)
    else:
        claims = paper_claims(__package__, _on_the_presets(tables), "ours are not the papers' applications")
    return core.scorecard([*claims, *_targets(setup, tables)])
