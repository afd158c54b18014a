"""The table of claims that every run ends with."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields

import pandas as pd

from workbench.core.errors import WorkbenchError

VERDICTS = ("met", "exceeded", "missed", "inconclusive", "not comparable")
ORIGINS = ("paper", "target")
PROJECT_TARGET = "project target"
_ALLOWED = {"kind": ("measured", "simulated"), "verdict": VERDICTS}
_CITES = re.compile(r"\b((19|20)\d\d\b|arxiv|doi|table|fig|section|abstract|paper|author|github|et al)", re.I)


@dataclass(frozen=True, kw_only=True)
class Claim:
    """A published figure or a target, beside ours. `core.claims` makes one from a rule."""

    claim: str
    published: float = math.nan
    source: str
    ours: float
    low: float = math.nan
    high: float = math.nan
    unit: str
    kind: str = "measured"
    verdict: str
    reason: str = ""
    origin: str = ""  # "paper" or "target"; by default, as `source` reads
    paper: str = ""
    rule: str = ""


_ALL_COLUMNS = [column.name for column in fields(Claim)]
COLUMNS = _ALL_COLUMNS[:10]  # those that a scorecard must have


def scorecard(claims: Iterable[Claim] = ()) -> pd.DataFrame:
    """The table to save under the name "scorecard", with a row for each claim."""
    return with_origins(pd.DataFrame([asdict(claim) for claim in claims], columns=_ALL_COLUMNS))


def check_scorecard(frame: pd.DataFrame) -> None:
    """Refuse a table that lacks one of `COLUMNS`, or holds an unknown kind or verdict."""
    if missing := [name for name in COLUMNS if name not in frame.columns]:
        raise WorkbenchError(f"The scorecard lacks the columns {', '.join(missing)}.")
    for name, allowed in _ALLOWED.items():
        if wrong := set(frame[name]) - set(allowed):
            raise WorkbenchError(f"A scorecard's {name} is one of {allowed}, not {wrong.pop()!r}.")


def with_origins(card: pd.DataFrame) -> pd.DataFrame:
    """A scorecard with `origin`, `paper` and `rule`. A row without an origin gets it from its `source`."""
    if "origin" in card and not card.origin.fillna("").isin(("", *ORIGINS)).all():
        card = card.rename(columns={"origin": "own_origin"})  # a user's column, with another meaning
    card = card.assign(**{name: "" for name in _ALL_COLUMNS[10:] if name not in card})
    guessed = ["paper" if _CITES.search(str(source)) else "target" for source in card.source]
    return card.assign(origin=card.origin.where(card.origin.isin(ORIGINS), guessed))


def verdict_counts(verdicts: Iterable[str]) -> dict[str, int]:
    """Of those that occur, in the order of `VERDICTS`."""
    counts = Counter(verdicts)
    return {verdict: counts[verdict] for verdict in VERDICTS if counts[verdict]}


def counted(verdicts: Iterable[str]) -> str:
    """As in "2 met, 1 missed"."""
    return ", ".join(f"{count} {verdict}" for verdict, count in verdict_counts(verdicts).items())
