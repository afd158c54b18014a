"""The report's parts: a run, a study's runs side by side, and a sweep."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from workbench.core.errors import WorkbenchError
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
from workbench.runner.report.seeds_plot import plot_means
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
    """`sides` are the few runs that get a column each. `tables` have the rows of all."""

    sides: list[RunSection]
    settings: dict[str, list[str]]
    outcomes: dict[str, list[str]]
    tables: list[Item]


def comparison(sections: Sequence[RunSection]) -> Comparison:
    """Of one study's runs, which are numbered from 1 in the order given."""
    sides = list(sections[:_MOST_SIDE_BY_SIDE])

    def differences(facts: list[dict[str, str]]) -> dict[str, list[str]]:
        return {name: [each.get(name, "") for each in facts] for name in differing(facts)}

    shown = {"compared": ("headlines", [each.headline for each in sections])}
    if own := _own_table([each.run for each in sections]):
        parts = [read_table(each.run.folder, each.run.manifest["tables"][own]) for each in sections]
        shown[f"compared_{own}"] = f"tables {own}", parts
    items = []
    for name, (what, parts) in shown.items():
        table = _together(sections, parts)
        caption = f"the runs' {what}, with rows of the same name together"
        items.append(
            _narrowed(table_item((sections[0].study, name), caption, table, cells_of(table.iloc[:, :-1])))
        )
    return Comparison(
        sides,
        differences([side.setting for side in sides]),
        differences([outcomes_of(side.run) for side in sides]),
        items,
    )


def _own_table(runs: Sequence[StoredRun]) -> str | None:
    """The table on the user's model or data, which is all that some parameters change."""
    if not set(differing([parameters_of(run) for run in runs])) - {"seed", "scale"}:
        return None
    names = (name for name in list(runs[0].manifest["tables"])[1:] if name.startswith("own_"))
    return next((name for name in names if all(name in run.manifest["tables"] for run in runs)), None)


def _together(sections: Sequence[RunSection], parts: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Each row with its run's number and the parameters that differ, and last the run's id."""
    table, parameters = stacked(parts), [parameters_of(section.run) for section in sections]
    own, sizes = list(table.columns), [len(part) for part in parts]

    def insert(place: int, name: str, by_run: Sequence[object]) -> None:
        table.insert(place, unused_name(name, table, "run_"), pd.Series(by_run).repeat(sizes).array)

    insert(len(own), "id", [section.run.manifest["id"] for section in sections])
    if len({section.run.machine for section in sections}) > 1:
        insert(0, "machine", [section.run.manifest["machine"]["id"] for section in sections])
    for name in reversed(differing(parameters)):
        insert(0, name, [each.get(name, "") for each in parameters])
    insert(0, "run", range(1, len(sections) + 1))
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
    items: list[Item]  # a figure, and then its table


def sweep_section(folder: Path, sweep: Sweep, runs: Sequence[StoredRun], missing_count: int) -> SweepSection:
    parameters = [parameters_of(run) for run in runs]
    grid = {
        name: " | ".join(dict.fromkeys(p.get(name, "") for p in parameters)) for name in differing(parameters)
    }
    items = _means(sweep, None, (SWEEPS_NAME, folder.name, "means"))
    if own := _own_table(runs):
        with suppress(WorkbenchError):  # it may hold no numbers
            items += _means(sweep, own, (SWEEPS_NAME, folder.name, f"means_{own}"))
    return SweepSection(folder, sweep, assignments(grid), len(runs), missing_count, items)


def _means(sweep: Sweep, table: str | None, place: tuple[str, ...]) -> list[Item]:
    means, caption = averaged(sweep, table), caption_of(sweep, table)
    figure = figure_item(place, caption, plot_means(means, None))
    return [figure, _narrowed(table_item(place, caption, means.to_frame(), means.to_cells()))]


def _narrowed(item: Item) -> Item:
    """For the page, on which what all rows share goes into the caption."""
    assert item.cells
    cells, note = item.cells.without_constants()
    return replace(item, cells=cells, caption=f"{item.caption}. {note}".strip())
