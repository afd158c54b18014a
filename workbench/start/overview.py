"""The README's table of studies and its plot, from the runs of record. `make readme` writes them."""

import re
import sys
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path

from workbench.core.errors import WorkbenchError
from workbench.core.files import write_atomically
from workbench.core.runs import load_run
from workbench.core.scorecard import counted
from workbench.core.style import files_of
from workbench.runner.finding import checked_run
from workbench.runner.guides import shipped_guide
from workbench.runner.report.reproduction import plot_reproduction
from workbench.runner.report.verdicts import Paper, findings_of, papers_of
from workbench.start.advice import studies

_TABLE = re.compile(r"(?<=<!-- `make readme` writes this table\. -->\n).*?(?=<!-- end -->)", re.DOTALL)


def _papers(checkout: Path, study: str) -> list[Paper]:
    run, guide = checked_run(checkout / "results/reference" / study), shipped_guide(study)
    return papers_of(run, findings_of(run, guide), guide)


def table_of_studies(checkout: Path) -> str:
    return "".join(f"{line}\n" for line in _lines(checkout))


def _lines(checkout: Path) -> Iterator[str]:
    yield "| Study | The papers' claims | Headline |\n|---|---|---|"
    verdicts: list[str] = []
    for study in studies().itertuples():
        folder = f"results/reference/{study.study}"
        run = load_run(checkout / folder)
        papers = {
            paper.name: [each.verdict for each in paper.findings] for paper in _papers(checkout, study.study)
        }
        verdicts += [verdict for found in papers.values() for verdict in found]
        cells = (
            f"**[{study.study}](docs/{study.study}.md)**<br>{study.purpose}",
            "<br>".join(f"**{paper}**: {counted(found)}" for paper, found in papers.items()),
            import_module(f"workbench.{study.study}.study.headline").headline(run.tables)
            + f" [Notebook]({folder}/notebook.ipynb)",
        )
        yield f"| {' | '.join(cells)} |"
    yield f"\nOf the papers' {len(verdicts)} claims: {counted(verdicts)}."


def with_table(readme: Path) -> str:
    """The README's text with today's table."""
    text, found = _TABLE.subn(lambda _: table_of_studies(readme.parent), readme.read_text(encoding="utf-8"))
    if not found:
        raise WorkbenchError(f"{readme} has lost the comments that mark its table of studies.")
    return text


def main(readme: Path) -> None:
    write_atomically(readme, with_table(readme))
    papers = [paper for study in studies().study for paper in _papers(readme.parent, study)]
    write_atomically(readme.parent / "docs/reproduction.png", files_of(plot_reproduction(papers))["png"])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
