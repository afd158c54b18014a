"""The scorecard: the project's targets and the paper's claims, beside what this run measured."""

import math
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from workbench.chunked.study.libraries import FASTEMBED, SENTENCE_TRANSFORMERS
from workbench.chunked.study.models import DEFAULT_MODELS
from workbench.chunked.study.scales import Grid
from workbench.chunked.study.strategies import AUTO, PADDED, PROPORTIONAL
from workbench.chunked.study.tables.measuring import Ratio, speedup
from workbench.chunked.study.tables.memory import SHARED
from workbench.chunked.study.tables.mixes import RANDOM, mixes_summary
from workbench.chunked.study.tables.ocr import RAPIDOCR, receipts_summary
from workbench.chunked.study.tables.text import headline_table
from workbench.core.machine import usable_cores
from workbench.core.scorecard import Claim, scorecard

_TARGET_CORES = 2
_NO_INTERVAL = (math.nan, math.nan)


def scorecard_table(
    grid: Grid,
    text: pd.DataFrame,
    mixes: pd.DataFrame,
    memory: pd.DataFrame,
    receipts: pd.DataFrame,
    pages: pd.DataFrame,
) -> pd.DataFrame:
    """The targets were set for the `paper` scale on 2 cores, with the real data and all-MiniLM-L6-v2."""
    unlike = ""
    if grid.scale != "paper":
        unlike = "the target is for the paper scale"
    elif usable_cores() != _TARGET_CORES:
        unlike = f"the target is for {_TARGET_CORES} cores"
    other_model = "" if text.model[0] == Path(DEFAULT_MODELS[0]).name else "the target is for another model"
    return scorecard(
        [
            *_text_claims(text, unlike or other_model),
            *_mix_claims(mixes, memory, unlike or other_model),
            *_ocr_claims(receipts, pages, unlike),
            *_paper_claims(mixes, receipts),
        ]
    )


def _target(
    claim: str,
    target: float,
    ratio: Ratio,
    unlike: str,
    reason: str = "",
    unit: str = "x",
    most: bool = False,
) -> Claim:
    ours, low, high = ratio
    is_met = ours <= target if most else ours >= target
    return Claim(
        claim=claim,
        published=target,
        source="project target",
        ours=ours,
        low=low,
        high=high,
        unit=unit,
        verdict="not comparable" if unlike else "met" if is_met else "missed",
        reason=unlike or reason,
    )


def _text_claims(text: pd.DataFrame, unlike: str) -> Iterator[Claim]:
    headline = headline_table(text).rename(columns={"Encoder over": "rival"})
    for data, libraries, target in (
        ("SST-2", (SENTENCE_TRANSFORMERS,), 2.0),
        ("SST-2", (FASTEMBED,), 1.6),
        ("XQuAD", (SENTENCE_TRANSFORMERS, FASTEMBED), 1.3),
    ):
        claim = f"Encoder on {data} over {libraries[0] if len(libraries) == 1 else 'the better library'}"
        rows = headline[(headline.data == data) & headline.rival.str.startswith(libraries)]
        if len(rows) < len(libraries):
            yield _target(claim, target, (math.nan, *_NO_INTERVAL), "the data or the library was not used")
            continue
        best = rows.loc[rows.speedup.idxmin()]
        reason = (
            f"against its best batch size ({best.rival}); {best['over its default']:.2f}x over its default; "
            f"at the dense-multiply rate it would be {best.ceiling:.2f}x"
        )
        yield _target(claim, target, (best.speedup, best.low, best.high), unlike, reason)


def _eight_random(mixes: pd.DataFrame) -> pd.DataFrame:
    return mixes[(mixes.model == mixes.model[0]) & (mixes.experiment == RANDOM) & (mixes.mix == "8 random")]


def _mix_claims(mixes: pd.DataFrame, memory: pd.DataFrame, unlike: str) -> Iterator[Claim]:
    draws = _eight_random(mixes)
    reason = f"geometric mean of {draws.draw.nunique()} draws"
    yield _target(
        "8 random lengths: auto over the padded batch",
        2.3,
        speedup(draws, AUTO, PADDED, "draw"),
        unlike,
        reason,
    )

    summary = mixes_summary(mixes)
    worst = summary.loc[summary["auto over it"].idxmin()]
    slowdown = (1 / worst["auto over it"], 1 / worst.high, 1 / worst.low)
    reason = f"worst of {len(summary)} mixes: {worst.mix} on {worst.model}, against {worst['best fixed']}"
    yield _target(
        "auto's time over the best fixed method's, at most", 1.1, slowdown, unlike, reason, most=True
    )

    shared = memory[memory.method == SHARED]
    largest = shared.loc[shared.ratio.idxmax()]
    ratio, reason = (largest.ratio, *_NO_INTERVAL), f"PSS; the worse model, {largest.model}"
    yield _target("Memory of four thread counts over one, at most", 1.1, ratio, unlike, reason, most=True)


def _ocr_claims(receipts: pd.DataFrame, pages: pd.DataFrame, unlike: str) -> Iterator[Claim]:
    unlike = unlike or ("the receipts were generated" if receipts.input[0] != "real" else "")
    reason = f"whole pages: {speedup(pages, AUTO, RAPIDOCR, 'page')[0]:.2f}x"
    yield _target(
        "Recognition of receipts over RapidOCR",
        1.7,
        speedup(receipts, AUTO, RAPIDOCR, "page"),
        unlike,
        reason,
    )
    accuracy = receipts_summary(receipts).set_index("method").accuracy_percent
    lost = (accuracy[RAPIDOCR] - accuracy[AUTO], *_NO_INTERVAL)
    reason = f"{accuracy[AUTO]:.1f}% of lines exact, against {accuracy[RAPIDOCR]:.1f}%"
    yield _target("Accuracy lost on receipts, at most", 1.0, lost, unlike, reason, unit="points", most=True)


def _paper_claims(mixes: pd.DataFrame, receipts: pd.DataFrame) -> Iterator[Claim]:
    ours = {
        "bert": (
            speedup(_eight_random(mixes), PROPORTIONAL, PADDED, "draw"),
            "8 random lengths, padded batch",
        ),
        "ocr": (speedup(receipts, PROPORTIONAL, RAPIDOCR, "page"), "recognition, RapidOCR"),
    }
    for row in pd.read_csv(Path(__file__).parents[1] / "published.csv").itertuples():
        (ratio, low, high), measured_on = ours[row.key]
        yield Claim(
            claim=row.claim,
            published=row.published,
            source=row.source,
            ours=ratio,
            low=low,
            high=high,
            unit=row.unit,
            verdict="not comparable",
            reason=f"the paper's figures were not available; ours is prun proportional ({measured_on})",
        )
