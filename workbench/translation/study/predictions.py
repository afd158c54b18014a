"""Each paper's design on its own applications, under the fits that were frozen before any of them ran."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pandas as pd

from workbench.core.claims import Ours, PaperClaim, Rule, published_claims
from workbench.core.progress import progress
from workbench.core.rivals import OK, attempt
from workbench.translation import Tlb
from workbench.translation.study import baselines
from workbench.translation.study.experiments import Experiment
from workbench.translation.study.papers import PAPERS, star_machine
from workbench.translation.study.setup import Setup, papers_of

TRANS_FW = "trans-fw-unbounded"  # its paper's filters never refuse a page


@dataclass(frozen=True)
class Comparison:
    """A design against its baseline. `own` changes the design's machine, and `over` the baseline's."""

    paper: str
    design: Any = "baseline"
    own: Mapping[str, Any] = field(default_factory=dict)
    over: Mapping[str, Any] = field(default_factory=dict)
    both: Mapping[str, Any] = field(default_factory=dict)
    in_mixes: bool = False

    def speedups(self, experiment: Experiment) -> pd.Series:
        changed = experiment.but(**self.both)
        if self.in_mixes:
            return changed.mix_speedups(self.design)
        return changed.speedups(self.design, self.over, **self.own)


def _placing(paper: str, policy: str, other: str = "on-touch", **both: Any) -> Comparison:
    return Comparison(paper, own={"placement": policy}, over={"placement": other}, both=both)


_FIXED = ("on-touch", "counter", "duplication")
# By the keys of published.csv.
CLAIMED = {
    **{design: Comparison("least-TLB", design) for design in ("least-tlb", "infinite")},
    "least-tlb-spill": Comparison("least-TLB", "least-tlb-spill", in_mixes=True),
    **{design: Comparison("STAR", design, in_mixes=True) for design in ("star", "static-ways")},
    "trans-fw": Comparison("Trans-FW", TRANS_FW),
    **{design: Comparison("IDYLL", design) for design in ("idyll", "idyll-sharers", "idyll-buffer")},
    **{f"grit/{other}": _placing("GRIT", "grit", other) for other in _FIXED},
    **{f"oasis/{other}": _placing("OASIS", "oasis", other) for other in (*_FIXED, "grit")},
}


def _varied(key: str, **both: Any) -> Comparison:
    claimed = CLAIMED[key]
    return Comparison(claimed.paper, claimed.design, claimed.own, claimed.over, both, claimed.in_mixes)


_SMALL_IOMMU, _LARGE_PAGE, _LESS_SCALED = Tlb(2048, 64, 200), 2**21, star_machine(4)
# What is varied, the paper's mean speed-up (NaN where the row is our own), and where it stands.
_VARIED: list[tuple[str, float, str, Comparison]] = [
    ("IOMMU TLB of 2048 entries", 1.147, "5.3", _varied("least-tlb", shared=_SMALL_IOMMU)),
    ("the same, in mixes", 1.102, "5.3", _varied("least-tlb-spill", shared=_SMALL_IOMMU)),
    ("8 GPUs", 1.241, "5.3", _varied("least-tlb", gpus=8)),
    ("16 GPUs", 1.225, "5.3", _varied("least-tlb", gpus=16)),
    ("2 MB pages", 1.0078, "5.4", _varied("least-tlb", page_bytes=_LARGE_PAGE)),
    *(
        (
            f"forwarding threshold {at}",
            gain,
            "V-B",
            Comparison("Trans-FW", TRANS_FW, {"forward_threshold": at}),
        )
        for at, gain in ((0, 1.514), (1, 1.410), (2, 1.167))
    ),
    ("8 GPUs", 1.505, "V-B", _varied("trans-fw", gpus=8)),
    ("16 GPUs", 1.461, "V-B", _varied("trans-fw", gpus=16)),
    ("4 levels", 1.495, "V-B", _varied("trans-fw", levels=4)),
    ("with duplication", 1.284, "V-D", _varied("trans-fw", placement="duplication")),
    ("with access counters", 1.393, "V-E", _varied("trans-fw", placement="counter")),
    ("2 MB pages", 1.386, "V-G", _varied("trans-fw", page_bytes=_LARGE_PAGE)),
    ("filters that stand aside when full", float("nan"), "", Comparison("Trans-FW", "trans-fw")),
    ("16 walkers", 1.600, "7.2", _varied("idyll", gpu_walkers=16)),
    ("32 walkers", 1.433, "7.2", _varied("idyll", gpu_walkers=32)),
    ("L2 of 2048 entries", 1.614, "7.2", _varied("idyll", l2=Tlb(2048, 64, 10))),
    ("8 GPUs", 1.753, "7.2", _varied("idyll", gpus=8)),
    ("16 GPUs", 1.791, "7.2", _varied("idyll", gpus=16)),
    ("counter threshold 512", 1.300, "7.2", _varied("idyll", counter_threshold=512)),
    ("Trans-FW in its place", 1.30, "7.5", Comparison("IDYLL", TRANS_FW)),
    ("together with Trans-FW", 1.863, "7.5", Comparison("IDYLL", "trans-fw+idyll")),
    *(
        (f"{gpus} GPUs", gain, "VI-B", _varied("grit/on-touch", gpus=gpus))
        for gpus, gain in ((2, 1.40), (8, 1.38), (16, 1.27))
    ),
    *(
        (
            f"relearning after {at} faults",
            gain,
            "VI-B",
            Comparison("OASIS", own={"placement": "oasis", "relearn_faults": at}),
        )
        for at, gain in ((4, 1.55), (32, 1.56))
    ),
    ("8 GPUs, twice the input", 1.65, "VI-B", _varied("oasis/on-touch", gpus=8, size=2)),
    ("2 MB pages", 1.43, "VI-B", _varied("oasis/on-touch", page_bytes=_LARGE_PAGE)),
    ("sequential layout only", 1.192, "VI-A", Comparison("STAR", "star-sequential", in_mixes=True)),
    ("stride layout only", 1.197, "VI-A", Comparison("STAR", "star-stride", in_mixes=True)),
    (
        "TLBs and inputs twice as large",
        float("nan"),
        "",
        _varied("star", size=2, l2=_LESS_SCALED.l2, shared=_LESS_SCALED.shared),
    ),
]


def _for_each_fit(setup: Setup, function: Any) -> pd.DataFrame:
    tables = [
        function(experiment).assign(fit=number)
        for paper in progress(PAPERS, "baselines")
        for number, experiment in enumerate(setup.experiments[paper])
    ]
    return pd.concat(tables, ignore_index=True)


def baseline_figures(setup: Setup) -> pd.DataFrame:
    """Each published figure of a baseline beside the best fit's, and the range over all fits."""
    table = _for_each_fit(setup, baselines.compared)
    ours = table.groupby(["paper", "figure"]).ours
    table.insert(4, "lowest", ours.transform("min"))
    table.insert(5, "highest", ours.transform("max"))
    return table[table.pop("fit") == 0].reset_index(drop=True).assign(kind="simulated")


def baselines_by_application(setup: Setup) -> pd.DataFrame:
    """For the best fit, the values behind each rank correlation."""
    tables = [baselines.by_application(fits[0]) for fits in setup.experiments.values()]
    return pd.concat(tables, ignore_index=True).assign(kind="simulated")


def fitted_settings(setup: Setup) -> pd.DataFrame:
    """A column for each fit."""
    columns = {
        f"{paper} {number}": pd.Series(experiment.settings, dtype=object).astype(str)
        for paper, fits in setup.experiments.items()
        for number, experiment in enumerate(fits)
    }
    return pd.DataFrame(columns).fillna("").rename_axis("setting").reset_index()


def _rows(setup: Setup, key: str, comparison: Comparison) -> Iterator[dict[str, Any]]:
    for number, experiment in enumerate(setup.experiments[comparison.paper]):
        for workload, speedup in comparison.speedups(experiment).items():
            yield {
                "paper": comparison.paper,
                "design": key,
                "fit": number,
                "workload": workload,
                "speedup": speedup,
            }


def _rivals_rows(setup: Setup, name: str, paper: str) -> list[dict[str, Any]]:
    rival = setup.rivals[name]
    rows = list(_rows(setup, name, Comparison(paper, rival, in_mixes=paper == "STAR")))
    best = setup.experiments[paper][0]
    runs = best.together(rival) if paper == "STAR" else best.alone(rival)
    totals = pd.DataFrame(list(runs.counters)).sum()
    return [
        row | {"counters": ", ".join(f"{key} {count:,.0f}" for key, count in totals.items())} for row in rows
    ]


def gains(setup: Setup) -> pd.DataFrame:
    """A speed-up for each claim or rival, fit, and application or mix."""
    rows = [
        row | {"status": OK}
        for key in progress(CLAIMED, "designs")
        for row in _rows(setup, key, CLAIMED[key])
    ]
    for name in progress(setup.rivals, "rivals"):
        for paper in papers_of(setup.rivals[name]):
            found, status = attempt(partial(_rivals_rows, setup, name, paper))
            rows += [
                row | {"status": status} for row in found or [{"paper": paper, "design": name, "fit": 0}]
            ]
    return pd.DataFrame(rows).assign(kind="simulated")


def _means(table: pd.DataFrame) -> pd.DataFrame:
    """The papers take the plain mean. `ours` is the best fit's."""
    by_fit = table.groupby(["paper", "design", "fit"], sort=False).speedup.mean()
    return by_fit.groupby(["paper", "design"], sort=False).agg(ours="first", lowest="min", highest="max")


def headline(by_workload: pd.DataFrame) -> pd.DataFrame:
    """From `gains`: each mean speed-up beside the published one, with its range over the fits."""
    claims, groups = published_claims(__package__), by_workload.groupby(["paper", "design"], sort=False)
    others = groups[[name for name in ("counters", "status") if name in by_workload]].first().fillna("")
    table = _means(by_workload).join(others).reset_index()
    table.insert(2, "published", table.design.map({key: claims[key].rule.value for key in CLAIMED}))
    return table.assign(kind="simulated")


def sensitivity(setup: Setup) -> pd.DataFrame:
    """The papers' ablations and sensitivity studies, each judged as a headline is."""
    rows = []
    for label, published, section, comparison in progress(_VARIED, "sensitivity"):
        if comparison.in_mixes and not setup.scale.varies_mixes:
            continue
        ((ours, lowest, highest),) = _means(pd.DataFrame(_rows(setup, label, comparison))).to_numpy()
        rule = Rule("higher", published, (published - 1) / 3) if section else Rule("above", 1)
        claim = PaperClaim(comparison.paper, label, "x", section, rule, "" if section else "it is our own")
        unless = "" if setup.scale_name == "paper" else "it is judged at the paper scale"
        verdict = claim.judged(Ours(ours, lowest, highest), unless).verdict
        rows.append((comparison.paper, label, published, ours, lowest, highest, verdict, section))
    columns = ["paper", "varied", "published", "ours", "lowest", "highest", "verdict", "section"]
    return pd.DataFrame(rows, columns=columns).assign(kind="simulated")
