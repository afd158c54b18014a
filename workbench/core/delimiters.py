"""Splitting lines into rows of fields, and choosing the delimiter that does it best."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from workbench.core.errors import WorkbenchError
from workbench.core.user_tables import column_key, is_number

MOST_COLUMNS = 20_000
_DELIMITERS = ("\t", ";", ",", "|", " ")  # of two that fit equally well, the earlier wins
_MOST_QUOTED_LINES = 100
MARKER = re.compile(r'^"?(#+|%+|//)')
_DECIMAL_COMMA = re.compile(r"[+-]?\d+,\d+([eE][+-]?\d+)?")
_SPACED_FIELD = re.compile(r'"((?:[^"]|"")*+)"(?!\S)|(\S+)')
_QUOTED = re.compile(r'(?<![^\t;,| ])"(?:[^"]|"")*+"(?![^;,|\s])')
_NO_DELIMITERS = str.maketrans("\t;,|", "____")
_WORD_NUMBERS = re.compile(r"(\s*+[+-]?(0|[1-9]\d*+)(\.\d++)?(?!\S))++\s*+")
NO_VALUE = re.compile(r"n/?a|nan|nat|null|none|\\N|[+-]?inf(inity)?|-|\?|#[a-z/0]+[!?]|#n/a", re.I)

Row = tuple[int, list[str]]  # a line number and the fields there


def error_at(path: Path, line: int, cause: str) -> WorkbenchError:
    return WorkbenchError(f"{path}, line {line}: {cause}.")


def split_rows(path: Path, lines: Iterable[tuple[int, str]], delimiter: str) -> Iterator[Row]:
    """The rows that are not blank, less empty fields at their ends. A quoted field may span lines."""
    numbered = iter(lines)
    for number, written in numbered:
        line = _with_doubled_quotes(written) if '\\"' in written else written
        if '"' not in line or line.startswith("# "):
            fields = line.replace('"', "").split(None if delimiter == " " else delimiter)
        elif delimiter == " ":
            fields = [bare or quoted.replace('""', '"') for quoted, bare in _SPACED_FIELD.findall(line)]
        else:
            try:
                fields = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
                if fields[-1].endswith("\n"):  # strictly, or two stray marks would swallow the rows between
                    more = chain([line], (text for _, text in islice(numbered, _MOST_QUOTED_LINES - 1)))
                    fields = next(csv.reader(more, delimiter=delimiter, skipinitialspace=True, strict=True))
            except csv.Error:
                raise error_at(
                    path, number, "a quotation mark is never closed, or its row is too long"
                ) from None
        fields = [field.strip() for field in fields]
        while fields and not fields[-1]:
            fields.pop()
        if fields:
            yield number, fields


def _with_doubled_quotes(line: str) -> str:
    """R and MySQL put a backslash before a quotation mark. In other files a field may end in a backslash."""
    doubled = line.replace('\\"', '""')
    return doubled if '"' in _QUOTED.sub("", line) and '"' not in _QUOTED.sub("", doubled) else line


def marked_ids(text: str, delimiter: str) -> frozenset[str]:
    """Fields that start like a comment and are ids, as they are quoted or also stand in a later column."""
    if delimiter == " " and '"' not in text:
        return frozenset()
    mark = re.escape(delimiter)
    quoted = re.findall(r'"([#%][^"\n]*)"', text) if '"#' in text or '"%' in text else []
    is_later = delimiter != " " and any(delimiter + start in text for start in "#%")
    later = re.findall(rf"{mark}([#%][^{mark}\n]*)", text) if is_later else []
    return frozenset(field.strip() for field in quoted + later)


def is_comment(
    fields: list[str], delimiter: str, width: int, text_ids: bool, ids: Collection[str] = ()
) -> bool:
    """A full row whose first field only starts like a comment, as the id `#ml` does, is data."""
    marker = MARKER.match(fields[0])
    if marker is None or NO_VALUE.fullmatch(fields[0]) or (len(fields) == width > 1 and fields[0] in ids):
        return False
    rest = fields[0][marker.end() :]
    if len(fields) != width or (delimiter == " " and not rest) or (is_number(rest) and not text_ids):
        return True
    numbers = list(map(is_number, fields[1:] or [rest]))
    if rest.startswith(" "):  # in a CSV file, `% body fat,bmi,0.5` is likelier a row than one switched off
        return not (marker[1] == "%" and delimiter in ",;" and text_ids and width > 2 and numbers[-1])
    return not (text_ids or (rest[:1].isalnum() and all(numbers)) or (rest.isalpha() and numbers[-1]))


def _has_decimal_commas(lines: Iterable[str]) -> bool:
    """As in `ann bob 0,5`, and not in `555 0100,555 0199`. The last lines decide, as they are no title."""
    rows = [line.replace('"', "").split() for line in [each for each in lines if "," in each][-3:]]
    words = [word for row in rows for word in row[:50] if "," in word]
    return (
        bool(rows)
        and all("," in "".join(row[2:]) for row in rows)
        and all(map(_DECIMAL_COMMA.fullmatch, words))
    )


def _mixes_tabs_and_spaces(rows: list[list[str]]) -> bool:
    """As KONECT's files of numbers do. Two ids with spaces in the same places, like phone numbers, do not."""
    if not all(_WORD_NUMBERS.fullmatch(" ".join(row)) for row in rows):
        return False
    shapes = [[re.sub(r"\d", "0", field) for field in row[:2]] for row in rows if " " in "".join(row[:2])]
    return 2 * sum(shape[:1] != shape[1:] for shape in shapes) > len(shapes)


@dataclass
class Sample:
    """The first rows of a file, split by one delimiter."""

    path: Path
    lines: dict[int, str]
    delimiter: str
    known_names: Collection[str]
    min_columns: int

    def __post_init__(self) -> None:
        self.rows: list[Row] = []
        with suppress(WorkbenchError):  # an open quote is reported when the whole file is read
            self.rows.extend(split_rows(self.path, self.lines.items(), self.delimiter))
        self.plain = [row for _, row in self.rows if not is_comment(row, self.delimiter, len(row), True)]
        widths = Counter(len(row) for row in reversed(self.plain) if len(row) >= self.min_columns)
        self.width = widths.most_common(1)[0][0] if widths else 0

    def known_in(self, fields: list[str]) -> list[str]:
        """Those that are names of columns which the caller knows."""
        return [field for field in fields[:MOST_COLUMNS] if column_key(field) in self.known_names]

    def is_named(self, fields: list[str]) -> bool:
        is_pandas_default = len(fields) > 2 and fields == ["", *map(str, range(len(fields) - 1))]
        return is_pandas_default or len(self.known_in(fields)) >= min(2, self.width)

    def fit(self) -> tuple[float, ...]:
        """Greater where the delimiter splits most rows, and leaves no other delimiter in their fields."""
        split = [row for row in self.plain if len(row) > 1]
        if not split:
            return (0, False, self.delimiter == ",")
        fields = [field for row in split for field in row[:50]]
        clean = sum(is_number(field) or not re.search(r"[\t;,|]", field) for field in fields) / len(fields)
        uncommented = (line for line in self.lines.values() if not line.startswith(("# ", "% ")))
        if self.delimiter == "," and _has_decimal_commas(uncommented):
            clean = 0
        if self.delimiter == "\t" and _mixes_tabs_and_spaces(self.plain):
            clean = 0
        # Rows above the first number may be a title, which says nothing of the delimiter.
        start = next((i for i, row in enumerate(self.plain) if re.match(r"[\d+-]", row[0])), 0)
        body = self.plain[start:] if start < len(self.plain) - 1 else self.plain
        if len(body) == 2 and max(self.lines) - 1 not in self.lines and not is_number(body[0][0][:1]):
            body = body[1:]  # a title, a blank line and a single row
        share = sum(len(row) > 1 for row in body) / len(body)
        is_firm = self.delimiter != " "  # spaces also turn up inside fields and titles
        headers = [row for row in split[:20] if len(row) >= self.width - 1 and self.is_named(row)]
        has_header = (1 + is_firm) * any(is_firm or self.known_in(row) == row for row in headers)
        ends_in_number = is_number(split[-1][-1]) and not is_number(split[-1][0])
        if self.delimiter == "|" and len(split[-1]) == 3 and "," not in split[-1][0]:
            ends_in_number = False  # as in `TP53|7157,MDM2|4193`
        links = not {row[0] for row in split}.isdisjoint(row[1] for row in split)
        return (self.width > 1, share > 0.5, has_header, clean > 0.8, is_firm, share, links, ends_in_number)


def best_sample(path: Path, lines: dict[int, str], known_names: Collection[str], min_columns: int) -> Sample:
    masked = {  # what is quoted says nothing of the delimiter
        number: _QUOTED.sub(lambda quoted: quoted[0].translate(_NO_DELIMITERS), line) if '"' in line else line
        for number, line in lines.items()
    }
    best = max((Sample(path, masked, each, known_names, min_columns) for each in _DELIMITERS), key=Sample.fit)
    sample = best if masked == lines else Sample(path, lines, best.delimiter, known_names, min_columns)
    if not sample.width:
        list(split_rows(path, lines.items(), ","))  # raises if an open quote is the cause
        raise WorkbenchError(f"{path} holds no rows of fields split by comma, semicolon, tab or spaces.")
    if sample.width > 1000 and len(sample.plain) == 1:
        raise WorkbenchError(f"{path} is one line of {sample.width:,} fields; give each row a line.")
    if sample.width > MOST_COLUMNS:
        raise WorkbenchError(f"{path} has {sample.width:,} fields in a row; the limit is {MOST_COLUMNS:,}.")
    return sample
