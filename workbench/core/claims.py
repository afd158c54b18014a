"""The one way that a figure of ours is judged, against a paper's claim or a target of this project."""

import csv
import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from importlib import resources

from workbench.core.checks import number, one_of
from workbench.core.scorecard import PROJECT_TARGET, Claim

# A published figure has a tolerance, and can be exceeded. A bound includes its value; a direction does not.
_FIGURES, _BOUNDS, _DIRECTIONS = ("higher", "lower", "equal"), ("at least", "at most"), ("above", "below")
_LESS_IS_BETTER = ("lower", "at most", "below")


@dataclass(frozen=True)
class Rule:
    """Which figures meet a claim, as in `Rule("at least", 2)` or `Rule("higher", 1.6, tolerance=0.2)`."""

    direction: str
    value: float
    tolerance: float = 0

    def __post_init__(self) -> None:
        one_of("direction", self.direction, (*_FIGURES, *_BOUNDS, *_DIRECTIONS))
        number("A rule's tolerance", self.tolerance, most=math.inf if self.direction in _FIGURES else 0)

    def __str__(self) -> str:
        if self.direction not in _FIGURES:
            return f"{self.direction} {self.value:.4g}"
        met = f"{self.value:.4g}" + (f" ± {self.tolerance:.3g}" if self.tolerance else " exactly")
        return met if self.direction == "equal" else f"{met}; {self.direction} is better"

    def verdict(self, ours: float, low: float = math.nan, high: float = math.nan) -> str:
        """A figure that is not a number has missed. Without an interval, the figure stands alone."""
        ends = [ours, *(end for end in (low, high) if not math.isnan(end))]
        reached = {self._verdict_at(end) for end in ends}
        if min(ends) < self.value < max(ends) and self.direction == "equal":
            reached.add("met")
        is_open = "missed" in reached and len(reached) > 1 and not math.isnan(ours)
        return "inconclusive" if is_open else self._verdict_at(ours)

    def is_missed_by(self, figure: float) -> bool:
        """For a control: a rule that it does not miss can tell nothing."""
        return self._verdict_at(figure) == "missed"

    def _verdict_at(self, figure: float) -> str:
        lead = self.value - figure if self.direction in _LESS_IS_BETTER else figure - self.value
        if self.direction not in _FIGURES:
            return "met" if lead > 0 or (lead == 0 and self.direction in _BOUNDS) else "missed"
        if abs(lead) <= self.tolerance * (1 + 1e-9):  # so that rounding does not decide at the edge
            return "met"
        return "exceeded" if lead > 0 and self.direction != "equal" else "missed"


@dataclass(frozen=True)
class Ours:
    """Our figure for a claim.

    Attributes:
        value, low, high: the figure, and its interval if it has one.
        note: how it was obtained.
        fails: a condition of the claim that the run broke, such as a budget of accuracy. It is then missed.
        kind: "measured" or "simulated".
    """

    value: float
    low: float = math.nan
    high: float = math.nan
    _: KW_ONLY
    note: str = ""
    fails: str = ""
    kind: str = "measured"


@dataclass(frozen=True)
class PaperClaim:
    """A row of a study's `published.csv`."""

    paper: str
    claim: str
    unit: str
    source: str
    rule: Rule
    not_comparable: str

    def judged(self, ours: Ours, unless: str = "") -> Claim:
        published = math.nan if self.rule.direction in _DIRECTIONS else self.rule.value
        facts = {"claim": self.claim, "unit": self.unit, "source": self.source, "paper": self.paper}
        return _judged(self.rule, ours, self.not_comparable or unless, published, origin="paper", **facts)


def published_claims(study: str) -> dict[str, PaperClaim]:
    """By key, from the `published.csv` in the package `study`, such as "workbench.gnn.study"."""
    with resources.files(study).joinpath("published.csv").open(encoding="utf-8") as file:
        return {
            row["key"]: PaperClaim(
                row["paper"], row["claim"], row["unit"], row["source"], _rule(row), row["not_comparable"]
            )
            for row in csv.DictReader(file)
        }


def _rule(row: Mapping[str, str]) -> Rule:
    value = float(row["value"])
    defaults = {"": 0, "accuracy": 1, "gain": abs(value - 1 if row["unit"] == "x" else value) / 3}
    tolerance = defaults[row["tolerance"]] if row["tolerance"] in defaults else float(row["tolerance"])
    return Rule(row["direction"], value, tolerance)


def paper_claims(study: str, ours: Mapping[str, Ours], unless: str = "") -> list[Claim]:
    """Every claim of the study's papers. `unless` names the real data or the scale that the run lacked."""
    return [
        claim.judged(ours.get(key, Ours(math.nan)), unless) for key, claim in published_claims(study).items()
    ]


def target(claim: str, rule: Rule, unit: str, ours: Ours, unless: str = "") -> Claim:
    """One of this project's targets, which the run cannot judge `unless` it had what that names."""
    facts = {"claim": claim, "unit": unit, "source": PROJECT_TARGET, "paper": ""}
    return _judged(rule, ours, unless, rule.value, origin="target", **facts)


def _judged(rule: Rule, ours: Ours, unless: str, published: float, **facts: str) -> Claim:
    fails = ours.fails or ("the run gave no figure" if math.isnan(ours.value) else "")
    verdict = "missed" if fails else rule.verdict(ours.value, ours.low, ours.high)
    return Claim(
        published=published,
        ours=ours.value,
        low=ours.low,
        high=ours.high,
        kind=ours.kind,
        verdict="not comparable" if unless else verdict,
        reason="; ".join(filter(None, (unless or fails, ours.note))),
        rule=str(rule),
        **facts,
    )
