"""Several runs as one table: the facts that tell them apart, and their rows stacked and matched."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd

from workbench.core.display import three_digits
from workbench.core.table_files import read_table
from workbench.runner.finding import StoredRun
from workbench.runner.wording import as_typed


def parameters_of(run: StoredRun) -> dict[str, str]:
    return {name: as_typed(value) for name, value in run.manifest["parameters"].items()}


def setting_of(run: StoredRun) -> dict[str, str]:
    """What went into a run."""
    return {
        "machine": run.machine,
        **{f"parameter {name}": value for name, value in parameters_of(run).items()},
        **{f"code {name}": digest[:8] for name, digest in run.manifest["code"].items()},
        **{f"data {name}": digest[:8] for name, digest in run.manifest["data"].items()},
    }


def outcomes_of(run: StoredRun) -> dict[str, str]:
    """Our figure and verdict for each claim."""
    entry = run.manifest["tables"].get("scorecard")
    return {
        claim.claim: f"{three_digits(pd.to_numeric(claim.ours, errors='coerce'))} {claim.unit} "
        f"({claim.kind}, {claim.verdict})"
        for claim in (read_table(run.folder, entry) if entry else pd.DataFrame()).itertuples()
    }


def differing(facts: Sequence[Mapping[str, Any]]) -> list[str]:
    """The names on which the runs do not all agree."""
    names = dict.fromkeys(name for each in facts for name in each)
    return [name for name in names if any(each.get(name) != facts[0].get(name) for each in facts)]


def stacked(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Every column of any table. Whole numbers stay whole where other runs leave gaps."""
    columns = {}
    for name in dict.fromkeys(name for table in tables for name in table):
        parts = [table[name] if name in table else pd.Series(None, table.index, object) for table in tables]
        column = pd.concat([part.astype(object) for part in parts], ignore_index=True)
        kind = pd.api.types.infer_dtype(column.dropna())
        if kind in ("floating", "mixed-integer-float"):
            columns[name] = column.where(column.notna()).astype(float)
        else:
            columns[name] = column.where(column.notna()) if column.hasnans else column.infer_objects()
    return pd.DataFrame(columns)


def unused_name(name: str, taken: Iterable[str], prefix: str = "sweep_") -> str:
    """For a column of ours beside a study's own."""
    names = set(taken)
    while name in names:
        name = prefix + name
    return name


def row_labels(table: pd.DataFrame, candidates: Iterable[str], within: Sequence[str] = ()) -> list[str]:
    """The first of the `candidates` that tell apart the rows which agree in the columns `within`."""
    chosen: list[str] = []
    repeats = int(table.duplicated(within).sum()) if within else len(table) - 1
    for name in candidates:
        if repeats > 0 and (left := int(table.duplicated([*within, *chosen, name]).sum())) < repeats:
            chosen.append(name)
            repeats = left
    return chosen
