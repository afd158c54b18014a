"""The `workbench` command. It parses and prints; imports wait, so that `--help` is instant."""

from __future__ import annotations

import math
import os
import sys
from itertools import count
from pathlib import Path
from shlex import quote
from time import monotonic
from typing import TYPE_CHECKING, Annotated

import typer

from workbench.core.errors import WorkbenchError
from workbench.core.files import user_path
from workbench.runner.streams import outlive_readers

if TYPE_CHECKING:
    import pandas as pd

    from workbench.runner.execute import TableCallback
    from workbench.runner.studies import Study
    from workbench.runner.sweep import Result

app = typer.Typer(
    help="Make a model faster, or rebuild ML-systems papers' tables from their notebooks.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
data_app = typer.Typer(help="The catalogue of named data.", no_args_is_help=True, rich_markup_mode=None)
app.add_typer(data_app, name="data")

Scale = Annotated[str | None, typer.Option(help="smoke, quick (the default) or paper.")]
Parameters = Annotated[
    list[str] | None,
    typer.Option("--parameter", "-p", metavar="NAME VALUE", help="Set a notebook parameter; repeatable."),
]
Out = Annotated[Path | None, typer.Option(help="Where run folders go. Default: results/runs.")]
Timeout = Annotated[float | None, typer.Option(min=0, help="Seconds allowed for each run.")]


@app.command()
def optimize(
    model: Annotated[
        str, typer.Argument(help="A Hugging Face name or folder, an .onnx file, or file.py:function.")
    ],
    out: Annotated[Path | None, typer.Option(help="A new folder to save the result in.")] = None,
    inputs: Annotated[
        Path | None, typer.Option(help="An .npz file with an array for each input. Default: generated ones.")
    ] = None,
    validation: Annotated[
        Path | None, typer.Option(help="An .npz file like that, with many rows and perhaps `labels`.")
    ] = None,
    max_drop: Annotated[float, typer.Option(help="The accuracy that may be lost; 0.01 is a point.")] = 0.0,
    budget: Annotated[float, typer.Option(help="Seconds for the search.")] = 180.0,
) -> None:
    """Find the fastest way to run a model that keeps its answers."""
    from workbench.start.optimizing.command import optimize_named

    result = optimize_named(model, inputs, validation, max_drop, budget, out)
    _print_table("candidates", "", result.table.drop(columns=["low", "high"]).dropna(axis=1, how="all"))
    _say(f"\n{result!r}" + (f"\nLoad it with workbench.load_optimized({str(out)!r})." if out else ""))


@app.command("list")
def list_studies() -> None:
    """Show the studies and their parameters."""
    from workbench.runner.studies import find_studies

    for study in find_studies():
        print(f"{study.name}: {study.title}")
        for parameter in study.parameters.values():
            print(f"    {f'{parameter.name} = {parameter.default!r}':<24} {parameter.help}")


@app.command()
def run(
    studies: Annotated[list[str] | None, typer.Argument(help="Names or .ipynb files. Default: all.")] = None,
    scale: Scale = None,
    parameter: Parameters = None,
    out: Out = None,
    timeout: Timeout = None,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Print every table, as is done for a single study.")
    ] = False,
    with_report: Annotated[bool, typer.Option("--report", help="Write the report afterwards.")] = False,
) -> None:
    """Run notebooks through papermill. Of several, print each one's headline, and then the verdicts."""
    from workbench.core.manifest import default_out
    from workbench.runner.execute import run_study
    from workbench.runner.finding import checked_run
    from workbench.runner.report.terminal import verdicts
    from workbench.runner.studies import assign_parameters, find_studies

    found = find_studies(studies or [])
    assigned = assign_parameters(found, _by_name(parameter, scale))
    out, timeout_s = out and user_path(out), math.inf if timeout is None else timeout
    is_brief, folders, failures = len(found) > 1 and not verbose, [], []
    for place, (study, parameters) in enumerate(zip(found, assigned, strict=True), 1):
        _say(f"\n[{place}/{len(found)}] Running {study.name}" if len(found) > 1 else f"Running {study.name}")
        _mention_edited_copy(study)
        began, on_table = monotonic(), _headline_printer() if is_brief else _print_table
        outcome = run_study(study, parameters, out, timeout_s, on_table, is_quiet=is_brief)
        if outcome.status == "complete" and outcome.folder:
            took = f" ({monotonic() - began:.0f} s)" if is_brief else ""
            _say(f"\n{study.name}: complete, in {outcome.folder}{took}")
            folders.append(outcome.folder)
            continue
        kept = f"\nWhat it had finished is in {outcome.folder}" if outcome.folder else ""
        print(f"\n{study.name}: {outcome.status}: {outcome.cause}{kept}", file=sys.stderr)
        if outcome.status == "interrupted":
            raise typer.Exit(130)
        failures.append(f"{study.name} {outcome.status}")
    if len(found) > 1:
        _say("; ".join([f"\n{len(folders)} of {len(found)} runs are complete", *failures]) + ".")
        for line in verdicts([checked_run(folder) for folder in folders]):
            _say(line)
    if with_report and folders:
        _write_report(out or default_out(), None, says_verdicts=len(found) == 1)
    elif len(found) > 1 and folders:
        where = f" {quote(str(out))}" if out else ""
        _say(f"For every table and figure on one page: workbench report{where}")
    raise typer.Exit(1 if failures else 0)


@app.command()
def sweep(
    study_name: Annotated[str, typer.Argument(metavar="STUDY", help="A name or an .ipynb file.")],
    grid: Annotated[
        list[str],
        typer.Option("--grid", "-g", metavar="NAME=A,B", help="Values to try, as seed=0,1,2; repeatable."),
    ],
    scale: Scale = None,
    parameter: Parameters = None,
    out: Out = None,
    timeout: Timeout = None,
    slurm: Annotated[bool, typer.Option("--slurm", help="Run as a job array on exclusive nodes.")] = False,
    time: Annotated[int | None, typer.Option(min=1, help="Slurm: minutes a job. Default: 120.")] = None,
    partition: Annotated[str | None, typer.Option(help="Slurm: the partition.")] = None,
    account: Annotated[str | None, typer.Option(help="Slurm: the account to charge.")] = None,
    qos: Annotated[str | None, typer.Option(help="Slurm: the quality of service.")] = None,
    constraint: Annotated[str | None, typer.Option(help="Slurm: features that nodes must have.")] = None,
    gres: Annotated[str | None, typer.Option(help="Slurm: generic resources, as gpu:1.")] = None,
    mem: Annotated[str | None, typer.Option(help="Slurm: memory a job, as 32G.")] = None,
    cpus: Annotated[int | None, typer.Option(min=1, help="Slurm: CPUs to use. Default: the node's.")] = None,
    max_jobs: Annotated[int | None, typer.Option(min=1, help="Slurm: jobs at once. Default: 256.")] = None,
) -> None:
    """Run a grid of parameters and merge its tables. Run it again to resume."""
    from workbench.core.manifest import default_out
    from workbench.runner.grid import grid_points
    from workbench.runner.slurm import Cluster, sweep_on_slurm
    from workbench.runner.studies import find_studies
    from workbench.runner.sweep import merge, sweep_here

    (study,) = find_studies([study_name])
    points = grid_points(study, grid, _by_name(parameter, scale))
    out = user_path(out or default_out()).absolute()
    timeout_s = math.inf if timeout is None else timeout
    cluster = Cluster(time, partition, account, qos, constraint, gres, mem, cpus, max_jobs)
    if not slurm and cluster != Cluster():
        raise WorkbenchError("Slurm's options need --slurm.")
    _mention_edited_copy(study)

    results, was_interrupted = [], False
    try:
        for result in (
            sweep_on_slurm(study, points, out, timeout_s, cluster, _say)
            if slurm
            else sweep_here(study, points, out, timeout_s, _say)
        ):
            results.append(result)
            _print_result(f"{len(results)}/{len(points)}", result)
            was_interrupted = result.outcome.status == "interrupted"
    except KeyboardInterrupt:
        was_interrupted = True
    for path, table in list(merge(study, points, results, out).items())[:1]:
        _print_table(path.stem, "", table)
        _say(f"\nThe merged table is {path}; the study's other tables are merged beside it.")
        _say("For means over seeds with intervals, use `workbench report` or `workbench.load_sweep`.")
    complete = sum(result.outcome.status == "complete" for result in results)
    reused = sum(result.reused for result in results)
    _say(f"{complete} of {len(points)} runs are complete ({reused} from before).")
    if complete < len(points):
        _say("The same command runs the rest.")
        raise typer.Exit(130 if was_interrupted else 1)


@app.command()
def report(
    folder: Annotated[Path | None, typer.Argument(help="A folder of runs. Default: results/runs.")] = None,
    out: Annotated[
        Path | None, typer.Option(help="The folder to write to. Default: that of the runs.")
    ] = None,
) -> None:
    """Write one HTML page over a folder of runs, and export its tables and figures."""
    from workbench.core.manifest import default_out

    _write_report(user_path(folder or default_out()), out and user_path(out), says_verdicts=True)


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def lab(context: typer.Context) -> None:
    """Copy the notebooks to ./notebooks, keeping your edits, and open JupyterLab.

    Options go to JupyterLab, as in: workbench lab --no-browser --port 8899
    """
    from workbench.runner.lab import copy_notebooks, open_lab

    root = Path.cwd().parent if Path.cwd().name == "notebooks" else Path.cwd()
    copy_notebooks(root / "notebooks", _say)
    open_lab(root, context.args)


@data_app.command("list")
def list_data() -> None:
    """Show the named data sets and where each one lies."""
    from workbench.core.catalogue import catalogue, location

    print(f"{'name':<25}{'MB':>6}  {'found in':<16}{'licence':<15}description")
    for item in catalogue().values():
        size_mb = item.size_bytes / 1e6
        print(f"{item.name:<25}{size_mb:>6.1f}  {location(item):<16}{item.licence:<15}{item.description}")


@data_app.command("fetch")
def fetch_data(names: Annotated[list[str], typer.Argument(help="Names from `workbench data list`.")]) -> None:
    """Download data sets into the cache, checking their hashes."""
    from workbench.core.catalogue import dataset_named, fetch

    exit_code = 0
    for dataset in [dataset_named(name) for name in names]:
        try:
            print(f"{dataset.name}: in {fetch(dataset.name)[0].parent}. Please cite: {dataset.citation}")
        except WorkbenchError as error:
            print(f"error: {error}", file=sys.stderr)
            exit_code = 1
    raise typer.Exit(exit_code)


def _say(text: str) -> None:
    print(text, flush=True)


def _write_report(folder: Path, out: Path | None, says_verdicts: bool) -> None:
    from workbench.runner.report.items import EXPORTS_NAME
    from workbench.runner.report.page import write_report
    from workbench.runner.report.terminal import verdicts

    written = write_report(folder, out)
    for run_folder, why in written.passed_over.items():
        print(f"Passed over {run_folder}: {why}", file=sys.stderr)
    if not written.runs:
        raise WorkbenchError(f"No run is complete and whole; {written.page} lists them.")
    for line in verdicts(written.leads) if says_verdicts else ():
        _say(line)
    _say(f"CSV, LaTeX, PNG and PDF files are in {written.page.with_name(EXPORTS_NAME)}.")
    _say(f"Wrote {written.page} (runs: {written.runs}).")


def _mention_edited_copy(study: Study) -> None:
    from workbench.runner.studies import edited_copy

    if copy := edited_copy(study):
        _say(f"This is the notebook as shipped. To run your edited copy, name it: {copy}")


def _print_result(position: str, result: Result) -> None:
    from workbench.runner.wording import assignments

    outcome, start = result.outcome, f"[{position}] {assignments(result.point.varied)}"
    if outcome.status == "complete":
        _say(f"{start}: {'already ' if result.reused else ''}complete, in {outcome.folder}")
    else:
        print(f"{start}: {outcome.status}: {outcome.cause}", file=sys.stderr, flush=True)


def _by_name(assignments: list[str] | None, scale: str | None) -> dict[str, str]:
    given: dict[str, str] = {}
    for assignment in [*(assignments or []), *([] if scale is None else [f"scale={scale}"])]:
        name, equals, value = assignment.partition("=")
        if not equals:
            raise WorkbenchError(f"Parameter {name} has no value; write -p NAME VALUE.")
        if given.setdefault(name, value) != value:
            raise WorkbenchError(f"Parameter {name} is given twice: {given[name]!r} and {value!r}.")
    return given


def _print_table(name: str, caption: str, table: pd.DataFrame) -> None:
    from workbench.runner.report.terminal import whole_table

    _say(whole_table(name, caption, table))


def _headline_printer() -> TableCallback:
    """Prints a run's first table alone."""
    from workbench.runner.report.tables import cells_of
    from workbench.runner.report.terminal import brief_table

    places = count()

    def print_first(name: str, caption: str, table: pd.DataFrame) -> None:
        if next(places) == 0:
            _say("\n" + brief_table(name, caption, cells_of(table)))

    return print_first


def _joined_parameters(arguments: list[str]) -> list[str]:
    """Turn `-p NAME VALUE` into `-p NAME=VALUE`: Typer cannot repeat an option that takes two values."""
    joined: list[str] = []
    for argument in arguments:
        if len(joined) >= 2 and joined[-2] in ("-p", "--parameter") and "=" not in joined[-1]:
            joined[-1] += f"={argument}"
        else:
            joined.append(argument)
    return joined


def main() -> None:
    try:
        with outlive_readers():
            if os.name != "posix" and sys.argv[1:2] in (["run"], ["sweep"], ["lab"]):
                raise WorkbenchError(f"`workbench {sys.argv[1]}` needs a POSIX system; on Windows, use WSL.")
            app(_joined_parameters(sys.argv[1:]), prog_name="workbench")
    except (WorkbenchError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
