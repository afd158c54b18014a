"""A table as the text of its headings and cells, alike for the page, LaTeX and the terminal."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd

from workbench.core.display import three_digits
from workbench.runner.comparing import row_labels

_UNITS = {
    **{unit: unit for unit in ("s", "ms", "us", "ns")},
    **dict.fromkeys(["pct", "percent"], "%"),
    **{"kb": "kB", "mb": "MB", "gb": "GB", "mib": "MiB", "gib": "GiB", "uj": "µJ", "pj": "pJ", "mm2": "mm²"},
}
_ACRONYMS = "CPU GPU DGL DRAM FP4 FP8 FP32 GFLOP HEFT ILP IOMMU KL L1 L2 OpenVINO PRESTO PyG RMS SNIP TLB"
_SPELLING = {word.lower(): word for word in (*_ACRONYMS.split(), "TEACUPS", "TIMEST", "FLOPs", "MACs")}


@dataclass(frozen=True)
class Cells:
    names: list[str]
    is_numeric: list[bool]
    rows: list[tuple[str, ...]]

    @cached_property
    def headings(self) -> list[str]:
        return [heading_of(name) for name in self.names]

    def column(self, place: int) -> list[str]:
        return [row[place] for row in self.rows]

    def only(self, places: Sequence[int]) -> "Cells":
        names, is_numeric = [self.names[i] for i in places], [self.is_numeric[i] for i in places]
        return Cells(names, is_numeric, [tuple(row[i] for i in places) for row in self.rows])

    def label_places(self) -> list[int]:
        """The first columns that tell the rows apart."""
        table = pd.DataFrame(self.rows, columns=[str(place) for place in range(len(self.names))])
        return [int(name) for name in row_labels(table, table.columns)]

    def without_constants(self) -> tuple["Cells", str]:
        """The columns that vary, and a sentence on the others."""
        varied = [place for place in range(len(self.names)) if len(set(self.column(place))) > 1]
        if not varied:
            return self, ""
        pairs = enumerate(zip(self.headings, self.rows[0], strict=True))
        shared = "; ".join(f"{name}: {text}" for place, (name, text) in pairs if text and place not in varied)
        return self.only(varied), shared and f"In every row, {shared}."


def heading_of(name: str) -> str:
    """As "Median (ms)" for `median_ms`. A name with capitals or signs of its own stays as it is."""
    if not re.fullmatch(r"[a-z][a-z0-9_ ,%]*", name) or len(name) == 1 or name in _UNITS:
        return name
    words = [_SPELLING.get(word, word) for word in name.split("_")]
    if words[-1] in _UNITS and words[-2:-1] != ["per"]:
        words[-1] = f"({_UNITS[words[-1]]})"
    text = " ".join(words)
    return text[0].upper() + text[1:]


def cells_of(table: pd.DataFrame) -> Cells:
    """Fractions to three digits; whole numbers and text in full."""
    columns = [column for _, column in table.items()]
    has_mixed_units = "unit" in table and table["unit"].nunique() > 1
    return Cells(
        [str(name) for name in table.columns],
        [column.dtype.kind in "iuf" for column in columns],
        list(zip(*(_texts(column, has_mixed_units) for column in columns), strict=True)),
    )


def _texts(column: pd.Series, has_mixed_units: bool) -> list[str]:
    if column.dtype.kind != "f":
        return [text_of(value) for value in column.tolist()]
    values = column.astype(float).tolist()
    if str(column.name).startswith("published"):  # as its source gives it
        return [with_digits(value, 4) for value in values]
    if has_mixed_units or all(math.isnan(value) or value % 1 == 0 for value in values):
        return list(map(three_digits, values))
    return [f"{value:#.3g}" if 1e-3 <= abs(value) < 99.9 else three_digits(value) for value in values]


def text_of(value: Any) -> str:
    if isinstance(value, float):
        return three_digits(value)
    return "" if value is None or value is pd.NA or value is pd.NaT else str(value)


def with_digits(value: float, digits: int) -> str:
    """At most so many, unless the whole part has more."""
    return three_digits(value) if not 0 < abs(value) < 10**digits - 1 else f"{value:.{digits}g}"
