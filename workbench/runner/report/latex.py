"""A table as booktabs LaTeX that fits an article's text: wrapped, split into panels, and long if need be."""

import math
import re
from dataclasses import dataclass

from workbench.runner.report.tables import Cells

_LINE_PT = 340  # an article's text is 345 pt wide at 10 pt, and wider at the other sizes
_GAP_PT, _ROW_PT, _TALLEST_PT = 7, 10, 460
_TEXT_WIDTHS_PT = (130, 90, 60)  # at which text may wrap: the widest that costs no further panel is taken
_LONGEST_PIECE = 14
_ROW_NUMBER = "#"
# Upper bounds for Computer Modern at 8 pt. Any other character counts as the widest.
_WIDTHS_PT = {
    **dict.fromkeys("il.,:;'![]|`", 2.4),
    **dict.fromkeys(" fj-", 2.9),
    **dict.fromkeys("rstI()", 3.4),
    **dict.fromkeys("0123456789acegoz/$*", 4.3),
    **dict.fromkeys("bdhknpquvxyJSµ²?", 4.8),
    **dict.fromkeys("wABCDEFGHKLNOPQRTUVXYZ_+=&<>±", 6.7),
    **dict.fromkeys("m%#", 7.1),
}
_WIDEST_PT = 8.8

# pandas' own escaping leaves < > | to print as other glyphs, and a leading [ or * to join the \\ above.
_LATEX_OF = str.maketrans(
    {
        **{character: "\\" + character for character in "&%$#_{}"},
        **{character: "{" + character + "}" for character in "[]*`"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "\N{LESS-THAN OR EQUAL TO}": r"$\leq$",
        "\N{GREATER-THAN OR EQUAL TO}": r"$\geq$",
        "\N{ALMOST EQUAL TO}": r"$\approx$",
        "\N{MINUS SIGN}": "$-$",
        "\N{PLUS-MINUS SIGN}": r"$\pm$",
        "\N{MULTIPLICATION SIGN}": r"$\times$",
        "\N{RIGHTWARDS ARROW}": r"$\to$",
        "\N{SUPERSCRIPT TWO}": "$^2$",
        "\N{GREEK SMALL LETTER DELTA}": r"$\delta$",
        **dict.fromkeys("\N{GREEK SMALL LETTER MU}\N{MICRO SIGN}", r"$\mu$"),
        **dict.fromkeys(map(chr, [*range(32), 127]), " "),
    }
)
_OPENING = r"\begingroup\fontsize{8}{10}\selectfont\frenchspacing\setlength{\tabcolsep}{3.5pt}"
# So that a document without the longtable package still compiles.
_LONG_OR_PLAIN = (
    r"\ifdefined\endhead\setlength{\LTleft}{0pt}"
    r"\else\let\longtable\tabular\let\endlongtable\endtabular\def\endhead{}\fi"
)


@dataclass(frozen=True)
class _Column:
    heading: str
    texts: list[str]
    is_numeric: bool
    least_pt: float  # its widest piece that cannot be broken
    full_pt: float  # with no cell wrapped

    def width_pt(self, wrap_pt: float) -> float:
        """Long text gets more room, so that it keeps to a few lines."""
        return max(self.least_pt, min(self.full_pt, max(wrap_pt, min(self.full_pt / 6, 180))))


def latex_of(cells: Cells, comment: str) -> str:
    """Text for `\\input`. It needs the booktabs package, and longtable to break a table over pages."""
    note = ""
    if _total_pt(_columns(cells), _TEXT_WIDTHS_PT[0]) > _LINE_PT:
        cells, note = cells.without_constants() if len(cells.rows) > 1 else (_on_its_side(cells), "")
    columns, labels = _columns(cells), cells.label_places()
    layouts = [_panels(columns, labels, wrap_pt) for wrap_pt in _TEXT_WIDTHS_PT]
    best = min(layouts, key=lambda panels: (panels[0][0].heading == _ROW_NUMBER, len(panels)))
    panels = [(panel, _widths_pt(panel)) for panel in best]
    is_long = sum(_height_pt(*panel) for panel in panels) > _TALLEST_PT
    blocks = [_tabular(*panel, is_long) for panel in panels]
    if note:
        blocks.append(r"{\raggedright\noindent " + _breakable(note) + r"\par}")
    return "\n".join(
        [
            f"% {' '.join(comment.split()).replace('^^', '^ ^')}",
            _OPENING,
            *[_LONG_OR_PLAIN] * is_long,
            "\n\\par\\medskip\n".join(blocks),
            r"\par\endgroup",
            "",
        ]
    )


def _on_its_side(cells: Cells) -> Cells:
    """A wide table of one row or none."""
    if not cells.rows:
        return Cells(["no rows"], [False], [])
    rows = [(heading, text) for heading, text in zip(cells.headings, cells.rows[0], strict=True) if text]
    return Cells(["quantity", "value"], [False, False], list(rows))


def _columns(cells: Cells) -> list[_Column]:
    return [
        _column(heading, cells.column(place), is_numeric)
        for place, (heading, is_numeric) in enumerate(zip(cells.headings, cells.is_numeric, strict=True))
    ]


def _column(heading: str, texts: list[str], is_numeric: bool) -> _Column:
    distinct = set(texts)
    full_pt = max(map(_number_pt if is_numeric else _text_pt, distinct), default=0)
    words = (word for text in (heading, *(() if is_numeric else distinct)) for word in text.split())
    piece_pt = max((_text_pt(piece) for word in words for piece in _pieces(word)), default=0)
    least_pt = max(piece_pt, full_pt if is_numeric else 0)
    return _Column(heading, texts, is_numeric, math.ceil(least_pt), math.ceil(max(full_pt, least_pt)))


def _total_pt(columns: list[_Column], wrap_pt: float) -> float:
    return sum(column.width_pt(wrap_pt) + _GAP_PT for column in columns) - _GAP_PT


def _panels(columns: list[_Column], label_places: list[int], wrap_pt: float) -> list[list[_Column]]:
    """The columns in groups that fit the line. Each group repeats the rows' labels, or else their numbers."""
    if _total_pt(columns, wrap_pt) <= _LINE_PT:
        return [columns]
    labels = [columns[place] for place in label_places]
    if _total_pt(labels, wrap_pt) <= _LINE_PT / 2:
        rest = [column for place, column in enumerate(columns) if place not in label_places]
    else:
        labels = [_column(_ROW_NUMBER, [str(row) for row in range(1, len(columns[0].texts) + 1)], True)]
        rest = columns
    panels = [list(labels)]
    for column in rest:
        if _total_pt([*panels[-1], column], wrap_pt) > _LINE_PT and len(panels[-1]) > len(labels):
            panels.append(list(labels))
        panels[-1].append(column)
    return panels


def _widths_pt(columns: list[_Column]) -> list[float]:
    """Room goes a point at a time to the cells that wrap most, and then to such headings."""
    widths = [column.least_pt for column in columns]
    room_pt = int(_LINE_PT - sum(widths) - _GAP_PT * (len(columns) - 1))
    for wanted in ([each.full_pt for each in columns], [_text_pt(each.heading) for each in columns]):
        while room_pt > 0 and (short := [i for i, width in enumerate(widths) if width < wanted[i]]):
            widths[min(short, key=lambda i: widths[i] / math.sqrt(wanted[i]))] += 1
            room_pt -= 1
    return widths


def _height_pt(columns: list[_Column], widths_pt: list[float]) -> float:
    def lines(text: str, width_pt: float) -> int:
        return 1 if _text_pt(text) <= width_pt else math.ceil(1.2 * _text_pt(text) / width_pt)

    rows = zip(*([column.heading, *column.texts] for column in columns), strict=True)
    return _ROW_PT * (2 + sum(max(map(lines, row, widths_pt)) for row in rows))


def _tabular(columns: list[_Column], widths_pt: list[float], is_long: bool) -> str:
    kinds, headings, bodies = [], [], []
    for column, width_pt in zip(columns, widths_pt, strict=True):
        wraps = column.full_pt > width_pt
        kinds.append(f"p{{{width_pt:g}pt}}" if wraps else "r" if column.is_numeric else "l")
        # A longtable learns its widths only on a second pass, unless the headings give them.
        if is_long or _text_pt(column.heading) > width_pt:
            side = r"\raggedleft" if column.is_numeric else r"\raggedright"
            headings.append(
                rf"\parbox[b]{{{width_pt:g}pt}}{{{side}\strut {_breakable(column.heading)}\strut}}"
            )
        else:
            headings.append(_text(column.heading))
        as_latex = _wrapped if wraps else _number if column.is_numeric else _text
        bodies.append(list(map(as_latex, column.texts)))
    # \raggedright takes \\ for its own.
    end = r" \tabularnewline" if kinds[-1].startswith("p") else r" \\"
    environment = "longtable" if is_long else "tabular"
    return "\n".join(
        [
            rf"\noindent\begin{{{environment}}}{{@{{}}{''.join(kinds)}@{{}}}}",
            r"\toprule",
            " & ".join(headings) + end,
            r"\midrule" + r"\endhead" * is_long,
            *(" & ".join(row) + end for row in zip(*bodies, strict=True)),
            r"\bottomrule",
            rf"\end{{{environment}}}",
        ]
    )


def _pieces(word: str) -> list[str]:
    """Where a line may break within a long word, such as a path."""
    if len(word) <= _LONGEST_PIECE:
        return [word]
    return re.findall(rf"[^/_,:=-]{{0,{_LONGEST_PIECE - 1}}}.", word)


def _text_pt(text: str) -> float:
    return sum(_WIDTHS_PT.get(character, _WIDEST_PT) for character in text)


def _number_pt(text: str) -> float:
    return _text_pt(text) + 4 * text.count("-") + 14 * text.count("e")


def _text(text: str) -> str:
    return text.translate(_LATEX_OF).replace("--", "-{}-")


def _breakable(text: str) -> str:
    return " ".join(r"\allowbreak{}".join(map(_text, _pieces(word))) for word in text.split())


def _wrapped(text: str) -> str:
    return text and r"\raggedright " + _breakable(text)


def _number(text: str) -> str:
    if not re.search(r"[-e±]|inf", text):
        return text
    text = re.sub(r"e\+?(-?)0*(\d+)", r"{\\times}10^{\1\2}", text)
    return "$" + text.replace("inf", r"\infty").replace("±", r"\pm") + "$"
