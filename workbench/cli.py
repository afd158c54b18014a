"""The `workbench` command. It parses and prints; imports wait, so that `--help` is instant."""

from __future__ import annotations

import math
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from workbench.core.errors import WorkbenchError

if TYPE_CHECKING:
    import pandas as pd

_PRINTED_ROWS = 30

app = typer.Typer(
    help="Rebuild ML-systems papers' tables from their notebooks.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
data_app = typer.Typer(help="The catalogue of named data.", no_args_is_help=True, rich_markup_mode=None)
app.add_typer(data_app, name="data")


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
    scale: Annotated[str | None, typer.Option(help="smoke, quick (the default) or paper.")] = None,
    parameter: Annotated[
        list[str] | None,
        typer.Option("--parameter", "-p", metavar="NAME VALUE", help="Set a notebook parameter; repeatable."),
    ] = None,
    out: Annotated[Path | None, typer.Option(help="Where run folders go. Default: results/runs.")] = None,
    timeout: Annotated[float | None, typer.Option(min=0, help="Seconds allowed for each study.")] = None,
) -> None:
    """Run notebooks through papermill, printing each table as it finishes."""
    from workbench.runner.execute import run_study
    from workbench.runner.studies import assign_parameters, find_studies

    found = find_studies(studies or [])
    assigned = assign_parameters(
        found, _by_name([*(parameter or []), *([f"scale={scale}"] if scale else [])])
    )
    exit_code = 0
    for study, parameters in zip(found, assigned, strict=True):
        print(f"Running {study.name}", flush=True)
        outcome = run_study(study, parameters, out, math.inf if timeout is None else timeout, _print_table)
        if outcome.status == "complete":
            print(f"\n{study.name}: complete, in {outcome.folder}", flush=True)
            continue
        kept = f"\nWhat it had finished is in {outcome.folder}" if outcome.folder else ""
        print(f"\n{study.name}: {outcome.status}: {outcome.cause}{kept}", file=sys.stderr)
        if outcome.status == "interrupted":
            raise typer.Exit(130)
        exit_code = 1
    raise typer.Exit(exit_code)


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


def _by_name(assignments: list[str]) -> dict[str, str]:
    given: dict[str, str] = {}
    for assignment in assignments:
        name, equals, value = assignment.partition("=")
        if not equals:
            raise WorkbenchError(f"Parameter {name} has no value; write -p NAME VALUE.")
        if given.setdefault(name, value) != value:
            raise WorkbenchError(f"Parameter {name} is given twice: {given[name]!r} and {value!r}.")
    return given


def _print_table(name: str, caption: str, table: pd.DataFrame) -> None:
    text = table.to_string(
        index=False, max_rows=_PRINTED_ROWS, max_colwidth=60, na_rep="", float_format=_three_digits
    )
    print(
        f"\n\n== {name}{f': {caption}' if caption else ''}\n{text if len(table) else '(no rows)'}", flush=True
    )


def _three_digits(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"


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
        app(_joined_parameters(sys.argv[1:]), prog_name="workbench")
    except WorkbenchError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
