"""A column of times (integers, fractions or dates) as integer ticks, in which windows compare exactly."""

import math
import re
import warnings
from collections.abc import Callable
from fractions import Fraction

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from workbench.core.errors import WorkbenchError
from workbench.motifs.durations import Clock, seconds_in

RowError = Callable[[int, str], WorkbenchError]
_LARGEST_SECONDS = 1e11  # as a Unix time, the year 5138
_ISO_ZONE = r"[T ][\d:.,]+\s*(?:Z|UTC|[+-]\d\d(?::?\d\d)?)$"
_COMPACT = {8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}  # by their digits
# Hours east of UTC: the zones that e-mail's standard names, and those of western and central Europe.
_ZONE_HOURS = {"Z": 0, "UT": 0, "UTC": 0, "GMT": 0, "WET": 0, "WEST": 1, "BST": 1, "CET": 1, "CEST": 2} | {
    f"{zone}{season}T": hours + (season == "D")
    for zone, hours in (("E", -5), ("C", -6), ("M", -7), ("P", -8))
    for season in "SD"
}
_DOTTED_CLOCK = re.compile(r"(?<=\d )(\d\d?)\.([0-5]\d)\.([0-5]\d)\b")  # as Oracle writes it
_CLOCK = re.compile(
    r"(?:^|[\sT,_]|(?<=/\d{4}):)(?P<hour>\d\d?)"
    r"(?::(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d)(?:[.,](?P<fraction>\d{1,9}))?)?|(?=\s?[AaPp]\.?[Mm]\b))"
    r"(?:\s?(?P<half>[AaPp])\.?[Mm]\b\.?)?"
    r"(?:\s?(?P<zone>Z|UT|[A-Z]{2,3}T|UTC|MSK))?"
    r"(?:\s?(?P<sign>[+-])(?P<hours>[01]?\d):?(?P<minutes>[0-5]\d)?"
    r"(?:\s?(?:\([\w ]+\)|\[[\w/]+\]|[A-Z]{3,4}))?)?"
    r"(?=[\s,]|$)"
)


def ticks_of_numbers(values: np.ndarray, unit: str | None, error: RowError) -> tuple[np.ndarray, Clock]:
    """Without a `unit` the numbers are seconds, unless they are too large for that."""
    if not len(values):
        return np.empty(0, np.int64), Clock()
    largest = max(abs(values.min().item()), abs(values.max().item()))
    if not largest < 2**63:
        row = int(np.abs(values.astype(float)).argmax())
        raise error(row, f"the time {values[row]} is not a finite number below 2**63")
    unit_s = seconds_in(unit) if unit is not None else Fraction(1) if largest < _LARGEST_SECONDS else None
    if values.dtype.kind != "f":
        return values.astype(np.int64), Clock(Fraction(1), unit_s)
    if values.dtype != np.float64:
        values = values.astype(str).astype(np.float64)  # so that a float32's 0.1 stays 0.1
    scale = _decimal_scale(values, largest)
    return np.rint(values * float(scale)).astype(np.int64), Clock(Fraction(scale), unit_s)


def _decimal_scale(values: np.ndarray, largest: float) -> int:
    """The least power of ten that makes every value whole, or else the greatest that int64 has room for."""
    most_digits = max(0, min(300, math.floor(18.6 - math.log10(largest)))) if largest else 0

    def is_whole(part: np.ndarray, scale: float) -> bool:
        return bool((np.abs(np.rint(part * scale) / scale - part) <= np.spacing(np.abs(part))).all())

    if (values == np.rint(values)).all():
        return 1
    for digits in range(1, most_digits):
        if is_whole(values[:1000], 10.0**digits) and is_whole(values, 10.0**digits):
            return 10**digits
    return 10**most_digits


def ticks_of_dates(dates: pd.Series) -> tuple[np.ndarray, Clock]:
    """From a datetime or timedelta column. A number given as delta then means seconds."""
    if getattr(dates.dt, "tz", None) is not None:
        dates = dates.dt.tz_convert(None)
    if dates.dt.unit == "ns" and not (dates.to_numpy().view(np.int64) % 1000).any():
        dates = dates.dt.as_unit("us")  # as pandas 3 reads them; a float64 holds these ticks exactly
    values = dates.to_numpy()
    return values.view(np.int64), Clock(1 / seconds_in(np.datetime_data(values.dtype)[0]))


def compact_format(values: np.ndarray, is_dated: bool, may_be_dated: bool, error: RowError) -> str | None:
    """The format of numbers that are dates, as 20240131 is. `is_dated` says that the header calls them so."""
    start = np.nan_to_num(values[:1000].astype(float))
    for digits, form in _COMPACT.items():
        years = start // 10 ** (digits - 4)
        if (start % 1 == 0).all() and ((years >= 1800) & (years < 2200)).mean() > 0.5:
            valid = _read(pd.Series(start.astype(np.int64)).astype(str), form).notna().mean()
            if (valid == 1 and (may_be_dated or digits > 10)) or (valid >= 0.5 and is_dated and digits == 8):
                return form
            if valid == 1 and _read(pd.Series(values.astype(np.int64)).astype(str), form).notna().all():
                cause = f'may be a date or a count; pass time_format="{form}" or time_unit="s"'
                raise error(0, f"{values[0]} {cause}")
    is_early = values.min() >= 1800 and values.max() < 1e8  # as seconds, all would be before 1974
    if (is_dated and is_early) or _are_day_numbers(start):
        raise error(
            0,
            f'{values[0]} is no date in a known form; pass time_unit="d" for a spreadsheet\'s day numbers, '
            'or a time_format such as "%y%m%d"',
        )
    return None


def _are_day_numbers(values: np.ndarray) -> bool:
    """A spreadsheet's, such as 45322.5451388889: long fractions that are whole seconds of a day."""
    if not (values.min() > 20_000 and values.max() < 80_000):
        return False
    has_long_fraction = np.abs(values - values.round(7)).max() > 1e-9
    return bool(has_long_fraction and np.abs(values * 86_400 - (values * 86_400).round()).max() < 1e-3)


def parse_dates(text: pd.Series, time_format: str | None, error: RowError) -> pd.Series:
    """ISO 8601, or the one other form of date that reads every row, with any usual form of clock."""
    if time_format:
        return _only_reading(text, [_read(text, time_format)], f"a date like {time_format!r}", error)
    if re.match(r"-?\d+ days? \+?\d\d:", text.iloc[0]):  # a timedelta, as pandas writes it
        return _only_reading(text, [pd.to_timedelta(text, errors="coerce")], "a time like the others", error)
    if re.match(r"\d{4}-\d\d-\d\d|\d{8}T", text.iloc[0]) and _read(text.iloc[:100], "ISO8601").notna().all():
        dates = _read(text, "ISO8601")
        if dates.notna().all():
            _require_like_zones(text, text.str.contains(_ISO_ZONE).to_numpy(bool), error)
            return dates
    if plain := re.fullmatch(r"([\d/.-]+) \d\d?:\d\d(:\d\d)?", text.iloc[0]):  # pandas is quicker at these
        readings = [_read(text, f"{form} %H:%M" + ":%S" * bool(plain[2])) for form in _formats(plain[1])]
        if any(dates.notna().all() for dates in readings):
            return _only_reading(text, readings, "", error)
    return _dates_plus_clocks(text, error)


def _dates_plus_clocks(text: pd.Series, error: RowError) -> pd.Series:
    """Each row's clock is read by itself, as spreadsheets leave out midnight and zones change in summer."""
    places, distinct = pd.factorize(text)
    days, clocks_ns, zones = (
        np.array(part, object) for part in zip(*map(_split_clock, distinct.tolist()), strict=True)
    )
    _require_like_zones(text, zones[places], error)
    clocks = pd.Series(clocks_ns.astype("m8[ns]")[places])
    unit = "ns" if clocks.dt.nanoseconds.any() else "us"  # nanoseconds reach only from 1677 to 2262
    clocks = clocks.dt.as_unit(unit)
    if not days.any():
        return clocks
    day_places, days = pd.factorize(days)
    readings = []
    for form in _formats(days[0]):
        dates = _read(pd.Series(days, dtype=str), form)
        dates = dates.where(dates.dt.year.between(1678, 2261)) if unit == "ns" else dates
        readings.append(dates.iloc[day_places[places]].reset_index(drop=True) + clocks)
    is_known = any(dates.count() for dates in readings)
    expected = (
        "a time like the others" if is_known else "a number or a date in a known form; pass time_format"
    )
    return _only_reading(text, readings, expected, error)


def _split_clock(text: str) -> tuple[str, int, str]:
    """The date, the nanoseconds from its midnight in UTC, and the zone: "UTC" for any that we can convert."""
    text = text if ":" in text else _DOTTED_CLOCK.sub(r"\1:\2:\3", text)
    match = _CLOCK.search(text)
    if match is None:
        return text, 0, ""
    hours, minutes, second, fraction, half, zone, sign, zone_hours, zone_minutes = match.groups("")
    hour = int(hours)
    if hour > (12 if half else 23):
        return text, 0, ""
    if half:
        hour = hour % 12 + 12 * (half in "Pp")
    east_minutes = 60 * _ZONE_HOURS.get(zone, 0)
    if sign:
        east_minutes = int(sign + "1") * (60 * int(zone_hours) + int(zone_minutes or 0))
    seconds = 60 * (60 * hour + int(minutes or 0) - east_minutes) + int(second or 0)
    day = f"{text[: match.start()].removesuffix(' at')} {text[match.end() :].strip()}".strip(" ,")
    return day, seconds * 10**9 + int(fraction.ljust(9, "0")), "UTC" if sign or zone in _ZONE_HOURS else zone


def _require_like_zones(text: pd.Series, zones: np.ndarray, error: RowError) -> None:
    if (differs := zones != zones[0]).any():
        row = int(differs.argmax())
        cause = (
            "a time zone is unknown; write it as +05:30"
            if zones[0] and zones[row]
            else "only one has a time zone"
        )
        raise error(row, f"of {text.iloc[0]!r:.80} and {text.iloc[row]!r:.80}, {cause}")


def _only_reading(text: pd.Series, readings: list[pd.Series], expected: str, error: RowError) -> pd.Series:
    best = max(readings, key=lambda dates: dates.count())
    if best.isna().any():
        row = int(best.isna().to_numpy().argmax())
        raise error(row, f"{text.iloc[row]!r:.80} is not {expected}")
    for other in readings:
        if not other.isna().any() and (differs := (other != best).to_numpy()).any():
            row = int(differs.argmax())
            raise error(
                row,
                f"{text.iloc[row]!r} may start with the day or with the month or year; "
                'pass time_format, such as "%d/%m/%Y %H:%M"',
            )
    return best


def _formats(example: str) -> list[str]:
    """Every format that a date may be in."""
    if short := re.fullmatch(r"\d\d?([-/. ])(\w{1,3})\1\d\d", example):  # pandas guesses no two-digit year
        orders = ["dby"] if short[2].isalpha() else ["dmy"] if short[1] == "." else ["mdy", "dmy", "ymd"]
        return [short[1].join(f"%{part}" for part in order) for order in orders]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it warns when the example allows only the other order
        guesses = [guess_datetime_format(example[:100], dayfirst=first) for first in (False, True)]
    forms = [form for form in guesses if form and not re.match(r"%Y.?%d", form)]
    return list(dict.fromkeys([*forms, *(form.replace("%B", "%b") for form in forms)])) or [
        "%Y-%m-%d"
    ]  # May is both


def _read(text: pd.Series, time_format: str) -> pd.Series:
    try:
        dates = pd.to_datetime(text, format=time_format, utc=True, errors="coerce")
    except (ValueError, TypeError, re.error) as cause:
        raise WorkbenchError(f"Cannot read times with time_format={time_format!r}: {cause}") from None
    return dates.mask(text.isin(["now", "today"]))  # pandas reads these words off the wall clock
