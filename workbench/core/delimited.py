"""The one reader of delimited files. docs/data.md lists the forms that it takes."""

import io
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import pandas as pd
from packaging.version import Version

from workbench.core import provenance
from workbench.core.delimiters import Row, best_sample, error_at, is_comment, marked_ids, split_rows
from workbench.core.errors import WorkbenchError
from workbench.core.files import input_path
from workbench.core.headers import HeaderFinder
from workbench.core.text_files import read_text
from workbench.core.user_tables import Table, column_key, is_number

__all__ = ["DelimitedTable", "column_key", "is_number", "parse_delimited", "read_delimited"]

_SAMPLED_LINES = 1000
_MOST_LINES_ABOVE_RULE = 10
_CHUNK_ROWS = 50_000
_JSON = re.compile(r"""\s*+([\[(][\[(\s]*+([{"']|-?[\d.]++\s*+,)|\{\s*+["'])""")
_XML = re.compile(r"\s*+<(\?xml|!doctype|html)", re.IGNORECASE)
_RULE = re.compile(r"(?=.*[-=]{3})[-=+|:,;\s]++")
_ROW_COUNT = re.compile(r"\(\d+ rows?( affected)?\)|\d+ rows? (in set.*|selected\.)")
_DIGITS_AND_GAPS = bytes.maketrans(b"23456789,;|\t\n", b"11111111     ")
# Older pandas can be off in the last digit without this option, and newer pandas warns of it.
_EXACT_FLOATS = {"float_precision": "round_trip"} if Version(pd.__version__) < Version("3.1") else {}


@dataclass(frozen=True)
class _Layout:
    path: Path
    body: bytes  # from the first row of data on, in UTF-8
    first_line: int
    delimiter: str
    width: int
    names: list[str] | None
    text_ids: bool  # whether the first column holds text, which may then start like a comment
    marked_ids: frozenset[str]
    repeats_header: bool  # whether a row that equals the header is one, as in files joined end to end

    def rows(self) -> Iterator[Row]:
        lines = enumerate(map(bytes.decode, io.BytesIO(self.body)), self.first_line)
        for line, fields in split_rows(self.path, lines, self.delimiter):
            if fields[0][:1] in '"#%/' and is_comment(
                fields, self.delimiter, self.width, self.text_ids, self.marked_ids
            ):
                continue
            if len(fields) > self.width:
                raise error_at(self.path, line, f"{len(fields)} fields, where other rows have {self.width}")
            if fields != self.names or not self.repeats_header:
                yield line, fields + [""] * (self.width - len(fields))

    def by_pandas(self, **options: object) -> pd.DataFrame:
        separator = r"\s+" if self.delimiter == " " else self.delimiter
        return pd.read_csv(
            io.BytesIO(self.body), sep=separator, header=None, skipinitialspace=True, **options
        )


class DelimitedTable(Table):
    """A file's rows. Columns go by position; each holds numbers or, if in any doubt, the text as written."""

    def __init__(self, frame: pd.DataFrame, _layout: _Layout) -> None:
        super().__init__(frame, str(_layout.path), _layout.names)
        self._layout, self.points_may_group = _layout, _layout.delimiter == ";"

    def error(self, row: int, cause: str) -> WorkbenchError:
        """An error that names the file and the line of `row`."""
        return error_at(self._layout.path, next(islice(self._layout.rows(), row, None))[0], cause)

    def text(self, column: int) -> pd.Series:
        if self.frame[column].dtype.kind == "f":
            return self._layout.by_pandas(usecols=[column], dtype=str)[column].str.strip()
        return super().text(column)


def read_delimited(
    path: str | Path, *, header: bool | None = None, known_names: Collection[str] = (), min_columns: int = 2
) -> DelimitedTable:
    """Read a table, finding its encoding, delimiter, preamble and header.

    Args:
        header: whether the first row names the columns; by default this is detected.
        known_names: `column_key`s that mark a header even where the data is text too.
        min_columns: 1 allows a table of one column.
    """
    path = input_path(path)
    return parse_delimited(read_text(path), path, header, known_names, min_columns)


def parse_delimited(
    text: str, path: Path, header: bool | None, known_names: Collection[str], min_columns: int = 2
) -> DelimitedTable:
    """As `read_delimited`, given the text of the file at `path`."""
    if header not in (None, True, False):
        raise WorkbenchError(f"header is True, False or None, not {header!r:.60}.")
    has_tuple_ids = re.search(r"[)\]}] *[\t;|]", text[:1000])
    if _XML.match(text) or (_JSON.match(text) and not has_tuple_ids):
        raise WorkbenchError(f"{path} holds JSON or XML, not a table; save it as CSV.")
    text, is_underlined = _without_rules(text.rstrip("\n\x1a"))
    header = True if header is None and is_underlined else header
    file = io.BytesIO(text.encode() + b"\n")
    sample = best_sample(path, _first_lines(file), known_names, min_columns)
    ids = marked_ids(text, sample.delimiter)
    finder = HeaderFinder(sample, ids)
    names, first_line = finder.find(None if header is None else bool(header))
    file.seek(0)
    for _ in range(first_line - 1):
        file.readline()
    width = max(sample.width, len(names or ()))
    repeats = finder.is_no_data(names or [])
    layout = _Layout(
        path, file.read(), first_line, sample.delimiter, width, names, finder.text_ids, ids, repeats
    )
    frame = _read_plain_numbers(layout)
    table = DelimitedTable(_read_rows(layout) if frame is None else frame, layout)
    if names is None and header is not False:
        table.comment_names = finder.words_of_last_comment(first_line)
    provenance.note_file(path)
    return table


def _without_rules(text: str) -> tuple[str, bool]:
    """Blanks what a database's shell draws around a table, and says whether that underlines a header."""
    *lines, rest = text.split("\n", _MOST_LINES_ABOVE_RULE)
    lines += rest.rsplit("\n", 3)
    rules = [i for i, line in enumerate(lines) if _RULE.fullmatch(line)]
    is_underlined = any(
        0 < i < len(lines) - 1
        and lines[i + 1].strip()
        and not _ROW_COUNT.fullmatch(lines[i + 1])
        and re.match(r"[\s|]*[^\W\d]", lines[i - 1])
        and 1
        < len(re.findall("-{2,}", lines[i]))
        == len(re.split(r"\s*[|,;\t]\s*|\s+", lines[i - 1].strip("| ")))
        for i in rules[:2]
    )
    for i in rules:
        lines[i] = ""
    if _ROW_COUNT.fullmatch(lines[-1]):
        lines.pop()
    return "\n".join(lines), is_underlined


def _first_lines(file: io.BytesIO) -> dict[int, str]:
    lines, uncommented = {}, 0
    for number, line in enumerate(map(bytes.decode, file), 1):
        if line.strip() and not re.fullmatch(r'"?sep=."?\s*', line):
            lines[number] = line
            uncommented += not line.startswith(("# ", "% "))
        if uncommented == _SAMPLED_LINES:
            break
    return lines


def _read_plain_numbers(layout: _Layout) -> pd.DataFrame | None:
    """pandas' C parser, for a body of nothing but numbers; None for any other."""
    shapes = b" " + layout.body.translate(_DIGITS_AND_GAPS)
    if shapes.translate(None, b"01 .eE+-") or re.search(rb" -?0[01]", shapes):  # 007 is an id apart from 7
        return None
    try:
        frame = layout.by_pandas(low_memory=False, **_EXACT_FLOATS)
    except ValueError:
        return None
    is_plain = frame.shape[1] == layout.width and all(dtype.kind in "if" for dtype in frame.dtypes)
    # Past 2**53 a float may be an integer that lost digits.
    if not is_plain or not (frame.select_dtypes(float).abs() < 2**53).all(axis=None):
        return None
    if b" +" in shapes:  # +1 is an id apart from 1
        for column, text in layout.by_pandas(dtype=str).items():
            if frame[column].dtype.kind == "i" and text.str.startswith("+").any():
                frame[column] = text.str.strip()
    return frame


def _read_rows(layout: _Layout) -> pd.DataFrame:
    rows, chunks = layout.rows(), []
    while chunk := [fields for _, fields in islice(rows, _CHUNK_ROWS)]:
        chunks.append(pd.DataFrame(chunk, dtype=str))
    frame = pd.concat(chunks or [pd.DataFrame(columns=range(layout.width), dtype=str)], ignore_index=True)
    for column in frame:
        if frame[column].str.fullmatch(r"0|-?[1-9][0-9]{0,18}").all():
            with suppress(OverflowError):
                frame[column] = frame[column].astype("int64")
    return frame
