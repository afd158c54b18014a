"""A user's table, from a file or a DataFrame, and which of its columns means what."""

import re
from collections.abc import Collection, Hashable, Sequence
from contextlib import suppress
from numbers import Integral

import numpy as np
import pandas as pd

from workbench.core.errors import WorkbenchError, unknown_name

NUMBER = r"[+-]?(?:\d+(?:[.,]\d*)?|[.,]\d+)(?:[eE][+-]?\d+)?"
_NUMBER = re.compile(NUMBER)
_UNNAMED = re.compile(r"(unnamed\d+)?")
_COUNTERS = ("index", "idx", "id", "edgeid", "row", "no", "nr", "n", "x", "1", "column1", "level0")


def column_key(name: str) -> str:
    """A column's name without case, spaces or punctuation."""
    return re.sub(r"[\W_]", "", name.casefold())


def name_words(name: str) -> list[str]:
    """The words of a column's name in lower case, as of `callTime` or `Time (min)`."""
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def is_number(text: str) -> bool:
    return _NUMBER.fullmatch(text) is not None


class Table:
    """Columns go by position from 0, as those of `frame` do."""

    points_may_group = False  # whether 2.000 may be two thousand
    comment_names: Sequence[str] = ()  # of a comment that may or may not be the header

    def __init__(self, frame: pd.DataFrame, title: str, names: Sequence[Hashable] | None) -> None:
        self.frame, self.title = frame.set_axis(range(frame.shape[1]), axis=1), title
        self.rename(names)

    def rename(self, names: Sequence[Hashable] | None) -> None:
        """Take `names` as the header."""
        self._names = None if names is None else list(names)
        self.keys = [column_key(str(name)) for name in self._names or []]

    @property
    def names(self) -> list[str] | None:
        """The header, if there is one."""
        return None if self._names is None else list(map(str, self._names))

    def words(self, column: int) -> list[str]:
        """The `name_words` of a column, which may have no name."""
        return name_words((self.names or [])[column]) if column < len(self.keys) else []

    def error(self, row: int, cause: str) -> WorkbenchError:
        """An error that says where `row` is."""
        return WorkbenchError(f"{self.title}, row {self.frame.index[row]}: {cause}.")

    def text(self, column: int) -> pd.Series:
        """A column as it was written, so that 1.10 is not 1.1."""
        return self.frame[column].astype(str)

    def find(self, keys: Collection[str]) -> int | None:
        """The position of the column whose `column_key` is among `keys`."""
        found = [i for i, key in enumerate(self.keys) if key in keys]
        if len(found) > 1:
            first, second = ((self.names or [])[i] for i in found[:2])
            raise WorkbenchError(f"{self.title} has both {first!r} and {second!r}; name the one to use.")
        return found[0] if found else None

    def positions(self, columns: Sequence[Hashable]) -> list[int]:
        """Of the columns that a user gave, by name or by position."""
        found, names, width = [], self._names or [], self.frame.shape[1]
        for column in columns:
            if names.count(column) == 1:
                position: int | None = names.index(column)
            else:
                position = (
                    int(column) if isinstance(column, Integral) else self.find({column_key(str(column))})
                )
            if position is None or position not in range(width):
                cause = unknown_name("column", column, self.names or map(str, range(width)))
                raise WorkbenchError(f"{self.title}: {cause}")
            found.append(position)
        return found

    def is_index(self, column: int) -> bool:
        """Whether a column only numbers the rows, as R, pandas and spreadsheets add."""
        values, key = self.frame[column], self.keys[column] if column < len(self.keys) else None
        if (
            key is None
            or values.dtype.kind not in "iu"
            or not all(map(_is_index_name, self.keys[: column + 1]))
        ):
            return False
        steps = np.diff(values) == 1
        if _UNNAMED.fullmatch(key):  # joined tables count from 0 again
            return values.is_unique or bool(steps.any() and (steps | (values.to_numpy()[1:] == 0)).all())
        return bool(steps.all())

    def spare(self, taken: Collection[int | None], wanted: int) -> list[int]:
        """The columns left for `wanted` roles that no name settles, less empty ones and row numbers."""
        left = [i for i in self.frame if i not in taken]
        if len(left) > wanted and len(self.frame):
            left = [i for i in left if not (str(self.frame[i].iloc[0]) == "" and self.frame[i].eq("").all())]
        for column in [i for i in left[:3] if self.is_index(i)]:
            if len(left) > wanted or (self.frame.shape[1] > 2 and _UNNAMED.fullmatch(self.keys[column])):
                left.remove(column)
        return left

    def numbers(self, column: int) -> np.ndarray:
        """A column as finite numbers, integers staying exact. Commas are read where they are unambiguous."""
        values = self.frame[column]
        if values.dtype.kind not in "iuf" or (values.dtype.kind == "f" and self.points_may_group):
            text = self._with_decimal_points(self.text(column))
            values = pd.to_numeric(text, errors="coerce")
            if values.dtype.kind == "f" and values.notna().all():
                with suppress(ValueError):
                    values = text.astype(float)  # older pandas' `to_numeric` can be off in the last digit
        bad = ~np.isfinite(values.to_numpy(float, na_value=np.nan))
        if bad.any():
            row = int(bad.argmax())
            cause = f"column {column + 1} holds {self.text(column).iloc[row]!r:.80}, not a finite number"
            raise self.error(row, cause)
        return values.to_numpy(getattr(values.dtype, "numpy_dtype", None))

    def _with_decimal_points(self, written: pd.Series) -> pd.Series:
        text = written.str.strip().str.replace("\N{MINUS SIGN}", "-")
        has_comma, has_point = (text.str.contains(mark, regex=False).to_numpy(bool) for mark in ",.")
        if not has_comma.any() and (has_point.all() or not self.points_may_group):
            return text
        marked = text[has_comma | has_point]
        readings = [
            text.str.replace(group, "", regex=False).str.replace(",", ".", regex=False)
            for group, decimal in (",.", ".,")
            if marked.str.fullmatch(
                rf"[+-]?([^.,]*|[1-9]\d{{0,2}}([{group}]\d{{3}})+)([{decimal}][^.,]*)?"
            ).all()
        ]
        if len(readings) == 1 or not len(marked):
            return readings[0]
        row, mark = (
            (int(has_comma.argmax()), "comma") if has_comma.any() else (int(has_point.argmax()), "point")
        )
        raise self.error(row, f"the {mark} in {written.iloc[row]!r:.80} may mark decimals or thousands")


def _is_index_name(key: str) -> bool:
    return key in _COUNTERS or _UNNAMED.fullmatch(key) is not None
