"""The one figure style. It changes no global setting."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from PIL import Image

# Okabe and Ito's palette, which colour-blind readers can tell apart.
BLUE, ORANGE, GREEN, RED, PURPLE, SKY, GREY = (
    "#0072B2",
    "#E69F00",
    "#009E73",
    "#D55E00",
    "#CC79A7",
    "#56B4E9",
    "#7F7F7F",
)
COLOUR_OF_KIND = {"measured": BLUE, "simulated": ORANGE, "published": GREY}

_PRINT_DPI = 300
_SETTINGS: dict[Any, Any] = {
    "axes.prop_cycle": cycler(color=[BLUE, ORANGE, GREEN, RED, PURPLE, SKY, GREY]),
    "axes.axisbelow": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": 10,
    "figure.constrained_layout.use": True,
    "figure.titlesize": 11,
    "font.size": 9,
    "grid.color": "#E5E5E5",
    "legend.frameon": False,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "savefig.dpi": 130,
    "text.parse_math": False,  # a dollar sign in a user's label stays a dollar sign
}


class _NotebookFigure(Figure):
    """Shows itself in a notebook, with no need for pyplot and its global state."""

    def _repr_png_(self) -> bytes:
        return png_of(self)


def png_of(figure: Figure) -> bytes:
    """The figure at screen resolution."""
    content = io.BytesIO()
    with styled():
        figure.savefig(content, format="png", dpi=90)
    return content.getvalue()


def files_of(figure: Figure) -> dict[str, bytes]:
    """The figure for print, by suffix: a vector PDF, and a 300 dpi PNG that a palette keeps small."""
    pdf, raster, png = io.BytesIO(), io.BytesIO(), io.BytesIO()
    with styled():
        figure.savefig(pdf, format="pdf")
        figure.savefig(raster, format="png", dpi=_PRINT_DPI, transparent=False)
    picture = Image.open(raster).convert("RGB").quantize(method=Image.Quantize.MAXCOVERAGE)
    picture.save(png, "png", dpi=(_PRINT_DPI, _PRINT_DPI))
    return {"png": png.getvalue(), "pdf": pdf.getvalue()}


@contextmanager
def styled() -> Iterator[None]:
    """Apply the style within a block, or within a function as `@styled()`."""
    with mpl.rc_context(_SETTINGS):
        yield


def new_figure(width_in: float = 8.0, height_in: float = 3.5) -> Figure:
    return _NotebookFigure(figsize=(width_in, height_in))
