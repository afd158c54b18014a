"""The one reader of delimited files. docs/data.md lists the forms that it takes."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO

import numpy as np
import pandas as pd

from workbench.core import provenance
from workbench.core.errors import WorkbenchError
from workbench.core.text_files import encoding_of, open_text

_DELIMITERS = ("\t", ";", ",", "|", " ")  # of two that fit equally well, the earlier wins
_SNIFFED_LINES = 1000
_CHUNK_ROWS = 200_000
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")
_NO_NUMBER = re.compile(r"n/?a|nan|null|none|[+-]?inf(inity)?|-|\?|#[a-z/0]+[!?]|#n/a", re.IGNORECASE)
_COMMENT = re.compile(r'"?(#+|%+|//)')
_SPACED_FIELD = re.compile(r'"((?:[^"]|"")*)"(?!\S)|(\S+)')
_PLAIN_INTEGER = r"0|-?[1-9][0-9]{0,18}"
_NOT_PLAIN_NUMBERS = re.compile(r"[^0-9.eE+\-,;|\t\n ]|(?<![0-9.eE+-])0[0-9]")

Row = tuple[int, list[str]]  # a line number and the fields there


def column_key(name: str) -> str:
    """A column's name without case, spaces or punctuation."""
    return re.sub(r"[\W_]", "", name.casefold())


def is_number(text: str) -> bool:
    return _NUMBER.fullmatch(text) is not None


@dataclass(frozen=True)
class _Layout:
    path: Path
    encoding: str
    delimiter: str
    width: int
    first_line: int  # of the data
    names: list[str] | None
    text_ids: bool  # whether the first column holds text, which may then start like a comment

    def rows(self) -> Iterator[Row]:
        with open_text(self.path, self.encoding) as file:
            lines = islice(enumerate(file, 1), self.first_line - 1, None)
            for number, fields in _records(self.path, lines, self.delimiter):
                if _is_comment(fields, self.width, self.text_ids) or fields == self.names:
                    continue
                if len(fields) > self.width:
                    raise _error(
                        self.path, number, f"{len(fields)} fields, where other rows have {self.width}"
                    )
                yield number, fields + [""] * (self.width - len(fields))


@dataclass(frozen=True)
class DelimitedTable:
    """A file's rows. Columns go by position; each holds numbers or, if in any doubt, the text as written."""

    frame: pd.DataFrame
    _layout: _Layout

    @property
    def names(self) -> list[str] | None:
        return self._layout.names

    def find(self, keys: Collection[str]) -> int | None:
        """The position of the column whose `column_key` is among `keys`."""
        found = [i for i, name in enumerate(self.names or []) if column_key(name) in keys]
        if len(found) > 1:
            rivals = " and ".join(repr((self.names or [])[i]) for i in found)
            raise WorkbenchError(
                f"{self._layout.path}: the columns {rivals} mean the same; name the one to use."
            )
        return found[0] if found else None

    def error(self, row: int, cause: str) -> WorkbenchError:
        """An error that names the file and the line of `row`."""
        return _error(self._layout.path, next(islice(self._layout.rows(), row, None))[0], cause)

    def numbers(self, column: int) -> np.ndarray:
        """A column as finite numbers, integers staying exact. A decimal comma is read where unambiguous."""
        written = values = self.frame[column]
        if self._layout.delimiter == ";":
            self._refuse_grouping_points(column)
        if values.dtype.kind not in "if":
            values = values.str.replace("\N{MINUS SIGN}", "-")
            has_comma = values.str.contains(",", regex=False).to_numpy(bool)
            if has_comma.any():
                grouped = values[has_comma].str.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}").all()
                if grouped or values.str.contains(".", regex=False).any():
                    row = int(has_comma.argmax())
                    raise self.error(row, f"the comma in {written[row]!r} may mark decimals or thousands")
                values = values.str.replace(",", ".", regex=False)
            values = pd.to_numeric(values, errors="coerce")
        bad = ~np.isfinite(values.to_numpy(float))
        if bad.any():
            row = int(bad.argmax())
            raise self.error(row, f"column {column + 1} holds {str(written[row])!r}, not a finite number")
        return values.to_numpy()

    def _refuse_grouping_points(self, column: int) -> None:
        """Where spreadsheets split by semicolons, 2.000 beside 100 may be two thousand."""
        if self.frame[column].dtype.kind == "i":
            return
        first, has_bare = None, False
        for number, fields in self._layout.rows():
            if "." not in fields[column]:
                has_bare = True
            elif re.fullmatch(r"[+-]?[1-9]\d{0,2}\.\d{3}", fields[column]):
                first = first or (number, f"the point in {fields[column]!r} may mark decimals or thousands")
            else:
                return
        if first and has_bare:
            raise _error(self._layout.path, *first)


def read_delimited(
    path: str | Path, *, header: bool | None = None, known_names: Collection[str] = ()
) -> DelimitedTable:
    """Read a table of two or more columns, finding its encoding, delimiter, preamble and header.

    Args:
        header: whether the first row names the columns; by default this is detected.
        known_names: `column_key`s that mark a header even where the data is text too.
    """
    path = Path(path).expanduser()
    layout = _sniff(path, encoding_of(path), header, known_names)
    frame = _read_plain_numbers(layout)
    table = DelimitedTable(_read_rows(layout) if frame is None else frame, layout)
    provenance.note_file(path)
    return table


def _error(path: Path, line: int, cause: str) -> WorkbenchError:
    return WorkbenchError(f"{path}, line {line}: {cause}.")


def _split(line: str, delimiter: str) -> list[str]:
    """A line's fields, less empty ones at its end. Raises `csv.Error` on a quote left open."""
    if '"' not in line:
        fields = line.split(None if delimiter == " " else delimiter)
    elif delimiter == " ":
        fields = [bare or quoted.replace('""', '"') for quoted, bare in _SPACED_FIELD.findall(line)]
    else:
        fields = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        if fields[-1].endswith("\n"):
            raise csv.Error
    fields = [field.strip() for field in fields]
    while fields and not fields[-1]:
        fields.pop()
    return fields


def _records(path: Path, lines: Iterable[tuple[int, str]], delimiter: str) -> Iterator[Row]:
    """The rows that are not blank. A quoted field may run over several lines."""
    numbered = iter(lines)
    for number, line in numbered:
        text = line.rstrip("\n\x1a") + "\n"
        for _ in range(100):
            try:
                fields = _split(text.replace('"', "") if text.startswith("# ") else text, delimiter)
                break
            except csv.Error:
                text += next(numbered, (0, ""))[1].rstrip("\n") + "\n"
        else:
            raise _error(path, number, "a quotation mark is never closed")
        if fields:
            yield number, fields


def _is_comment(fields: list[str], width: int, text_ids: bool) -> bool:
    marker = _COMMENT.match(fields[0])
    if marker is None or re.fullmatch(r"#(N/A|[A-Z/0]+[!?])", fields[0]):  # a spreadsheet's error value
        return False
    is_hashtag = fields[0][marker.end() : marker.end() + 1].isalnum() and len(fields) == width
    return not (is_hashtag and (text_ids or all(map(is_number, fields[1:]))))


def _fit(rows: list[Row]) -> tuple[float, float, int]:
    """How well a delimiter fits: the share of rows it splits, that of clean fields, and the width."""
    widths = Counter(len(fields) for _, fields in reversed(rows) if len(fields) > 1)
    if not widths:
        return 0, 0, 0
    fields = [field for _, row in rows if len(row) > 1 for field in row]
    clean = sum(is_number(field) or not re.search(r"[\t;,|]", field) for field in fields)
    # Rows above the first number may be a title, which says nothing of the delimiter.
    start = next((i for i, (_, row) in enumerate(rows) if re.match(r"[\d+-]", row[0])), 0)
    body = rows[start:] if start < len(rows) - 1 else rows
    return sum(len(row) > 1 for _, row in body) / len(body), clean / len(fields), widths.most_common(1)[0][0]


def _sniff(path: Path, encoding: str, header: bool | None, known_names: Collection[str]) -> _Layout:
    lines: list[tuple[int, str]] = []
    uncommented = 0
    with open_text(path, encoding) as file:
        for number, line in enumerate(file, 1):
            if line.strip() and not re.fullmatch(r'"?sep=."?\s*', line):
                lines.append((number, line))
                uncommented += not line.startswith(("# ", "% "))
            if uncommented == _SNIFFED_LINES:
                break
    samples, scores = {}, {}
    for candidate in _DELIMITERS:
        samples[candidate] = _sample(path, lines, candidate)
        plain = [row for row in samples[candidate] if not _is_comment(row[1], len(row[1]), text_ids=True)]
        split_share, clean_share, width = _fit(plain)
        # Spaces also turn up inside fields and titles, so they must fit clearly better.
        is_firm = candidate != " "
        has_header = is_firm and any(
            len(row) == width and _is_named(row, known_names) for _, row in plain[:20]
        )
        scores[candidate] = (split_share > 0.5, has_header, clean_share > 0.8, is_firm, split_share, width)
    delimiter = max(_DELIMITERS, key=lambda candidate: (scores[candidate][-1] > 0, *scores[candidate][:-1]))
    if not scores[delimiter][-1]:
        list(_records(path, lines, ","))  # raises if an open quote is the cause
        raise WorkbenchError(
            f"{path} holds no rows of two or more fields split by comma, semicolon, tab or spaces."
        )
    return _find_start(
        path, encoding, delimiter, samples[delimiter], scores[delimiter][-1], header, known_names
    )


def _sample(path: Path, lines: list[tuple[int, str]], delimiter: str) -> list[Row]:
    rows: list[Row] = []
    with suppress(WorkbenchError):  # an open quote is reported when the rows are read
        rows.extend(_records(path, lines, delimiter))
    return rows


def _is_named(fields: list[str], known_names: Collection[str]) -> bool:
    return sum(column_key(field) in known_names for field in fields) >= 2


def _find_start(
    path: Path,
    encoding: str,
    delimiter: str,
    rows: list[Row],
    width: int,
    header: bool | None,
    known_names: Collection[str],
) -> _Layout:
    """Tell titles, comments and the header from the data."""
    full = [row for _, row in rows if len(row) == width and not _is_comment(row, width, text_ids=True)]
    later = full[len(full) // 2 :]
    numeric = [i for i in range(width) if sum(is_number(fields[i]) for fields in later) > len(later) / 2]
    text_ids = 0 not in numeric

    is_named = partial(_is_named, known_names=known_names)

    def is_data(fields: list[str]) -> bool:
        if _is_comment(fields, width, text_ids) or is_named(fields):
            return False
        if not numeric:
            return len(fields) == width
        # One sign of data is enough: a damaged first row must not pass for a header or a title.
        numbers = [fields[i] for i in numeric if i < len(fields)]
        if any(map(is_number, numbers)) and (
            len(fields) == width or sum(map(is_number, fields)) >= len(fields) / 2
        ):
            return True
        is_damaged = len(fields) == width and any(map(_NO_NUMBER.fullmatch, numbers))
        return is_damaged or (len(fields) <= width and not known_ids.isdisjoint(fields))

    def is_known_header(fields: list[str]) -> bool:
        return is_named(fields) and len(fields) == width and not _COMMENT.match(fields[0])

    whole = [fields for fields in full if all(is_number(fields[i]) for i in numeric)]
    known_ids = {field for fields in whole for field in fields if field and not is_number(field)}
    start = next((i for i, (_, fields) in enumerate(rows) if is_data(fields)), len(rows))
    named = next((i for i, (_, fields) in enumerate(rows[:20]) if is_named(fields)), None)
    if named is not None and named > start and not any(is_number(row[0]) for _, row in rows[:named]):
        start = named + 1  # what looked like data was a title such as "Exported, 2024"
    # Under a header that we know, every row is data, however little it looks the part.
    start = next((i + 1 for i in reversed(range(start)) if is_known_header(rows[i][1])), start)
    above = _uncommented(rows[start - 1][1]) if start else []
    if start and _COMMENT.match(rows[start - 1][1][0]):
        is_header = is_named(above) and (len(above) == width or delimiter != " ")
    else:
        is_header = is_named(above) or len(above) >= width
    if not is_named(above) and delimiter == " " and len(above) != width:
        is_header = False
    names = above if is_header else None

    if names is None and start < len(rows):
        number, first = rows[start]
        others = {field for _, fields in rows[start + 1 :] for field in fields}
        if header is None and not numeric and others and others.isdisjoint(first):
            raise _error(path, number, f"{first} may be a header or data; pass header=True or header=False")
        if header:
            names, start = first, start + 1
    elif names is not None and header is False:
        names, start = None, start - 1
    if names is not None and len(names) > width and is_named(names) and delimiter == " ":
        raise _error(path, rows[start - 1][0], f"{len(names)} names stand above {width} columns")
    if names is not None:
        width = max(width, len(names))
        names = names if len(names) == width else None if not is_named(names) else names
    while start < len(rows) and _is_comment(rows[start][1], width, text_ids):
        start += 1
    first_line = rows[start][0] if start < len(rows) else rows[-1][0] + 1
    return _Layout(path, encoding, delimiter, width, first_line, names, text_ids)


def _uncommented(fields: list[str]) -> list[str]:
    """A header may be written as a comment, as SNAP does."""
    marker = _COMMENT.match(fields[0])
    first = fields[0][marker.end() :].strip() if marker else fields[0]
    return [first, *fields[1:]] if first or not marker else fields[1:]


def _read_plain_numbers(layout: _Layout) -> pd.DataFrame | None:
    """pandas' C parser, for a body of nothing but numbers; None for any other."""
    with open_text(layout.path, layout.encoding) as file:
        for _ in range(layout.first_line - 1):
            file.readline()
        try:
            frame = pd.read_csv(
                _PlainNumbersOnly(file),
                sep=r"\s+" if layout.delimiter == " " else layout.delimiter,
                header=None,
                skipinitialspace=True,
            )
        except ValueError:
            return None
    is_plain = frame.shape[1] == layout.width and all(dtype.kind in "if" for dtype in frame.dtypes)
    # Past 2**53 a float may be an integer that lost digits.
    return frame if is_plain and (frame.select_dtypes(float).abs() < 2**53).all(axis=None) else None


class _PlainNumbersOnly:
    """A file that raises at text, or at a leading zero, which makes "007" an id apart from "7"."""

    def __init__(self, file: IO[str]) -> None:
        self._file = file

    def read(self, size: int = -1) -> str:
        block = self._file.read(size) + self._file.readline()
        if _NOT_PLAIN_NUMBERS.search(block):
            raise ValueError("not plain numbers")
        return block

    def __iter__(self) -> Iterator[str]:
        return iter(self._file)


def _read_rows(layout: _Layout) -> pd.DataFrame:
    rows, chunks = layout.rows(), [pd.DataFrame(columns=range(layout.width), dtype=str)]
    while chunk := [fields for _, fields in islice(rows, _CHUNK_ROWS)]:
        chunks.append(pd.DataFrame(chunk, dtype=str))
    frame = pd.concat(chunks, ignore_index=True)
    for column in frame:
        if frame[column].str.fullmatch(_PLAIN_INTEGER).all():
            with suppress(OverflowError):
                frame[column] = frame[column].astype("int64")
    return frame
