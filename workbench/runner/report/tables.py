"""A table as the text of its cells, and as booktabs LaTeX."""

import re
from dataclasses import dataclass

import pandas as pd

from workbench.core.display import three_digits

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
        "\N{GREEK SMALL LETTER DELTA}": r"$\delta$",
        "\N{GREEK SMALL LETTER MU}": r"$\mu$",
        **dict.fromkeys(map(chr, [*range(32), 127]), " "),
    }
)


@dataclass(frozen=True)
class Cells:
    names: list[str]
    is_numeric: list[bool]
    rows: list[tuple[str, ...]]


def cells_of(table: pd.DataFrame) -> Cells:
    """Fractions to three digits; whole numbers and text in full."""
    columns = [column for _, column in table.items()]
    return Cells(
        [str(name) for name in table.columns],
        [column.dtype.kind in "iuf" for column in columns],
        list(zip(*map(_texts, columns), strict=True)),
    )


def _texts(column: pd.Series) -> list[str]:
    if column.dtype.kind == "f":
        values = column.tolist()
        if column.name == "published":  # as its source gives it
            return [f"{value:.12g}" if value == value else "" for value in values]
        if all(value != value or value % 1 == 0 for value in values):
            return list(map(three_digits, values))
        return [f"{value:#.3g}" if 1e-3 <= abs(value) < 99.9 else three_digits(value) for value in values]
    return ["" if value is pd.NA or value != value else str(value) for value in column.tolist()]


def latex_of(cells: Cells, comment: str) -> str:
    """A `tabular` for `\\input`, which needs the booktabs package."""

    def line(texts: list[str] | tuple[str, ...], is_numeric: list[bool]) -> str:
        pairs = zip(texts, is_numeric, strict=True)
        return " & ".join(_number(text) if numeric else _text(text) for text, numeric in pairs) + r" \\"

    return "\n".join(
        [
            f"% {' '.join(comment.split()).replace('^^', '^ ^')}",
            r"\begin{tabular}{" + "".join("r" if numeric else "l" for numeric in cells.is_numeric) + "}",
            r"\toprule",
            line(cells.names, [False] * len(cells.names)),
            r"\midrule",
            *(line(row, cells.is_numeric) for row in cells.rows),
            r"\bottomrule",
            r"\end{tabular}",
            "",
        ]
    )


def _text(text: str) -> str:
    return text.translate(_LATEX_OF).replace("--", "-{}-")


def _number(text: str) -> str:
    if "e" in text or "-" in text or "inf" in text:
        return "$" + re.sub(r"e\+?(-?)0*(\d+)", r"\\times10^{\1\2}", text).replace("inf", r"\infty") + "$"
    return text
