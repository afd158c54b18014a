"""Graphs from tables, in a file or a DataFrame: finding the three columns, and reading ids and times."""

import numbers
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path

import numpy as np
import pandas as pd

from workbench.core.delimited import DelimitedTable, column_key, is_number, read_delimited
from workbench.core.errors import WorkbenchError, unknown_name
from workbench.motifs.durations import Clock, seconds_in
from workbench.motifs.graph import TemporalGraph, check_size
from workbench.motifs.timestamps import parse_dates, ticks_of_dates, ticks_of_numbers


def _id_names(stems: str) -> set[str]:
    return {
        stem + end for stem in stems.split() for end in ("", "id", "node", "nodeid", "account", "address")
    }


_TIME_STEMS = ("time", "timestamp", "ts", "t", "unixts", "unixtime", "epoch", "datetime", "date", "createdat")
_UNIT_OF_TIME_NAME = {
    **{stem + unit: unit for stem in _TIME_STEMS for unit in ("s", "seconds", "ms", "us", "ns")},
    **dict.fromkeys([*_TIME_STEMS, "times", "timestamps", "dates", "when", "sentat", "eventtime"]),
    "seconds": "s",
}
_NAMES = {
    "source": _id_names("source src from sender u") | {"node1"},
    "target": _id_names("target dst dest destination tgt to receiver recipient v") | {"node2"},
    "time": set(_UNIT_OF_TIME_NAME),
}
_NOT_TIMES = {"weight", "w", "value", "amount", "rating", "count", "label", "type"}
_MISSING_IDS = ("", "#N/A")


@dataclass(frozen=True)
class Options:
    """As `load_graph` describes them."""

    columns: Sequence[Hashable] | None = None
    header: bool | None = None
    time_unit: str | None = None
    time_format: str | None = None

    def __post_init__(self) -> None:
        if self.columns is not None and (
            not isinstance(self.columns, list | tuple) or len(self.columns) != 3
        ):
            raise WorkbenchError(f"columns lists the source, the target and the time, not {self.columns!r}.")
        if self.time_unit is not None:
            seconds_in(self.time_unit)


@dataclass(frozen=True)
class _Table:
    title: str
    frame: pd.DataFrame
    names: Sequence[Hashable] | None
    file: DelimitedTable | None = None

    def error(self, row: int, cause: str) -> WorkbenchError:
        if self.file is not None:
            return self.file.error(row, cause)
        return WorkbenchError(f"{self.title}, row {self.frame.index[row]}: {cause}.")

    def find(self, keys: set[str]) -> int | None:
        found = [i for i, name in enumerate(self.names or []) if column_key(str(name)) in keys]
        if len(found) > 1:
            rivals = " and ".join(repr((self.names or [])[i]) for i in found)
            raise WorkbenchError(f"{self.title} has both {rivals}; pass columns=(source, target, time).")
        return found[0] if found else None

    def numbers(self, column: int) -> np.ndarray:
        """From a column of text."""
        if self.file is not None:
            return self.file.numbers(column)
        text = self.frame.iloc[:, column].astype(str).str.strip()
        values = pd.to_numeric(text, errors="coerce")
        if (bad := values.isna().to_numpy()).any():
            raise self.error(
                int(bad.argmax()), f"the time {text[bad].iloc[0]!r} is not a number like the others"
            )
        return values.to_numpy()


def graph_from_file(path: Path, name: str, options: Options) -> TemporalGraph:
    named = {column_key(column) for column in options.columns or () if isinstance(column, str)}
    file = read_delimited(path, header=options.header, known_names=named.union(*_NAMES.values()))
    return _graph(_Table(str(path), file.frame, file.names, file), name, options)


def graph_from_frame(frame: pd.DataFrame, options: Options) -> TemporalGraph:
    if frame.shape[1] == 2 and frame.index.dtype.kind in "mM":
        frame = frame.reset_index(allow_duplicates=True)
    return _graph(_Table("The DataFrame", frame, list(frame.columns)), "DataFrame", options)


def _graph(table: _Table, name: str, options: Options) -> TemporalGraph:
    check_size(len(table.frame))
    source, target, time = (
        _given_columns(table, options.columns) if options.columns else _found_columns(table)
    )
    if table.file is not None and not len(table.frame):
        raise WorkbenchError(f"{table.title} has a header and no edges.")
    for role, column in zip(_NAMES, (source, target, time), strict=True):
        values = table.frame.iloc[:, column]
        missing = values.isna() if values.dtype.kind != "O" else values.isna() | values.isin(_MISSING_IDS)
        if missing.any():
            raise table.error(int(missing.to_numpy().argmax()), f"the {role} is missing")
    if options.time_unit is None and table.names:
        options = replace(options, time_unit=_UNIT_OF_TIME_NAME.get(column_key(str(table.names[time]))))
    ticks, clock = _times(table, time, options)
    ends = [_ids(table, column) for column in (source, target)]
    if ends[0].dtype != ends[1].dtype:
        ends = [_id_texts(end) for end in ends]
    places, ids = pd.factorize(pd.concat(ends, ignore_index=True))
    return TemporalGraph(places.astype(np.int32).reshape(2, -1).T, ticks, ids, clock, name)


def _given_columns(table: _Table, columns: Sequence[Hashable]) -> list[int]:
    width, positions = table.frame.shape[1], []
    for column in columns:
        if table.names and table.names.count(column) == 1:
            position: int | None = table.names.index(column)
        else:
            position = (
                int(column) if isinstance(column, numbers.Integral) else table.find({column_key(str(column))})
            )
        if position is None or position not in range(width):
            raise unknown_name("column", column, map(str, table.names or range(width)))
        positions.append(position)
    if len(set(positions)) < 3:
        raise WorkbenchError(f"columns must be three different ones, not {columns!r}.")
    return positions


def _found_columns(table: _Table) -> list[int]:
    """By header. Of exactly three columns, those with no known name take the roles left, in order."""
    width, found = table.frame.shape[1], [table.find(keys) for keys in _NAMES.values()]
    if width < 3:
        raise WorkbenchError(f"{table.title} has {width} columns, and needs a source, a target and a time.")
    dated = [i for i, dtype in enumerate(table.frame.dtypes) if dtype.kind in "mM"]
    if found[2] is None and len(dated) == 1:
        found[2] = dated[0]
    unknown = [role for role, position in zip(_NAMES, found, strict=True) if position is None]
    if unknown and (width > 3 or table.find(_NOT_TIMES) is not None):
        names = f" ({', '.join(map(str, table.names))})" if table.names else ""
        wanted = " or the ".join(unknown)
        raise WorkbenchError(
            f"{table.title} has {width} columns{names}, and no header says which is the {wanted}. "
            "Pass columns=(source, target, time), by name or by position from 0."
        )
    others = (position for position in range(width) if position not in found)
    return [next(others) if position is None else position for position in found]


def _ids(table: _Table, column: int) -> pd.Series:
    """Integers where they all are, and otherwise text."""
    ids = table.frame.iloc[:, column]
    if isinstance(ids.dtype, pd.CategoricalDtype):
        ids = ids.astype(ids.cat.categories.dtype)
    if ids.dtype.kind == "f":
        inexact = ids.abs() >= (2**53 if ids.dtype.itemsize >= 8 else 2**24)
        if inexact.any():
            row = int(inexact.to_numpy().argmax())
            raise table.error(
                row, f"the id {ids.iloc[row]} is a float too large to be exact; use integers or text"
            )
        if (ids % 1 == 0).all():
            return ids.astype(np.int64)
    return ids.astype(np.int64) if ids.dtype.kind == "i" else _id_texts(ids)


def _id_texts(ids: pd.Series) -> pd.Series:
    """So that 7, "7" and 7.0 are one vertex, while "007" is another."""
    return ids.astype(str).str.replace(r"^(-?\d+)\.0$", r"\1", regex=True)


def _times(table: _Table, column: int, options: Options) -> tuple[np.ndarray, Clock]:
    times = table.frame.iloc[:, column]
    if isinstance(times.dtype, pd.CategoricalDtype):
        times = times.astype(times.cat.categories.dtype)
    if not len(times):
        return np.empty(0, np.int64), Clock()
    if times.dtype == object and times.map(lambda time: isinstance(time, timedelta)).all():
        times = pd.to_timedelta(times)
    if times.dtype.kind in "mM" and not isinstance(times.dtype, pd.ArrowDtype):
        return ticks_of_dates(times)
    if times.dtype.kind in "iuf" and not options.time_format:
        values = times.to_numpy(getattr(times.dtype, "numpy_dtype", None))
        return ticks_of_numbers(values, options.time_unit, table.error)
    text = times.astype(str).str.strip()
    start = text.iloc[:1000]
    if not options.time_format and 2 * sum(map(is_number, start)) >= len(start):
        return ticks_of_numbers(table.numbers(column), options.time_unit, table.error)
    return ticks_of_dates(parse_dates(text, options.time_format, table.error))
