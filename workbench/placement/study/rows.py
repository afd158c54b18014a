"""What tables and figures share about rows with a method's name, which may be anybody's."""

import pandas as pd

from workbench.core.checks import table_with
from workbench.core.errors import WorkbenchError
from workbench.core.rivals import OK
from workbench.placement.solving import METHODS

# How our own methods are shown, and in which order. Any other follows them, under its own name.
LABELS = {
    "cpu": "CPU alone",
    "gpu": "GPU alone",
    "random": "random search",
    "hsdag-paper": "HSDAG, paper's recipe",
    "placeto": "Placeto",
    "rnn": "RNN placer",
    "HOPE's own plan": "HOPE's own plan",
    "heft": "HEFT",
    "hsdag": "HSDAG, improved",
    "beam": "beam",
    "annealing": "annealing",
    "auto": "auto",
    "exact": "exact",
}
AT_ONCE, BEST_SINGLE = "auto, devices at once", "best single device"
TIED = {"Placeto, weights tied": "placeto", "RNN placer, weights tied": "rnn"}  # each to its reader
BEAM, BEAM_CONTROL, EQUAL_TIME = "beam", "beam, no network", "annealing, equal time"
HSDAG, HSDAG_CONTROL = "HSDAG, trained", "HSDAG, no network"
_OTHERS = (AT_ONCE, BEST_SINGLE, *TIED, BEAM_CONTROL, EQUAL_TIME, HSDAG, HSDAG_CONTROL)
OUR_NAMES = frozenset({*METHODS, *LABELS, *LABELS.values(), *_OTHERS})


def checked_table(name: str, table: pd.DataFrame, *columns: str) -> pd.DataFrame:
    """With its rows numbered anew, since appended ones may repeat a number."""
    return table_with(name, table, " ".join(columns)).reset_index(drop=True)


def checked_runs(runs: pd.DataFrame, name: str = "runs") -> pd.DataFrame:
    """With every column, of which a row that was added by hand may have only the first three."""
    runs = checked_table(name, runs, "phone", "method", "gap_pct")
    if runs[["phone", "method"]].isna().any(axis=None):
        raise WorkbenchError(f"Every row of {name} needs a phone and a method.")
    runs = runs.reindex(
        columns=["phone", "method", "gap_pct", "seed", "samples", "search_s", "input", "kind", "status"]
    )
    for column in ("gap_pct", "samples", "search_s"):
        try:
            runs[column] = pd.to_numeric(runs[column])
        except (TypeError, ValueError) as error:
            raise WorkbenchError(f"The column {column} of {name} must hold numbers: {error}.") from None
    runs = with_status(runs)
    return runs.assign(
        status=runs.status.mask(runs.gap_pct.isna() & (runs.status == OK), "failed: no gap_pct")
    )


def with_status(table: pd.DataFrame) -> pd.DataFrame:
    statuses = table.get("status", [OK] * len(table))
    return table.assign(status=[status if isinstance(status, str) else OK for status in statuses])


def summed_status(statuses: pd.Series) -> str:
    """Of a method's runs: the first that went wrong, and how many did."""
    faults = statuses[statuses != OK]
    return f"{faults.iloc[0]} ({len(faults)} of {len(statuses)} runs)" if len(faults) else OK


def in_order(methods: pd.Series) -> list[str]:
    """Each method once: ours, and then the others as they come."""
    present = dict.fromkeys(methods)
    return [*(method for method in LABELS if method in present), *(m for m in present if m not in LABELS)]
