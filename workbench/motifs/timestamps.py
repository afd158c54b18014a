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
_ZONE = r"\d:\d\d(?:[.,]\d+)?\s*(?:Z|UTC|[+-]\d\d(?::?\d\d)?)$"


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
    values = dates.to_numpy()
    return values.view(np.int64), Clock(1 / seconds_in(np.datetime_data(values.dtype)[0]))


def parse_dates(text: pd.Series, time_format: str | None, error: RowError) -> pd.Series:
    """ISO 8601, or the one other format that reads every row."""
    has_zone = text.str.contains(_ZONE).to_numpy(bool)
    if has_zone.any() and not has_zone.all():
        row = int((has_zone != has_zone[0]).argmax())
        raise error(row, f"of {text.iloc[0]!r} and {text.iloc[row]!r}, only one has a time zone")
    readings = [_read(text, form) for form in ([time_format] if time_format else _formats(text.iloc[0]))]
    best = max(readings, key=lambda dates: dates.count())
    if best.isna().any():
        row = int(best.isna().to_numpy().argmax())
        expected = f"a date like {time_format!r}" if time_format else "a time like the others"
        if not time_format and not best.count():
            expected = "a number or a date in a known form; pass time_format"
        raise error(row, f"{text.iloc[row]!r} is not {expected}")
    for other in readings:
        if not other.isna().any() and (differs := (other != best).to_numpy()).any():
            row = int(differs.argmax())
            raise error(
                row,
                f"{text.iloc[row]!r} may start with the day or with the month; "
                'pass time_format, such as "%d/%m/%Y %H:%M"',
            )
    return best


def _formats(example: str) -> list[str]:
    if re.match(r"\d{4}-\d\d-\d\d", example):
        return ["ISO8601"]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it warns when the example allows only the other order
        guesses = [guess_datetime_format(example, dayfirst=first) for first in (False, True)]
    return [form for form in dict.fromkeys(guesses) if form and not re.match(r"%Y.?%d", form)] or ["ISO8601"]


def _read(text: pd.Series, time_format: str) -> pd.Series:
    try:
        dates = pd.to_datetime(text, format=time_format, utc=True, errors="coerce")
    except (ValueError, TypeError, re.error) as cause:
        raise WorkbenchError(f"Cannot read times with time_format={time_format!r}: {cause}") from None
    return dates.mask(text.isin(["now", "today"]))  # pandas reads these words off the wall clock
