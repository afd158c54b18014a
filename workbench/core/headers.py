"""Telling titles, comments and the header of a delimited file from its data.

There are three kinds of evidence. A word above a column of numbers or dates is a name. A word that recurs
in the rows below is an id. Names that the caller knows mark a header. Where these do not settle it, we ask.
"""

import re
from collections.abc import Collection

from workbench.core.delimiters import MARKER, NO_VALUE, Row, Sample, error_at, is_comment
from workbench.core.errors import WorkbenchError
from workbench.core.user_tables import NUMBER, is_number

_DATE = r"\d{1,4}([-/.])\w{1,3}\1\d{1,4}([ T].*)?|.*\d:\d\d\b.*"
_VALUE = re.compile(rf"{NUMBER}|0x[\da-f]+|{_DATE}", re.IGNORECASE)
_HASH = re.compile(r"(?=.*\d)[\da-f]{6,}")  # some such ids are all digits
_PROSE = re.compile(
    r"by|of|in|is|the|and|per|with|edges|list|graph|network|data|\w{3,}ed|.*[:.=]|[\d\W]+", re.IGNORECASE
)
_MOST_TITLE_ROWS = 20  # that look like data


def _is_value(text: str) -> bool:
    return _VALUE.fullmatch(text) is not None


def _is_word(text: str) -> bool:
    return bool(text) and not _is_value(text) and not NO_VALUE.fullmatch(text)


def _is_vague(name: str) -> bool:
    """As likely a node's name as a column's."""
    return len(name) == 1 or name.casefold() in ("start", "end")


def _could_be_ids(names: list[str], ids: Collection[str]) -> bool:
    return all(name in ids for name in names) or any(_is_vague(name) and name in ids for name in names)


def _at(fields: list[str], columns: list[int]) -> list[str]:
    return [fields[i] for i in columns if i < len(fields)]


class HeaderFinder:
    """Works on `rows`, the sample less its comments. `start` is always a place in that list."""

    def __init__(self, sample: Sample, marked_ids: Collection[str]) -> None:
        self.sample, self.width, self.is_spaced = sample, sample.width, sample.delimiter == " "
        full = [row for row in sample.plain if len(row) == self.width]
        unmarked = [row for row in full if not re.fullmatch(r"#+\d+", row[0])]  # `#3 4` is switched off
        full = unmarked if 2 * len(unmarked) > len(full) else full
        later = full[len(full) // 2 :]
        columns, half = list(zip(*later, strict=True)), len(later) / 2
        self.typed = [i for i, cells in enumerate(columns) if sum(map(_is_value, cells)) > half]
        self.dated = [i for i in self.typed if sum(map(is_number, columns[i])) < half]
        self.text_ids = 0 not in self.typed
        rows = [
            row
            for row in sample.rows
            if not is_comment(row[1], sample.delimiter, self.width, self.text_ids, marked_ids)
        ]
        self.data = [row for row in rows if not self.typed or any(map(_is_value, _at(row[1], self.typed)))]
        self.last_line_of = {
            field: line for line, row in self.data for field in row if not (self.typed and _is_value(field))
        }
        first = next((line for line, row in rows if len(row) > 1 and not self._is_detail(line, row)), 0)
        self.rows = [row for row in rows if row[0] >= first or len(row[1]) == 1]

    def find(self, header: bool | None) -> tuple[list[str] | None, int]:
        """The names, if any, and the number of the line from which on every row is data."""
        start = next((i for i, row in enumerate(self.rows) if self._is_data(*row)), len(self.rows))
        if header is False:
            while start and self._is_full(self.rows[start - 1][1]) and not self._stands_apart(start - 1):
                start -= 1
            return None, self._line(start)
        if (known := self._known_header(start, header)) is not None:
            return self._names_above(known + 1, header), self._line(known + 1)
        if names := self._commented_header(start):
            return names, self._line(start)
        while start > 1 and all(map(self._may_be_an_edge, (start - 1, start - 2))):
            start -= 1
        if start and (self._has_row_names(start, header) or self._has_other_header(start, header)):
            return self._names_above(start, header), self._line(start)
        if header and (names := self.words_of_last_comment(self._line(start))):
            return names, self._line(start)
        if header and start < len(self.rows):
            return self.rows[start][1], self._line(start + 1)
        if not self.typed and start + 1 < len(self.rows) and not self._recurs(*self.rows[start]):
            raise self._doubt(*self.rows[start])
        return None, self._line(start)

    def is_no_data(self, names: list[str]) -> bool:
        """Whether a further row of these names can only be the header again."""
        values = {field for _, row in self.data if row != names for field in row}
        has_word = any(_is_word(cell) and cell not in values for cell in _at(names, self.typed))
        return has_word or not any(_is_vague(name) or name in values for name in names)

    def words_of_last_comment(self, first_line: int) -> list[str]:
        """Those of the comment above the data, if it has one for each column and a known name among them."""
        above = [line for number, line in self.sample.lines.items() if number < first_line][-1:]
        if not above or not MARKER.match(above[0]):
            return []
        text = MARKER.sub("", above[0]).strip()
        words = [word.strip() for word in text.split(None if self.is_spaced else self.sample.delimiter)]
        words = words if len(words) == self.width else text.split()
        is_prose = any(_PROSE.fullmatch(word) for word in words)
        return words if len(words) == self.width and self.sample.known_in(words) and not is_prose else []

    def _line(self, start: int) -> int:
        return self.rows[start][0] if start < len(self.rows) else max(self.sample.lines) + 1

    def _comments_above(self, start: int) -> list[Row]:
        after, before = self._line(start - 1) if start else 0, self._line(start)
        return [row for row in self.sample.rows if after < row[0] < before]

    def _is_full(self, fields: list[str]) -> bool:
        """A header is longer than most rows where its last columns are mostly empty."""
        return len(fields) == self.width or (len(fields) > self.width and not self.is_spaced)

    def _recurs(self, line: int, fields: list[str]) -> bool:
        return any(self.last_line_of.get(field, 0) > line for field in fields if field)

    def _doubt(self, line: int, fields: list[str]) -> WorkbenchError:
        cause = f"{fields!r:.200} may be a header or data; pass header=True or header=False"
        return error_at(self.sample.path, line, cause)

    def _is_detail(self, line: int, fields: list[str]) -> bool:
        """Of an export, such as `Created:,2024-01-31`."""
        is_label = re.fullmatch(r"[A-Za-z ]{2,}:", fields[0]) is not None and not fields[1].endswith(":")
        return is_label and not self._recurs(line, fields[:1])

    def _is_sentence(self, fields: list[str]) -> bool:
        return fields[0].istitle() and fields[-1].islower() if self.is_spaced else " " in fields[0]

    def _stands_apart(self, row: int) -> bool:
        return self._line(row + 1) > self._line(row) + 1 and self._is_sentence(self.rows[row][1])

    def _is_data(self, line: int, fields: list[str]) -> bool:
        """One sign is enough: a damaged first row must not pass for a header or a title."""
        cells, is_even = _at(fields, self.typed), len(fields) == self.width
        has_value = any(map(is_number, cells)) or any(map(_is_value, _at(fields, self.dated)))
        if has_value and (is_even or 2 * sum(map(is_number, fields)) >= len(fields)):
            return True
        if is_even and (
            not self.typed or any(map(NO_VALUE.fullmatch, cells)) or any(map(_HASH.fullmatch, cells))
        ):
            return True
        if self.is_spaced:
            return len(fields) <= self.width and self._recurs(line, fields)
        lacks_its_number = (
            self.typed and not cells and len(fields) > 1 and not re.search("[ :]", "".join(fields))
        )
        return bool(lacks_its_number) or self._recurs(line, fields)

    def _may_be_an_edge(self, start: int) -> bool:
        """Two columns of numbers may be ids, and then so may two words above them."""
        fields = self.rows[start][1]
        is_next = self._line(start + 1) == self._line(start) + 1
        return len(self.typed) == self.width == len(fields) == 2 and is_next and not self._is_sentence(fields)

    def _names_above(self, start: int, header: bool | None) -> list[str]:
        line, names = self.rows[start - 1]
        if self._has_row_names(start, header):
            return ["", *names]
        if self.is_spaced and len(names) > self.width:
            raise error_at(self.sample.path, line, f"{len(names)} names stand above {self.width} columns")
        return [MARKER.sub("", names[0]).strip(), *names[1:]]

    def _known_header(self, start: int, header: bool | None) -> int | None:
        """A row of known names above the data, or one that only looks like data."""
        named = [
            i
            for i, (_, row) in enumerate(self.rows[: start + _MOST_TITLE_ROWS])
            if self.sample.is_named(row) or (i in (start - 1, start) and self._names_a_number(row))
        ]
        fitting = [i for i in named if not self.is_spaced or len(self.rows[i][1]) <= self.width]
        if above := [i for i in fitting if i < start]:
            return max(above, key=lambda i: (self._has_clear_name(self.rows[i][1]), i))
        if fitting and self._follows_titles(start, fitting[0]) and self._names_columns(fitting[0], header):
            return fitting[0]
        return start - 1 if start - 1 in named else None

    def _has_clear_name(self, fields: list[str]) -> bool:
        return not all(map(_is_vague, self.sample.known_in(fields)))

    def _names_a_number(self, fields: list[str]) -> bool:
        """One known name is enough where it stands above numbers, as `time` does."""
        return len(self.typed) < self.width == len(fields) and self._has_clear_name(_at(fields, self.typed))

    def _follows_titles(self, start: int, row: int) -> bool:
        """Whether what looked like data above a row of known names is titles, such as `Exported, 2024`."""
        if row == start:
            return True
        (line_above, above), (line, names) = self.rows[row - 1 : row + 1]
        cells = _at(names, self.typed)
        is_apart = line_above < line - 1 or self._is_sentence(above)
        if any(map(_is_value, cells)) or not (
            is_apart or self._has_clear_name(names) or any(map(_is_word, cells))
        ):
            return False
        if not (self.typed or is_apart) and self._recurs(line, names):
            return False
        return not any(
            is_number(fields[0])
            or self._recurs(line, fields[:1])
            or (len(fields) == self.width > 2 and sum(map(_is_value, fields)) == len(self.typed) > 0)
            for line, fields in self.rows[start:row]
        )

    def _names_columns(self, row: int, header: bool | None) -> bool:
        """Whether a row of known names is the header, and not an edge such as one from `u` to `v`."""
        line, fields = self.rows[row]
        below = [other for number, other in self.data if number > line and other != fields]
        words, cells = [field for field in fields if not _is_value(field)], _at(fields, self.typed)
        numbers, has_word = set(filter(_is_value, cells)), any(map(_is_word, cells))
        ids = {field for other in below for field in (_at(other, self.typed) if has_word else other)}
        is_first = all(len(above) == 1 or self._is_sentence(above) for _, above in self.rows[:row])
        if fields[0] == "" and not self.text_ids and (not numbers or fields[1] == "0"):  # pandas' index
            return True
        if numbers or (any(cells) and not has_word):
            signs = self._has_clear_name(fields) + has_word
            if not signs or not ids.isdisjoint(words) or not (is_first or signs == 2):
                return False
            is_sure = signs == 2 or numbers == {"0"}  # pandas calls an unnamed column 0
        else:
            is_pair = any(pair <= set(map(str.casefold, words)) for pair in ({"u", "v"}, {"start", "end"}))
            is_sure = (has_word or is_pair or self._has_clear_name(fields)) and not _could_be_ids(words, ids)
        if not is_sure and header is None:
            raise self._doubt(line, fields)
        return is_sure or is_first

    def _has_other_header(self, start: int, header: bool | None) -> bool:
        """Whether the row above the data, whose names we do not know, is a header and not a title."""
        line, names = self.rows[start - 1]
        if not self._is_full(names) or (self._comments_above(start) and not self.sample.known_in(names)):
            return False
        has_words_below = any(_is_word(field) for _, row in self.rows[start:] for field in row)
        if header is None and has_words_below and self._may_be_an_edge(start - 1):
            raise self._doubt(line, names)
        return True

    def _commented_header(self, start: int) -> list[str] | None:
        """As SNAP writes it. Any comment but the last must hold nothing but known names."""
        for distance, (line, fields) in enumerate(reversed(self._comments_above(start))):
            words = re.findall(r"\w+", self.sample.lines[line].rpartition(":")[2])
            if len(words) == self.width == len(self.sample.known_in(words)):
                return words
            first = MARKER.sub("", fields[0]).strip()
            keeps_first = first or (len(fields) == self.width and not self.is_spaced)  # a column called #
            names = [first, *fields[1:]] if keeps_first else fields[1:]
            fits = len(names) == self.width or not self.is_spaced
            if fits and not distance and self.sample.is_named(names):
                return names
        return None

    def _has_row_names(self, start: int, header: bool | None) -> bool:
        """R and pandas can write a first column of row names, and no name above it."""
        (line, names), below = self.rows[start - 1], [row for _, row in self.rows[start:]]
        labels = [row[0] for row in below]
        if len(names) != self.width - 1 or self._line(start) != line + 1 or len(set(labels)) < len(labels):
            return False
        firsts = self.sample.lines[line][0] + self.sample.lines.get(line + 1, " ")[0]
        is_marked = firsts == '""' or (self.is_spaced and firsts[0] == " " != firsts[1])  # by R, by pandas
        is_numbered = all(map(str.isdecimal, labels))
        counts = any(labels == [str(i + first) for i in range(len(labels))] for first in (0, 1))
        has_known = bool(self.sample.known_in(names))
        if len(names) == 1:
            return has_known and is_numbered and (is_marked or counts)
        if not is_marked and _ends_unnamed(below, names):
            return False
        is_named = self.sample.is_named(names) or all(re.fullmatch(r"[VX]\d+", name) for name in names)
        # Under a title of a few words, a few edges may well start 1, 2, 3.
        counts_on = counts and (len(labels) >= 10 or not self.is_spaced or bool(header))
        if (is_marked and (is_named or is_numbered)) or (counts and is_named) or (counts_on and has_known):
            return True
        # Once rows are filtered or sorted, their numbers have gaps. A title holds spaces or a capital.
        are_labels = all(map(str.isidentifier, names)) and ", " not in self.sample.lines[line]
        is_no_title = not self.is_spaced or (len(labels) >= 10 and names[0].islower())
        may_have = is_named or is_marked or counts_on or (is_numbered and are_labels and is_no_title)
        if may_have and not header:
            cause = "one name fewer than columns; add it, or pass header=True if the first holds row names"
            raise error_at(self.sample.path, line, cause)
        return may_have


def _ends_unnamed(rows: list[list[str]], names: list[str]) -> bool:
    """Whether the last column is the one with no name: a clock after its date, or a weight after two ids."""
    if all(re.fullmatch(r"\d+[-/.]\w+[-/.]\d+ \d\d?:\d\d\S*", " ".join(row[-2:])) for row in rows):
        return bool(rows and re.search("time|date|^ts?$", names[-1], re.IGNORECASE))
    before, last = (any(re.fullmatch(r"-?\d*[.,]\d+", row[i]) for row in rows if row[1:]) for i in (-2, -1))
    return len(names) == 2 and last and not before
