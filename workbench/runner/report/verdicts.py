"""Runs' claims as a reader wants them: by paper, with sensible digits, and our targets apart."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Any

import pandas as pd

from workbench.core.scorecard import VERDICTS, Claim, check_scorecard, verdict_counts, with_origins
from workbench.core.table_files import read_table
from workbench.runner.finding import StoredRun
from workbench.runner.guides import Guide
from workbench.runner.report.tables import Cells, text_of, with_digits

_FIGURES = ("published", "ours", "low", "high")
_KNOWN_COLUMNS = {column.name for column in fields(Claim)}
_MOST_DIGITS = 5


@dataclass(frozen=True)
class Finding:
    """A row of a scorecard. `figures` holds the numbers behind the texts, by the names in `_FIGURES`."""

    origin: str
    paper: str
    claim: str
    published: str
    ours: str
    interval: str
    unit: str
    kind: str
    verdict: str
    rule: str
    reason: str
    cause: str
    source: str
    figures: dict[str, float]
    extras: dict[str, str]  # a user's own columns


@dataclass(frozen=True)
class Paper:
    name: str
    citation: str
    run: StoredRun
    findings: list[Finding]

    @property
    def counts(self) -> dict[str, int]:
        return counts_of(self.findings)


def counts_of(findings: Iterable[Finding]) -> dict[str, int]:
    return verdict_counts(finding.verdict for finding in findings)


def findings_of(run: StoredRun, guide: Guide) -> list[Finding]:
    card = read_table(run.folder, run.manifest["tables"]["scorecard"])
    check_scorecard(card)
    return [_finding(row, run, guide) for row in with_origins(card).to_dict("records")]


def _finding(row: dict[str, Any], run: StoredRun, guide: Guide) -> Finding:
    texts = {name: text_of(value) for name, value in row.items()}
    figures = {name: float(pd.to_numeric(str(row[name]), errors="coerce")) for name in _FIGURES}
    texts |= _told_apart(figures)
    unit = texts["unit"] if texts["unit"][:1] in "x%" else f" {texts['unit']}"
    paper = texts["paper"] or guide.paper_named_in(texts["claim"] + texts["source"]) or run.manifest["study"]
    # A cause was found in the run of record, so it says nothing of a smaller run, or of another rule.
    is_explained = row["verdict"] == "missed" and run.scale == "paper" and texts["rule"]
    return Finding(
        paper=paper if row["origin"] == "paper" else "",
        published=texts["published"] and texts["published"] + unit,
        ours=texts["ours"] and texts["ours"] + unit,
        interval=f"{texts['low']} to {texts['high']}" if texts["low"] and texts["high"] else "",
        cause=guide.cause_of_miss(texts["claim"]) if is_explained else "",
        figures=figures,
        extras={name: text for name, text in texts.items() if name not in _KNOWN_COLUMNS},
        **{
            name: texts[name]
            for name in ("origin", "claim", "unit", "kind", "verdict", "rule", "reason", "source")
        },
    )


def _told_apart(figures: dict[str, float]) -> dict[str, str]:
    """Three digits, or more where three would make ours look like the bound that it is judged by."""
    known = {name: value for name, value in figures.items() if not math.isnan(value)}
    bound = known.pop("published", 1.0)  # a direction has no figure, and most are ratios
    digits = 3
    while digits < _MOST_DIGITS and any(
        value != bound and with_digits(value, digits) == with_digits(bound, digits)
        for value in known.values()
    ):
        digits += 1
    published = {} if math.isnan(figures["published"]) else {"published": with_digits(bound, 4)}
    return {name: with_digits(value, digits) for name, value in known.items()} | published


def papers_of(run: StoredRun, findings: Sequence[Finding], guide: Guide) -> list[Paper]:
    names = dict.fromkeys(finding.paper for finding in findings if finding.origin == "paper")
    return [
        Paper(
            name,
            guide.papers.get(name, {}).get("citation", ""),
            run,
            [finding for finding in findings if finding.origin == "paper" and finding.paper == name],
        )
        for name in names
    ]


def tally(papers: Sequence[Paper]) -> pd.DataFrame:
    """A row for each paper, with its claims by verdict."""
    rows = [
        (paper.name, paper.run.manifest["study"], *(paper.counts.get(verdict, 0) for verdict in VERDICTS))
        for paper in papers
    ]
    return pd.DataFrame(rows, columns=["paper", "study", *VERDICTS])


def scorecard_cells(findings: Sequence[Finding]) -> Cells:
    """The verdicts first, so that they share a panel with the figures."""
    names = ["claim", "of", "claimed", "ours", "verdict", "rule", "reason", "source"]
    names += findings[0].extras if findings else []
    rows = [
        (
            each.claim,
            each.paper or "our target",
            each.published,
            each.ours
            + f" ({each.interval})" * bool(each.interval)
            + ", simulated" * (each.kind == "simulated"),
            *(each.verdict, each.rule, each.reason, each.source, *each.extras.values()),
        )
        for each in findings
    ]
    return Cells(names, [False] * len(names), rows)
