"""Tables as a reader should see them. It changes no pandas option."""

import math

import pandas as pd


def three_digits(value: float) -> str:
    if math.isnan(value):
        return ""
    return f"{value:.0f}" if 100 <= abs(value) < 1e15 else f"{value + 0.0:.3g}"  # adding drops a zero's sign


def html_of(table: pd.DataFrame, index: bool = False) -> str:
    """Fractions to three digits, gaps left blank, and text whole, so that no verdict's reason is cut."""
    return table.to_html(
        index=index,
        max_rows=pd.get_option("display.max_rows"),
        na_rep="",
        float_format=three_digits,
        border=0,
        classes="mathjax_ignore",  # a dollar sign stays a dollar sign
    )


class ReadableTable(pd.DataFrame):
    """A DataFrame that a notebook shows through `html_of`. What is derived from it is a plain one."""

    def _repr_html_(self) -> str:
        return html_of(self)
