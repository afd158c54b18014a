"""Opening a sweep: which runs it holds, and what was varied."""

import os
import re
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from workbench.core.checks import listed
from workbench.core.errors import WorkbenchError, unknown_name
from workbench.core.files import input_path
from workbench.core.table_files import read_table
from workbench.runner.comparing import differing, parameters_of, unused_name
from workbench.runner.finding import StoredRun, checked_run
from workbench.runner.report.latex import latex_of
from workbench.runner.report.seeds import Means, means_over_seeds
from workbench.runner.report.seeds_plot import plot_means
from workbench.runner.wording import as_cell

SWEEPS_NAME = "sweeps"
_RUN_ID = re.compile(r"\d{8}-\d{6}-[0-9a-f]{8}")
Names = str | Sequence[str] | None


@dataclass(frozen=True)
class Sweep:
    """The runs of one study over a grid. Get one from `load_sweep`.

    A mean is over the runs that differ only in their seed, with Student's 95% interval. Runs from two
    machines are never averaged. The methods take:

    - `table`: a table's name; by default the headline.
    - `columns`: what to average; by default every column of numbers, but for the ends of intervals.
    - `by`: the columns that name a row of the table; by default the first that tell a run's rows apart.

    Attributes:
        study: the study's name.
        swept: the parameters that were varied, other than the seed.
        over: the parameter that is averaged over.

    Example:
        >>> import pandas as pd
        >>> import workbench
        >>> def run(width, seed):
        ...     writer = workbench.start_run("toy", {"width": width, "seed": seed}, out="runs")
        ...     writer.table("headline", pd.DataFrame({"time_ms": [width + seed / 10]}))
        ...     return writer.finish()
        >>> sweep = workbench.load_sweep([run(width, seed) for width in (8, 16) for seed in range(3)])
        >>> sweep.means().round(2)
           width quantity  mean    low   high  seeds
        0      8  time_ms   8.1   7.85   8.35      3
        1     16  time_ms  16.1  15.85  16.35      3
        >>> sweep.plot().savefig("widths.pdf")
        >>> r"$8.10 \\pm 0.25$" in sweep.latex()
        True
    """

    study: str
    swept: list[str]
    over: str
    _runs: list[StoredRun] = field(repr=False)

    def means(self, table: str | None = None, columns: Names = None, by: Names = None) -> pd.DataFrame:
        """A row for each point, row of the table and `quantity`, with `mean`, `low`, `high` and `seeds`.

        The table's text stays. Where the seeds differ in it, as when one failed a check, each is counted.
        """
        return averaged(self, table, columns, by).to_frame()

    def plot(
        self, table: str | None = None, columns: Names = None, by: Names = None, across: str | None = None
    ) -> Figure:
        """Up to six of the means with error bars, against the swept parameter `across`."""
        return plot_means(averaged(self, table, columns, by), across)

    def latex(self, table: str | None = None, columns: Names = None, by: Names = None) -> str:
        """A booktabs table of each mean ± half its interval, which fits an article's text."""
        return latex_of(averaged(self, table, columns, by).to_cells(), caption_of(self, table))


def caption_of(sweep: Sweep, table: str | None = None) -> str:
    text = f"{table or 'headline'} of {sweep.study}, mean over {sweep.over} ± half of Student's 95% interval"
    return text + "; smoke runs, whose timings mean nothing" * any(
        run.scale == "smoke" for run in sweep._runs
    )


def averaged(sweep: Sweep, table: str | None = None, columns: Names = None, by: Names = None) -> Means:
    known = dict.fromkeys(name for run in sweep._runs for name in run.manifest["tables"])
    table = next(iter(known)) if table is None else table
    if table not in known:
        raise unknown_name("table", table, known)
    runs = [run for run in sweep._runs if table in run.manifest["tables"]]
    points: list[dict[str, object]] = [
        {name: as_cell(run.manifest["parameters"].get(name)) for name in sweep.swept} for run in runs
    ]
    if len({run.machine for run in runs}) > 1:
        for point, run in zip(points, runs, strict=True):
            point[unused_name("machine", sweep.swept)] = run.manifest["machine"]["id"]
    tables = [read_table(run.folder, run.manifest["tables"][table]) for run in runs]
    return means_over_seeds(tables, points, sweep.over, _names("columns", columns), _names("by", by))


def _names(argument: str, names: Names) -> list[str] | None:
    return None if names is None else [names] if isinstance(names, str) else listed(argument, names)


def sweep_of(runs: Sequence[StoredRun], over: str = "seed") -> Sweep:
    """Of runs that repeat each other, the newest counts."""
    if len(studies := {run.manifest["study"] for run in runs}) != 1:
        raise WorkbenchError(
            f"A sweep holds runs of one study, not of {', '.join(sorted(studies)) or 'none'}."
        )
    newest: dict[str, StoredRun] = {}
    for run in runs:
        point = repr((run.machine, sorted(parameters_of(run).items())))
        newest[point] = max(run, newest.get(point, run), key=lambda each: each.standing)
    swept = [name for name in differing([parameters_of(run) for run in runs]) if name != over]
    return Sweep(studies.pop(), swept, over, list(newest.values()))


def run_ids(folder: Path) -> list[str]:
    """In the grid's order, from the merged tables that `workbench sweep` left in the folder."""
    tables = [path.read_text(encoding="utf-8", errors="replace") for path in sorted(folder.glob("*.csv"))]
    # A row has its run and machine after the grid's values.
    found = [re.findall(rf"(?:^|,)({_RUN_ID.pattern}),\w+,", text, re.MULTILINE) for text in tables]
    return list(dict.fromkeys(run for ids in sorted(found, key=lambda ids: -len(set(ids))) for run in ids))


def find_sweeps(root: Path) -> dict[Path, list[str]]:
    """Each sweep's runs. One that was extended later is left out, and so is a copy."""
    folders = sorted(path for path in root.glob(f"**/{SWEEPS_NAME}/*") if path.parents[1].name != "exports")
    kept: dict[Path, list[str]] = {}
    for folder, ids in sorted(((each, run_ids(each)) for each in folders), key=lambda each: -len(each[1])):
        if ids and not any(set(ids) <= set(other) for other in kept.values()):
            kept[folder] = ids
    return kept


def load_sweep(folder: str | Path | Iterable[str | Path], over: str = "seed") -> Sweep:
    """Open a sweep, for its means over seeds as a table, a plot or LaTeX.

    Args:
        folder: the folder of merged tables that `workbench sweep` names at its end; its `--out`, if that
            holds one sweep; or a list of run folders.
        over: the parameter to average over.

    Returns:
        The `Sweep`.

    Example:
        >>> import workbench
        >>> folders = [workbench.start_run("toy", {"n": n, "seed": 0}, out="runs").finish() for n in (1, 2)]
        >>> workbench.load_sweep(folders)
        Sweep(study='toy', swept=['n'], over='seed')
    """
    if isinstance(folder, str | os.PathLike):
        folders = _run_folders(input_path(folder))
    else:
        folders = [input_path(each) for each in listed("folder", folder)]
    runs = []
    for each in folders:
        try:
            runs.append(checked_run(each))
        except WorkbenchError as error:
            raise WorkbenchError(f"{each} cannot enter the sweep: {error}") from error
    if over != "seed" and runs and over not in runs[0].manifest["parameters"]:
        raise unknown_name("parameter", over, runs[0].manifest["parameters"])
    codes = [run.manifest["code"] for run in runs]
    if shared := [name for name in differing(codes) if all(name in code for code in codes)]:
        warnings.warn(f"These runs were made with different code: {', '.join(shared)}.", stacklevel=2)
    return sweep_of(runs, over)


def _run_folders(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise WorkbenchError(f"{folder} is not a folder.")
    own = run_ids(folder) if folder.resolve().parent.name == SWEEPS_NAME else []
    sweeps = {folder: own} if own else find_sweeps(folder)
    if not sweeps:
        raise WorkbenchError(
            f"{folder} holds no sweep. Make one with `workbench sweep`, or list run folders."
        )
    if len(sweeps) > 1:
        raise WorkbenchError(f"{folder} holds several sweeps; name one of {', '.join(map(str, sweeps))}.")
    ((found, ids),) = sweeps.items()
    out, study = found.resolve().parents[1], found.resolve().name.rpartition("-")[0]
    return [out / study / run for run in ids]
