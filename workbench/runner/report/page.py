"""Choosing what the page shows, and writing it with its exports."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import jinja2

from workbench import __version__
from workbench.core.errors import WorkbenchError
from workbench.core.files import write_atomically
from workbench.core.manifest import FILE_NAME
from workbench.runner.comparing import differing
from workbench.runner.finding import StoredRun, find_runs
from workbench.runner.guides import shipped_captions, shipped_guide
from workbench.runner.report import reproduction
from workbench.runner.report.items import Item, figure_item, table_item
from workbench.runner.report.sections import (
    Comparison,
    RunSection,
    SweepSection,
    comparison,
    run_section,
    sweep_section,
)
from workbench.runner.report.sweeps import find_sweeps, sweep_of
from workbench.runner.report.tables import cells_of
from workbench.runner.report.verdicts import Paper, counts_of, tally
from workbench.runner.wording import assignments

PAGE_NAME = "report.html"
_SIGNATURE = b'<meta name="generator" content="mlsys-workbench'
_SHOWN_ROWS = 200
# Beyond this weight of runs, further ones show their headline and scorecard only, so that a browser copes.
_FULL_RUNS_BYTES = 30 * 10**6
_TABLE_OVERHEAD_BYTES = 20_000
_DAMAGE = (WorkbenchError, OSError, KeyError, TypeError, ValueError, AttributeError)


@dataclass(frozen=True)
class Report:
    page: Path
    runs: int
    passed_over: dict[Path, str]
    leads: list[StoredRun]


@dataclass
class _Study:
    """One study's runs, by scale and then by age. The first speaks for the study."""

    name: str
    sections: list[RunSection] = field(default_factory=list)
    comparison: Comparison | None = None

    @property
    def leads(self) -> list[RunSection]:
        """The first run of each machine."""
        first: dict[str, RunSection] = {}
        for section in self.sections:
            first.setdefault(section.run.machine, section)
        return list(first.values())

    def labels(self) -> list[str]:
        """For each run, the parameters that tell it from the others."""
        everyone = [section.run.manifest["parameters"] for section in self.sections]
        shown = {"scale", *differing(everyone)}
        return [assignments({name: each[name] for name in each if name in shown}) for each in everyone]


def write_report(root: Path, out: Path | None = None) -> Report:
    """Write the page and its exports to `out`: by default `root`, or this folder if `root` is one run."""
    if not root.is_dir():
        raise WorkbenchError(f"{root} is not a folder. `workbench run` makes runs to report on.")
    out = out or (Path() if (root / FILE_NAME).exists() else root)
    _refuse_foreign_page(out / PAGE_NAME)
    runs, passed_over = find_runs(root)
    studies = _by_study(runs, passed_over)
    if not studies and not passed_over:
        raise WorkbenchError(f"{root} holds no runs. `workbench run` makes some.")
    sections = [section for study in studies for section in study.sections]
    papers = [paper for study in studies for paper in study.sections[0].papers]
    overview, sweeps = _overview(papers), list(_sweeps(root, sections, passed_over))
    for item in (
        *overview,
        *(item for section in sections for item in (*section.tables, *section.figures)),
        *(item for study in studies if study.comparison for item in study.comparison.tables),
        *(item for sweep in sweeps for item in sweep.items),
    ):
        item.export(out)
    page = _template().render(
        studies=studies,
        papers=papers,
        overview=overview,
        sweeps=sweeps,
        run_count=len(sections),
        machines=list(dict.fromkeys(section.run.machine for section in sections)),
        passed_over=passed_over,
        relative=lambda folder: os.path.relpath(folder, root),
    )
    write_atomically(out / PAGE_NAME, page.encode(errors="replace"))
    return Report(out / PAGE_NAME, len(sections), passed_over, [study.sections[0].run for study in studies])


def _refuse_foreign_page(path: Path) -> None:
    if path.is_file():
        with path.open("rb") as file:
            if _SIGNATURE not in file.read(1000):
                raise WorkbenchError(f"{path} is not a workbench report, and is kept; choose another --out.")


def _by_study(runs: list[StoredRun], passed_over: dict[Path, str]) -> list[_Study]:
    studies: dict[str, _Study] = {}
    guide_of, captions_of = cache(shipped_guide), cache(shipped_captions)
    spent_bytes, led = 0, set()
    for run in sorted(runs, key=lambda run: run.standing, reverse=True):
        name = run.manifest["study"]
        is_full = (name, run.machine) not in led or spent_bytes < _FULL_RUNS_BYTES
        try:
            section = run_section(run, guide_of(name), captions_of(name), is_full)
        except _DAMAGE as error:
            passed_over[run.folder] = f"damaged: {error}"
            continue
        items = [*section.tables, *section.figures]
        spent_bytes += sum(len(content) for item in items for content in item.files.values())
        spent_bytes += _TABLE_OVERHEAD_BYTES * len(section.tables)
        led.add((name, run.machine))
        studies.setdefault(name, _Study(name)).sections.append(section)
    for study in studies.values():
        study.comparison = comparison(study.sections) if len(study.sections) > 1 else None
    return [studies[name] for name in sorted(studies)]


def _overview(papers: Sequence[Paper]) -> list[Item]:
    """The plot, and the table of counts."""
    if not papers:
        return []
    counts = tally(papers)
    return [
        figure_item(("reproduction",), reproduction.CAPTION, reproduction.plot_reproduction(papers)),
        table_item(("reproduction",), "each paper's claims by verdict", counts, cells_of(counts)),
    ]


def _sweeps(
    root: Path, sections: Sequence[RunSection], passed_over: dict[Path, str]
) -> Iterator[SweepSection]:
    known = {section.run.manifest["id"]: section.run for section in sections}
    for folder, ids in find_sweeps(root).items():
        runs = [known[each] for each in ids if each in known]
        try:
            yield sweep_section(folder, sweep_of(runs), runs, len(ids) - len(runs))
        except _DAMAGE as error:
            passed_over[folder] = f"no means: {error if runs else 'its runs are not here'}"


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.globals.update(
        assignments=assignments, counts_of=counts_of, shown_rows=_SHOWN_ROWS, version=__version__
    )
    return environment.get_template("page.html")
