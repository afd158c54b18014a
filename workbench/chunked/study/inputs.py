"""The texts and pages that the study reads: the catalogue's, the user's, or generated ones."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from workbench.chunked.ocr.images import load_bgr
from workbench.chunked.study.models import WORDS, Model
from workbench.chunked.study.scales import Grid
from workbench.core import provenance
from workbench.core.catalogue import DataUnavailableError, fetch
from workbench.core.errors import WorkbenchError
from workbench.core.extras import require
from workbench.core.files import input_path
from workbench.core.text_files import encoding_of, open_text

_GOODS = ("Green tea", "Rye bread", "Oat milk", "Lemons", "Rice", "Olive oil, cold pressed", "Soap")


@dataclass(frozen=True)
class Corpus:
    name: str
    origin: str  # real or generated
    texts: list[str]
    note: str = ""
    labels: list[int] = field(default_factory=list)
    questions: list[list[str]] = field(default_factory=list)  # that each text answers


@dataclass(frozen=True)
class Page:
    name: str
    origin: str
    rgb: np.ndarray
    lines: list[np.ndarray] = field(default_factory=list)  # a receipt's labelled boxes, cut out
    labels: list[str] = field(default_factory=list)
    note: str = ""


def load_corpora(grid: Grid, texts_file: str = "") -> list[Corpus]:
    """A seeded sample of the user's file (a text a line), or else of SST-2 and of XQuAD."""
    rng = np.random.default_rng(grid.seed)

    def sample(texts: list[Any], count: int) -> list[Any]:
        return [texts[i] for i in sorted(rng.permutation(len(texts))[:count])]

    if texts_file:
        path = input_path(texts_file)
        if not (texts := _lines_of(path)):
            raise WorkbenchError(f"{path} holds no text.")
        provenance.note_file(path)
        # About as much work as the sentences that it replaces.
        count = max(grid.paragraphs, round(grid.sentences * min(1.0, 150 / np.mean(list(map(len, texts))))))
        return [Corpus(path.name, "real", sample(texts, count), f"of {len(texts)} lines")]

    corpora = []
    for name, read, answers, kind, count, words in (
        ("SST-2", _sst2, "labels", "sentences", grid.sentences, 18),
        ("XQuAD", _xquad, "questions", "paragraphs", grid.paragraphs, 130),
    ):
        note = ""
        if grid.scale != "smoke":
            try:
                texts, known = map(list, zip(*sample(read(), count), strict=True))
                answered: dict[str, Any] = {answers: known}
                corpora.append(Corpus(name, "real", texts, **answered))
                continue
            except DataUnavailableError as error:
                print(note := str(error))
        counts = np.ceil(rng.gamma(4, words / 4, count)).astype(int)
        corpora.append(Corpus(kind, "generated", [" ".join(rng.choice(WORDS, n)) for n in counts], note))
    return corpora


def load_pages(grid: Grid, image: str = "") -> list[Page]:
    """Receipts with labelled lines, then unlabelled pages: the user's, or a scan and a map at `paper`."""
    others = []
    if image:
        others.append(Page(Path(image).name, "real", _rgb(input_path(image))))
        provenance.note_file(input_path(image))
    note = ""
    if grid.scale != "smoke":
        try:
            tables = [path for path in fetch("sroie") if path.suffix == ".csv"][: grid.receipts]
            for name in ("eurotext", "baiona") if grid.scale == "paper" and not image else ():
                picture = next(path for path in fetch(name) if path.suffix != ".txt")
                others.append(Page(name, "real", _rgb(picture)))
            return [*(_receipt(table, grid) for table in tables), *others]
        except DataUnavailableError as error:
            print(note := str(error))
    count = grid.lines_per_receipt or 40
    return [*(generated_page(count, grid.seed_of(i), note) for i in range(grid.receipts)), *others]


def generated_page(lines: int = 6, seed: int = 0, note: str = "") -> Page:
    """A made-up receipt, with goods on the left and prices on the right."""
    from matplotlib import get_data_path

    rng = np.random.default_rng(seed)
    font = require("PIL.ImageFont", "chunked").truetype(
        Path(get_data_path()) / "fonts/ttf/DejaVuSans.ttf", 28
    )
    page = require("PIL.Image", "chunked").new("RGB", (736, max(736, 26 * lines + 100)), "white")
    pen, boxes, labels = require("PIL.ImageDraw", "chunked").Draw(page), [], []
    for line in range(lines):
        row, is_price = divmod(line, 2)
        labels.append(f"{rng.uniform(1, 40):.2f}" if is_price else str(rng.choice(_GOODS)))
        corner = (580 if is_price else 40, 40 + 52 * row)
        pen.text(corner, labels[-1], "black", font)
        left, top, right, bottom = pen.textbbox(corner, labels[-1], font)
        boxes.append((left - 4, top - 4, right + 4, bottom + 4))
    pictures = [np.asarray(page.crop(box)) for box in boxes]
    return Page(f"generated {seed}", "generated", np.asarray(page), pictures, labels, note)


def inputs_table(models: list[Model], corpora: list[Corpus], pages: list[Page]) -> pd.DataFrame:
    """What was used, and the one-off costs that the timings leave out."""
    rows = [
        *((m.name, m.origin, "model", m.load_s, m.calibration_s, m.note) for m in models),
        *((c.name, c.origin, f"{len(c.texts)} texts", None, None, c.note) for c in corpora),
        *((p.name, p.origin, f"page, {len(p.labels)} labelled lines", None, None, p.note) for p in pages),
    ]
    return pd.DataFrame(rows, columns=["name", "input", "holds", "load_s", "calibration_s", "note"])


def _lines_of(path: Path) -> list[str]:
    with open_text(path, encoding_of(path)) as file:
        return [line.rstrip("\n") for line in file if line.strip()]


def _sst2() -> list[tuple[str, Any]]:
    rows = (line.rpartition("\t") for line in _lines_of(fetch("sst2")[0]))
    return [(sentence, int(label)) for sentence, _, label in rows]


def _xquad() -> list[tuple[str, Any]]:
    articles = json.loads(fetch("xquad")[0].read_bytes())["data"]
    paragraphs = [paragraph for article in articles for paragraph in article["paragraphs"]]
    return [(each["context"], [asked["question"] for asked in each["qas"]]) for each in paragraphs]


def _rgb(path: Path) -> np.ndarray:
    return np.ascontiguousarray(load_bgr(path)[..., ::-1])


def _receipt(table: Path, grid: Grid) -> Page:
    """A row of the table is four corners, then text that may hold commas and quotes."""
    rgb, lines, labels = _rgb(table.with_suffix(".jpg")), [], []
    rows = _lines_of(table)
    for index in sorted(np.random.default_rng(grid.seed).permutation(len(rows))[: grid.lines_per_receipt]):
        *corners, label = rows[index].split(",", 8)
        x, y = np.array(corners, int).reshape(4, 2).T
        lines.append(rgb[y.min() : y.max(), x.min() : x.max()])
        labels.append(label)
    return Page(f"SROIE {table.stem}", "real", rgb, lines, labels)
