"""A table or figure of the report, with the files that it is exported as."""

import base64
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from workbench.core.errors import WorkbenchError
from workbench.core.style import files_of
from workbench.core.table_files import csv_of
from workbench.runner.report.latex import latex_of
from workbench.runner.report.tables import Cells

EXPORTS_NAME = "exports"
_MEDIA_TYPES = {"csv": "text/csv", "tex": "application/x-tex", "png": "image/png", "pdf": "application/pdf"}


@dataclass(frozen=True)
class Item:
    place: tuple[str, ...]  # the folders below the exports, and last its own name
    caption: str
    files: dict[str, bytes]  # by suffix
    cells: Cells | None = None

    @property
    def name(self) -> str:
        return self.place[-1]

    @property
    def path(self) -> str:
        """From the page's folder, and without a suffix."""
        return "/".join((EXPORTS_NAME, *self.place))

    def data_uri(self, suffix: str) -> str:
        return f"data:{_MEDIA_TYPES[suffix]};base64,{base64.b64encode(self.files[suffix]).decode()}"

    def export(self, out: Path) -> None:
        folder = (out / self.path).parent
        try:
            for suffix, content in self.files.items():
                folder.mkdir(parents=True, exist_ok=True)
                (folder / f"{self.name}.{suffix}").write_bytes(content)
        except OSError as error:
            raise WorkbenchError(f"Cannot write {folder}: {error.strerror}; choose another --out.") from error


def table_item(place: tuple[str, ...], caption: str, table: pd.DataFrame, cells: Cells) -> Item:
    files = {"csv": csv_of(table, place[-1])[0], "tex": latex_of(cells, caption).encode(errors="replace")}
    return Item(place, caption, files, cells)


def figure_item(place: tuple[str, ...], caption: str, figure: Figure) -> Item:
    return Item(place, caption, files_of(figure))
