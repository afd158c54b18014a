"""The table of claims that every run ends with."""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields

import pandas as pd

from workbench.core.errors import WorkbenchError

_ALLOWED = {"kind": ("measured", "simulated"), "verdict": ("met", "missed", "not comparable")}


@dataclass(frozen=True, kw_only=True)
class Claim:
    """A published figure or a target, beside ours."""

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


COLUMNS = [column.name for column in fields(Claim)]


def scorecard(claims: Iterable[Claim] = ()) -> pd.DataFrame:
    return pd.DataFrame([asdict(claim) for claim in claims], columns=COLUMNS)


def check_scorecard(frame: pd.DataFrame) -> None:
    if missing := [name for name in COLUMNS if name not in frame.columns]:
        raise WorkbenchError(f"The scorecard lacks the columns {', '.join(missing)}.")
    for name, allowed in _ALLOWED.items():
        if wrong := set(frame[name]) - set(allowed):
            raise WorkbenchError(f"A scorecard's {name} is one of {allowed}, not {wrong.pop()!r}.")
