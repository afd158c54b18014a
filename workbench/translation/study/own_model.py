"""The user's own model or trace, under every design."""

from typing import Any

import numpy as np
import pandas as pd

from workbench.core.errors import WorkbenchError
from workbench.core.user_code import load_model
from workbench.translation import Trace
from workbench.translation import trace as trace_model
from workbench.translation.study.running import gains
from workbench.translation.tracing.stored import Stored

_CLEAR_CHANGE = 0.02


def load_own(model: str, trace_file: str, **options: Any) -> Trace | None:
    """The trace that the notebook's parameters name, if any. `options` go to `translation.trace`."""
    if model and trace_file:
        raise WorkbenchError("Set model or trace_file, not both.")
    if model:
        return trace_model(*load_model(str(model)), **options)
    return Trace.from_file(trace_file) if trace_file else None


def sizes_of(trace: Trace) -> dict[str, int]:
    """What a stored trace fixes of a machine: its page size and its number of compute units."""
    stored = [source for source in trace.sources if isinstance(source, Stored)]
    if not stored:
        return {}
    return {
        "cus": max(each.cus for each in stored),
        "page_bytes": max(each.page_bytes or 4096 for each in stored),
    }


def race(trace: Trace) -> pd.DataFrame:
    """Each design against the baseline of its paper's preset. `on_networks` uses the fitted machines."""
    if not isinstance(trace, Trace):
        raise WorkbenchError(f"trace must be a translation.Trace, not a {type(trace).__name__}.")
    table = gains({"own": (trace, sizes_of(trace))}, ["case"]).drop(columns="case")
    return with_verdicts(table)


def with_verdicts(table: pd.DataFrame) -> pd.DataFrame:
    clear = [table.speedup > 1 + _CLEAR_CHANGE, table.speedup < 1 - _CLEAR_CHANGE, table.speedup.isna()]
    table.insert(table.shape[1] - 1, "verdict", np.select(clear, ["faster", "slower", ""], "no gain"))
    return table
