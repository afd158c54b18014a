"""The report's parts: a run, a study's runs side by side, and a sweep."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from workbench.core.table_files import read_table
from workbench.runner.comparing import (
    differing,
    outcomes_of,
    parameters_of,
    row_labels,
    setting_of,
    stacked,
    unused_name,
)
from workbench.runner.finding import StoredRun
from workbench.runner.guides import Guide
from workbench.runner.report.items import Item, figure_item, table_item
from workbench.runner.report.latex import latex_of
from workbench.runner.report.seeds import plot_means
from workbench.runner.report.sweeps import SWEEPS_NAME, Sweep, averaged, caption_of
from workbench.runner.report.tables import cells_of, heading_of
from workbench.runner.report.verdicts import Finding, Paper, findings_of, papers_of, scorecard_cells
from workbench.runner.wording import assignments

_MOST_SIDE_BY_SIDE = 4


@dataclass(frozen=True)
class RunSection:
    run: StoredRun
    is_full: bool
    tables: list[Item]
    figures: list[Item]
    headline: pd.DataFrame
    findings: list[Finding]
    papers: list[Paper]
    setting: dict[str, str]

    @property
    def study(self) -> str:
        return str(self.run.manifest["study"])

    @property
    def anchor(self) -> str:
        return f"run-{self.study}-{self.run.manifest['id']}"

    @property
    def targets(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.origin == "target"]

    @property
    def main_figure(self) -> Item | None:
        return min(self.figures, key=lambda item: item.name != "headline", default=None)


def run_section(run: StoredRun, guide: Guide, captions: dict[str, str], is_full: bool) -> RunSection:
    """Without `is_full`, it has the headline and the scorecard alone, and no files."""
    entries, folder = run.manifest["tables"], (run.manifest["study"], run.manifest["id"])
    findings, headline = findings_of(run, guide), read_table(run.folder, next(iter(entries.values())))
    tables: list[Item] = []
    for name in entries if is_full else dict.fromkeys([next(iter(entries)), "scorecard"]):
        entry, files = entries[name], {}
        if name == "scorecard":
            cells = scorecard_cells(findings)
        else:
            cells = cells_of(read_table(run.folder, entry) if tables else headline)
        if is_full:
            latex = latex_of(cells, f"{name}: {entry['caption']}. Run {folder[1]} on {run.machine}.")
            files = {"csv": run.file(entry["file"]).read_bytes(), "tex": latex.encode(errors="replace")}
        tables.append(Item((*folder, name), entry["caption"], files, cells))
    figures = [
        Item(
            (*folder, name),
            entry["caption"]
            or captions.get(name)
            or entries.get(name, {}).get("caption")
            or heading_of(name),
            {kind: run.file(entry[kind]).read_bytes() for kind in ("png", "pdf")},
        )
        for name, entry in (run.manifest["figures"] if is_full else {}).items()
    ]
    papers = papers_of(run, findings, guide)
    return RunSection(run, is_full, tables, figures, headline, findings, papers, setting_of(run))


@dataclass(frozen=True)
class Comparison:
    """`sides` are the few runs that get a column each. `headlines` has the rows of all."""

    sides: list[RunSection]
    settings: dict[str, list[str]]
    outcomes: dict[str, list[str]]
    headlines: Item


def comparison(sections: Sequence[RunSection]) -> Comparison:
    """Of one study's runs, which are numbered from 1 in the order given."""
    sides = list(sections[:_MOST_SIDE_BY_SIDE])

    def differences(facts: list[dict[str, str]]) -> dict[str, list[str]]:
        return {name: [each.get(name, "") for each in facts] for name in differing(facts)}

    table = _headlines(sections)
    caption = "the runs' headlines, with rows of the same name together"
    return Comparison(
        sides,
        differences([side.setting for side in sides]),
        differences([outcomes_of(side.run) for side in sides]),
        table_item((sections[0].study, "compared"), caption, table, cells_of(table.iloc[:, :-1])),
    )


def _headlines(sections: Sequence[RunSection]) -> pd.DataFrame:
    """Each row with its run's number and the parameters that differ, and last the run's id."""
    table, parameters = (
        stacked([each.headline for each in sections]),
        [parameters_of(s.run) for s in sections],
    )
    own, sizes = list(table.columns), [len(each.headline) for each in sections]
    front: list[tuple[str, Sequence[object]]] = [("run", list(range(1, len(sections) + 1)))]
    front += [(name, [each.get(name, "") for each in parameters]) for name in differing(parameters)]
    if len({each.run.machine for each in sections}) > 1:
        front.append(("machine", [each.run.manifest["machine"]["id"] for each in sections]))
    for place, (name, values) in enumerate([*front, ("id", [each.run.manifest["id"] for each in sections])]):
        name = unused_name(name, table, "run_")
        table.insert(
            place if place < len(front) else table.shape[1], name, pd.Series(values).repeat(sizes).array
        )
    labels = row_labels(table, [name for name in own if table[name].dtype.kind != "f"], [table.columns[0]])
    if not labels:
        return table
    order = table.groupby(labels, dropna=False, sort=False).ngroup().sort_values(kind="stable").index
    return table.loc[order, [*labels, *table.columns.drop(labels)]]


@dataclass(frozen=True)
class SweepSection:
    folder: Path
    sweep: Sweep
    grid: str
    run_count: int
    missing_count: int
    figure: Item
    table: Item


def sweep_section(folder: Path, sweep: Sweep, runs: Sequence[StoredRun], missing_count: int) -> SweepSection:
    means, place = averaged(sweep), (SWEEPS_NAME, folder.name, "means")
    parameters = [parameters_of(run) for run in runs]
    grid = {
        name: " | ".join(dict.fromkeys(p.get(name, "") for p in parameters)) for name in differing(parameters)
    }
    figure = figure_item(
        place, "the headline's means over the seeds, with 95% intervals", plot_means(means, None)
    )
    table = table_item(place, caption_of(sweep), means.to_frame(), means.to_cells())
    return SweepSection(folder, sweep, assignments(grid), len(runs), missing_count, figure, table)
