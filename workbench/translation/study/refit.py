"""Writes fits.json again, for all papers or for those named:

python -m workbench.translation.study.refit [PAPER ...]
"""

import json
import sys

from workbench.translation.study.fitting import FITS, fit, frozen
from workbench.translation.study.papers import PAPERS


def main(papers: list[str]) -> None:
    for paper in papers or PAPERS:
        found = fit(paper)
        print(paper, "has misfits of", ", ".join(f"{each['misfit']:.2f}" for each in found), flush=True)
        fits = (frozen() if FITS.exists() else {}) | {paper: found}
        lines = [
            f"{json.dumps(name)}: [\n " + ",\n ".join(map(json.dumps, fits[name])) + "\n]"
            for name in PAPERS
            if name in fits
        ]
        FITS.write_text("{" + ",\n".join(lines) + "}\n", encoding="utf-8")


if __name__ == "__main__":
    main(sys.argv[1:])
