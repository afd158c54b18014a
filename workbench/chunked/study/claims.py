"""The scorecard: our figures for the claims in published.csv, and this project's targets."""

import math
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from workbench.chunked.study.libraries import FASTEMBED, SENTENCE_TRANSFORMERS
from workbench.chunked.study.models import DEFAULT_MODELS
from workbench.chunked.study.scales import Grid
from workbench.chunked.study.strategies import AUTO, PADDED, PROPORTIONAL
from workbench.chunked.study.tables.measuring import speedup, stock_rows
from workbench.chunked.study.tables.memory import SHARED
from workbench.chunked.study.tables.mixes import RANDOM, mixes_summary
from workbench.chunked.study.tables.ocr import RAPIDOCR, receipts_summary
from workbench.chunked.study.tables.precision import AUTO_PRECISION, FLOAT32, precision_summary
from workbench.chunked.study.tables.text import headline_table
from workbench.chunked.study.tasks import EMBED
from workbench.core.claims import Ours, Rule, paper_claims, target
from workbench.core.machine import has_vnni, usable_cores
from workbench.core.scorecard import Claim, scorecard
from workbench.core.timing import geomean

_TARGET_CORES, _TASKS = 2, 6


def scorecard_table(
    grid: Grid,
    text: pd.DataFrame,
    mixes: pd.DataFrame,
    memory: pd.DataFrame,
    receipts: pd.DataFrame,
    pages: pd.DataFrame,
    precision: pd.DataFrame | None = None,
    waiting: pd.DataFrame | None = None,
) -> pd.DataFrame:
    """The targets were set for the `paper` scale on 2 cores, with the real data and all-MiniLM-L6-v2."""
    text, mixes, receipts, pages = map(stock_rows, (text, mixes, receipts, pages))
    unlike = ""
    if grid.scale != "paper":
        unlike = "the target is for the paper scale"
    elif usable_cores() != _TARGET_CORES:
        unlike = f"the target is for {_TARGET_CORES} cores"
    other_model = "" if text.model[0] == Path(DEFAULT_MODELS[0]).name else "the target is for another model"
    unlike_text = unlike or other_model
    unlike_ocr = unlike or ("the receipts were generated" if receipts.input[0] != "real" else "")
    return scorecard(
        [
            *_paper_claims(grid, mixes, receipts, other_model),
            *(() if precision is None else _precision_claims(precision, unlike_text)),
            *(() if waiting is None else _waiting_claims(waiting, unlike_text)),
            *_text_claims(text, unlike_text),
            *_mix_claims(mixes, memory, unlike_text),
            *_ocr_claims(receipts, pages, unlike_ocr),
        ]
    )


def _precision_claims(precision: pd.DataFrame, unlike: str) -> Iterator[Claim]:
    """An interval of a geometric mean is that of the tasks' lows and highs, which errs on the wide side."""
    summary = precision_summary(precision)
    if len(summary) != _TASKS or set(summary.input) != {"real"}:
        unlike = unlike or f"the target is for {_TASKS} tasks on real data"
    failing = "; ".join(summary.task[~summary.passes])
    fails = failing and f"auto is under the quality bar on {failing}"

    def overall(rows: pd.DataFrame, note: str) -> Ours:
        return Ours(*(geomean(rows[end]) for end in ("speedup", "low", "high")), note=note, fails=fails)

    embedded = precision[(precision.method == AUTO_PRECISION) & (precision.job == EMBED)]
    goal, cpu = (2.0, "with VNNI") if has_vnni() else (1.4, "without VNNI")
    ours = overall(embedded, f"geometric mean of {len(embedded)} embedding tasks, on a CPU {cpu}")
    yield target("precision auto over our float32", Rule("at least", goal), "x", ours, unlike)
    claim = "precision auto over the fastest rival that passes the bar"
    ours = overall(summary, f"geometric mean of {len(summary)} tasks")
    yield target(claim, Rule("at least", 1.25), "x", ours, unlike)
    worst = summary.sort_values("speedup").iloc[0]
    note = f"{worst.task}, against {worst['fastest rival that passes']}"
    ours = Ours(worst.speedup, worst.low, worst.high, note=note, fails=fails)
    yield target(f"{claim}, at worst", Rule("at least", 0.95), "x", ours, unlike)


def _waiting_claims(waiting: pd.DataFrame, unlike: str) -> Iterator[Claim]:
    """Judged in float32, which is what fastembed runs."""
    for wait, rows in waiting.groupby("wait", sort=False):
        note = f"in float32; with precision auto, {speedup(rows, AUTO_PRECISION, FASTEMBED)[0]:.2f}x"
        ours = Ours(*speedup(rows, FLOAT32, FASTEMBED), note=note)
        absent = "" if FASTEMBED in set(rows.method) else "fastembed was not used"
        yield target(
            f"{str(wait).capitalize()}, over fastembed", Rule("at least", 1), "x", ours, absent or unlike
        )


def _text_claims(text: pd.DataFrame, unlike: str) -> Iterator[Claim]:
    headline = headline_table(text).rename(columns={"Encoder over": "rival"})
    for data, libraries, goal in (
        ("SST-2", (SENTENCE_TRANSFORMERS,), 2.0),
        ("SST-2", (FASTEMBED,), 1.6),
        ("XQuAD", (SENTENCE_TRANSFORMERS, FASTEMBED), 1.3),
    ):
        claim = f"Encoder on {data} over {libraries[0] if len(libraries) == 1 else 'the better library'}"
        rows = headline[(headline.data == data) & headline.rival.str.startswith(libraries)]
        if len(rows) < len(libraries):
            yield target(
                claim, Rule("at least", goal), "x", Ours(math.nan), "the data or the library was not used"
            )
            continue
        best = rows.loc[rows.speedup.idxmin()]
        reason = (
            f"against its best batch size ({best.rival}); {best['over its default']:.2f}x over its default; "
            f"at the dense-multiply rate it would be {best.ceiling:.2f}x"
        )
        yield target(
            claim, Rule("at least", goal), "x", Ours(best.speedup, best.low, best.high, note=reason), unlike
        )


def _eight_random(mixes: pd.DataFrame) -> pd.DataFrame:
    return mixes[(mixes.model == mixes.model[0]) & (mixes.experiment == RANDOM) & (mixes.mix == "8 random")]


def _mix_claims(mixes: pd.DataFrame, memory: pd.DataFrame, unlike: str) -> Iterator[Claim]:
    draws = _eight_random(mixes)
    ours = Ours(*speedup(draws, AUTO, PADDED, "draw"), note=f"geometric mean of {draws.draw.nunique()} draws")
    yield target("8 random lengths: auto over the padded batch", Rule("at least", 2.3), "x", ours, unlike)

    summary = mixes_summary(mixes)
    worst = summary.loc[summary["auto over it"].idxmin()]
    note = f"worst of {len(summary)} mixes: {worst.mix} on {worst.model}, against {worst['best fixed']}"
    ours = Ours(1 / worst["auto over it"], 1 / worst.high, 1 / worst.low, note=note)
    yield target("auto's time over the best fixed method's, at most", Rule("at most", 1.1), "x", ours, unlike)

    shared = memory[memory.method == SHARED]
    largest = shared.loc[shared.ratio.idxmax()]
    ours = Ours(largest.ratio, note=f"PSS; the worse model, {largest.model}")
    yield target("Memory of four thread counts over one, at most", Rule("at most", 1.1), "x", ours, unlike)


def _ocr_claims(receipts: pd.DataFrame, pages: pd.DataFrame, unlike: str) -> Iterator[Claim]:
    note = f"whole pages: {speedup(pages, AUTO, RAPIDOCR, 'page')[0]:.2f}x"
    ours = Ours(*speedup(receipts, AUTO, RAPIDOCR, "page"), note=note)
    yield target("Recognition of receipts over RapidOCR", Rule("at least", 1.7), "x", ours, unlike)
    accuracy = receipts_summary(receipts).set_index("method").accuracy_percent
    note = f"{accuracy[AUTO]:.1f}% of lines exact, against {accuracy[RAPIDOCR]:.1f}%"
    ours = Ours(accuracy[RAPIDOCR] - accuracy[AUTO], note=note)
    yield target("Accuracy lost on receipts, at most", Rule("at most", 1), "points", ours, unlike)


def _paper_claims(grid: Grid, mixes: pd.DataFrame, receipts: pd.DataFrame, other_model: str) -> list[Claim]:
    """The paper's figures are not known to us, so its directions are judged."""
    text = speedup(_eight_random(mixes), PROPORTIONAL, PADDED, "draw")
    ocr = speedup(receipts, PROPORTIONAL, RAPIDOCR, "page")
    ours = {
        "bert": Ours(*text, note="prun proportional over the padded batch, on 8 random lengths"),
        "ocr": Ours(*ocr, note="prun proportional over RapidOCR, in recognition"),
    }
    is_full = grid.scale == "paper" and receipts.input[0] == "real" and not other_model
    unless = "" if is_full else "it is judged at the paper scale, on real data and the study's own model"
    return paper_claims(__package__, ours, unless)
