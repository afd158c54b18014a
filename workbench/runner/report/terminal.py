"""Tables and verdicts as text for the terminal."""

import shutil
import textwrap
from collections.abc import Iterator, Sequence

import pandas as pd

from workbench.core.display import three_digits
from workbench.core.scorecard import counted
from workbench.runner.finding import StoredRun, find_runs, records_folder
from workbench.runner.guides import shipped_guide
from workbench.runner.report.tables import Cells
from workbench.runner.report.verdicts import Paper, findings_of, papers_of

_WHOLE_ROWS, _BRIEF_ROWS, _BRIEF_CELL = 30, 16, 36


def _title(name: str, caption: str) -> str:
    return f"== {name}{f': {caption}' if caption else ''}"


def whole_table(name: str, caption: str, table: pd.DataFrame) -> str:
    text = table.to_string(
        index=False, max_rows=_WHOLE_ROWS, max_colwidth=60, na_rep="", float_format=three_digits
    )
    return f"\n\n{_title(name, caption)}\n{text if len(table) else '(no rows)'}"


def brief_table(name: str, caption: str, cells: Cells) -> str:
    """The first rows, within the terminal's width. Further columns go below, with the rows' labels."""
    width, (cells, note) = shutil.get_terminal_size((110, 24)).columns, cells.without_constants()
    rows = [
        tuple(text if len(text) <= _BRIEF_CELL else text[: _BRIEF_CELL - 3] + "..." for text in row)
        for row in cells.rows
    ]
    table = pd.DataFrame(rows[:_BRIEF_ROWS], columns=cells.names)
    labels = [cells.names[place] for place in cells.label_places()]
    if 0 < len(labels) < len(cells.names):
        table = table.set_index(labels)
    text = table.to_string(line_width=width, index=table.index.names != [None], sparsify=False)
    if len(rows) > _BRIEF_ROWS:
        note = f"The first {_BRIEF_ROWS} of {len(rows)} rows. {note}"
    lines = [line.rstrip(" \\") for line in text.splitlines()] if rows else ["(no rows)"]
    return "\n".join([*textwrap.wrap(_title(name, caption), width), *lines, *textwrap.wrap(note, width)])


def verdicts(runs: Sequence[StoredRun]) -> Iterator[str]:
    """The lines that sum up runs of different studies."""
    papers, targets = _judged(runs)
    is_small = any(paper.run.scale in ("smoke", "quick") for paper in papers)
    if is_small and all(list(paper.counts) == ["not comparable"] for paper in papers):
        yield "These runs judge no paper's claim: that takes --scale paper."
        studies = {run.manifest["study"] for run in runs}
        records = [run for run in find_runs(records_folder())[0] if run.manifest["study"] in studies]
        yield from _by_paper(_judged(records)[0], "In the stored runs of record (results/reference), of")
        return
    yield from _by_paper(papers, "Of")
    if targets:
        yield f"Of our own {len(targets)} target{'s' * (len(targets) > 1)}: {counted(targets)}."
    if is_small:
        yield "Most claims are judged only at --scale paper."


def _judged(runs: Sequence[StoredRun]) -> tuple[list[Paper], list[str]]:
    """The papers, and the verdicts on our targets."""
    papers, targets = [], []
    for run in runs:
        guide = shipped_guide(run.manifest["study"])
        findings = findings_of(run, guide)
        papers += papers_of(run, findings, guide)
        targets += [finding.verdict for finding in findings if finding.origin == "target"]
    return papers, targets


def _by_paper(papers: Sequence[Paper], opening: str) -> Iterator[str]:
    names = [f"{paper.name} ({paper.run.manifest['study']})" for paper in papers]
    if claims := [finding.verdict for paper in papers for finding in paper.findings]:
        yield f"{opening} the papers' {len(claims)} claim{'s' * (len(claims) > 1)}: {counted(claims)}."
    for name, paper in zip(names, papers, strict=True):
        yield f"  {name:<{max(map(len, names))}}  {counted(each.verdict for each in paper.findings)}"
