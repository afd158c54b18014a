"""Graphs from tables, in a file or a DataFrame: finding the three columns, and reading ids and times."""

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import numpy as np
import pandas as pd

from workbench.core.delimited import read_delimited
from workbench.core.edge_columns import END_NAMES, find_ends, heed_comment, in_order, named_keys
from workbench.core.edge_lists import is_parquet, node_ids, read_parquet, require_filled
from workbench.core.errors import WorkbenchError
from workbench.core.user_tables import Table, is_number
from workbench.motifs.durations import SECONDS_IN, Clock, seconds_in
from workbench.motifs.graph import TemporalGraph, check_size
from workbench.motifs.timestamps import compact_format, parse_dates, ticks_of_dates, ticks_of_numbers

_TIME_STEMS = ("time", "timestamp", "ts", "t", "unixts", "unixtime", "epoch", "datetime", "date", "createdat")
_UNIT_OF_TIME_NAME = {
    **{stem + unit: unit for stem in _TIME_STEMS for unit in ("s", "seconds", "ms", "us", "ns")},
    **dict.fromkeys([*_TIME_STEMS, "times", "timestamps", "dates", "when", "sentat", "eventtime"]),
    "seconds": "s",
}
_TIME_NAMES = set(_UNIT_OF_TIME_NAME)
_NOT_TIMES = {"weight", "w", "value", "amount", "rating", "count", "label", "type"}
_TIME_WORDS = {"time", "ts", "date", "at", "year", "month", "week", "day", "hour", "minute", "second"}
_NOT_CLOCKS = {"end", "stop", "travel", "trip", "wait", "talk", "elapsed", "total", "response", "run", "lead"}
_LEAST_UNIX_TIME = 10**8  # 1973; as minutes, 190 years
_CLOCK_ALONE = re.compile(r"\d\d?:\d\d[^/]*")


@dataclass(frozen=True)
class Options:
    """As `load_graph` describes them."""

    columns: Sequence[Hashable] | None = None
    header: bool | None = None
    time_unit: str | None = None
    time_format: str | None = None
    text_ids: bool = False

    def __post_init__(self) -> None:
        if self.columns is not None and (
            not isinstance(self.columns, list | tuple) or len(self.columns) != 3
        ):
            raise WorkbenchError(f"columns lists the source, the target and the time, not {self.columns!r}.")
        if self.time_unit is not None:
            seconds_in(self.time_unit)


def graph_from_file(path: Path, name: str, options: Options) -> TemporalGraph:
    known_names = END_NAMES | _TIME_NAMES | named_keys(options.columns)
    table = (
        read_parquet(path)
        if is_parquet(path)
        else read_delimited(path, header=options.header, known_names=known_names)
    )
    if not len(table.frame):
        raise WorkbenchError(f"{path} has a header and no edges.")
    return _graph(table, name, options)


def graph_from_frame(frame: pd.DataFrame, options: Options) -> TemporalGraph:
    if frame.shape[1] == 2 and frame.index.dtype.kind in "mM":
        frame = frame.reset_index(allow_duplicates=True)
    return _graph(Table(frame, "The DataFrame", list(frame.columns)), "DataFrame", options)


def _graph(table: Table, name: str, options: Options) -> TemporalGraph:
    check_size(len(table.frame))
    if not options.columns:
        heed_comment(table, _TIME_NAMES)
    split = None if options.columns else _date_and_clock(table)
    *ends, time = table.positions(options.columns) if options.columns else _found_columns(table, split)
    if len({*ends, time}) < 3:
        raise WorkbenchError(f"columns must be three different ones, not {options.columns!r}.")
    places, ids = node_ids(table, ends, options.text_ids, sort=False)
    for column in split or [time]:
        require_filled(table, column, "time")
    if split:
        is_hour = table.frame[split[1]].dtype.kind in "iu"
        text = table.text(split[0]) + " " + table.text(split[1]) + ":00" * is_hour
        ticks, clock = ticks_of_dates(parse_dates(text, options.time_format, table.error))
    else:
        ticks, clock = _times(table, time, options)
    return TemporalGraph(places.astype(np.int32).reshape(2, -1).T, ticks, ids, clock, name)


def _date_and_clock(table: Table) -> tuple[int, int] | None:
    """The two columns of a time that is split, by its header or by a space between date and clock."""
    width = table.frame.shape[1]
    if width < 4 or not len(table.frame):
        return None
    ends = find_ends(table, start_and_end=False)
    first = {i: str(table.frame[i].iloc[0]) for i in table.frame if i not in ends}
    if len(table.keys) < width and width - 2 not in ends:
        is_split = _is_day(first[width - 2]) and _CLOCK_ALONE.fullmatch(first.get(width - 1, ""))
        return (width - 2, width - 1) if is_split else None
    dates = [i for i in first if table.words(i)[-1:] in (["date"], ["day"])]
    clocks = [i for i in first if _is_clock(table, i)]
    dates = [i for i in dates if i not in clocks]
    if not dates or not clocks or any(table.keys[i] in _TIME_NAMES for i in first.keys() - {*dates, *clocks}):
        return None
    dates = [i for i in dates if table.keys[i] == "date"] or [i for i in dates if _is_day(first[i])] or dates
    clocks = [i for i in clocks if table.keys[i] == "time"] or clocks
    if len(dates) == len(clocks) == 1 and _is_day(first[dates[0]]) and "minute" not in table.keys:
        return dates[0], clocks[0]
    is_one_day = "time" in table.keys and all(table.frame[i].nunique() == 1 for i in dates)
    if is_one_day or any(":" in first[i] for i in dates):
        return None
    names = ", ".join((table.names or [])[i] for i in sorted(dates + clocks))
    raise WorkbenchError(
        f"{table.title} spreads the time over columns ({names}) that are not one date and one time of day. "
        "Join them, or name the one to use with columns=(source, target, time)."
    )


def _is_day(text: str) -> bool:
    return re.fullmatch(r"\d{8}" if is_number(text) else r"(?=.*\d)[^:]{6,}", text) is not None


def _is_clock(table: Table, column: int) -> bool:
    """Whether a column holds times of day, and not durations."""
    words, values = table.words(column), table.frame[column]
    if words[-1:] == ["hour"] and values.dtype.kind in "iu":
        return bool(values.between(0, 23).all())
    is_named = not {"time", "clock", "hour"}.isdisjoint(words) and _NOT_CLOCKS.isdisjoint(words)
    return is_named and _CLOCK_ALONE.fullmatch(str(values.iloc[0])) is not None


def _found_columns(table: Table, split: tuple[int, int] | None) -> list[int]:
    """By header. Of exactly three columns, those with no known name take the roles left, in order."""
    width = table.frame.shape[1]
    if width < 3:
        raise WorkbenchError(f"{table.title} has {width} columns, and needs a source, a target and a time.")
    time = split[0] if split else table.find(_TIME_NAMES)
    are_times = {"start", "end"} <= set(table.keys) and len(table.spare([time], 2)) > 2
    found = [*find_ends(table, start_and_end=not are_times), time]
    dated = [i for i, dtype in enumerate(table.frame.dtypes) if dtype.kind in "mM"]
    if found[2] is None and len(dated) == 1:
        found[2] = dated[0]
    stamped = [i for i in table.frame if i not in found and "timestamp" in table.words(i)]
    if found[2] is None and len(stamped) == 1:
        found[2] = stamped[0]
    unknown = [role for role, i in zip(("source", "target", "time"), found, strict=True) if i is None]
    spare = table.spare([*found, *(split or ())], len(unknown)) if unknown else []
    keys = {table.keys[i] for i in spare if i < len(table.keys)}
    is_counter = found[2] is None and spare[-1:] == [0] and table.is_index(0)
    if len(spare) != len(unknown) or keys & _NOT_TIMES or is_counter:
        names = f" ({', '.join(table.names)})" if table.names else ""
        wanted = " or the ".join(unknown)
        raise WorkbenchError(
            f"{table.title} has {width} columns{names}, and no header says which is the {wanted}. "
            "Pass columns=(source, target, time), by name or by position from 0."
        )
    if found[2] is None and len(timed := [i for i in spare if _TIME_WORDS & set(table.words(i))]) == 1:
        spare.sort(key=timed.count)
    if found[:2] == [None, None]:
        spare[:2] = in_order(table, *spare[:2])
    return [spare.pop(0) if position is None else position for position in found]


def _times(table: Table, column: int, options: Options) -> tuple[np.ndarray, Clock]:
    times = table.frame[column]
    if isinstance(times.dtype, pd.CategoricalDtype):
        times = times.astype(times.cat.categories.dtype)
    if not len(times):
        return np.empty(0, np.int64), Clock()
    if times.dtype == object and times.map(lambda time: isinstance(time, timedelta)).all():
        times = pd.to_timedelta(times)
    if times.dtype.kind in "mM" and not isinstance(times.dtype, pd.ArrowDtype):
        return ticks_of_dates(times)
    start = times.iloc[:1000].astype(str).str.strip()
    if options.time_format or (times.dtype.kind not in "iuf" and 2 * sum(map(is_number, start)) < len(start)):
        return ticks_of_dates(parse_dates(table.text(column).str.strip(), options.time_format, table.error))
    is_numeric = times.dtype.kind in "iuf" and not table.points_may_group
    values = (
        times.to_numpy(getattr(times.dtype, "numpy_dtype", None)) if is_numeric else table.numbers(column)
    )
    if options.time_unit:
        return ticks_of_numbers(values, options.time_unit, table.error)
    words = table.words(column)
    unit = _unit_in(words)
    if unit and seconds_in(unit) > 1 and values.min() >= _LEAST_UNIX_TIME:
        unit = None  # the Unix time at which a day or an hour starts
    is_dated = bool({"date", "dates", "datetime"} & set(words)) and unit is None
    are_years = is_dated and values.min() >= 1800 and values.max() < 2200
    if (
        not are_years
        and unit in (None, "day")
        and (form := compact_format(values, is_dated, is_dated or unit == "day", table.error))
    ):
        return ticks_of_dates(parse_dates(pd.Series(values.astype(np.int64)).astype(str), form, table.error))
    ticks, clock = ticks_of_numbers(values, unit, table.error)
    return ticks, Clock(clock.ticks_per_unit, None) if are_years or {"year", "month"} & set(
        words[-1:]
    ) else clock


def _unit_in(words: list[str]) -> str | None:
    """From a name such as `time_ms`, `Time (h)` or `day`. A letter alone is no unit, nor is `m`."""
    unit = _UNIT_OF_TIME_NAME.get("".join(words))
    if unit is None and words and words[-1] in SECONDS_IN and words[-1] != "m" and len("".join(words)) > 1:
        return words[-1]
    return unit
