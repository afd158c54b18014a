"""Choosing an engine: the fastest whose answers stay near float32's, and do not depend on the batch."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from workbench.chunked.text.engines import FLOAT32, Engine, Ladder
from workbench.chunked.text.tokenizing import Tokens
from workbench.core.errors import first_line
from workbench.core.progress import progress

if TYPE_CHECKING:
    import pandas as pd

Answers = Callable[[list[Tokens]], np.ndarray]

MARGIN = (
    1.25  # an error must pass by this factor, since the worst of many texts is worse than the worst of few
)
_BATCH_TOLERANCE = 1e-3
_CLEARLY_FASTER = 1.05
_MOST_TEXTS, _FEWEST_TEXTS = 128, 16
_MOST_TOKENS, _TIMED_TOKENS = 4096, 1024
_ROUNDS = 5
_PASSES, _CHOSEN = "passes", "chosen"
UNLUCKY = "failed this time"  # for want of disk or memory, so the race is not remembered


@dataclass(frozen=True)
class Choice:
    """How a text model runs, and what that costs in quality. Get one from the model's `choice`.

    Attributes:
        backend: "ONNX Runtime", "OpenVINO" or "CTranslate2".
        precision: "float32", "bfloat16" or "int8".
        variant: the more careful form that was needed to pass the bar, if any.
        error: against float32 on the texts of the race, in the measure that the model's `max_error` bounds.
        speedup: over float32 on those texts.
        own_texts: how many of those texts were yours; the others are the package's.

    Example:
        >>> from workbench import chunked
        >>> choice = chunked.Encoder("sentence-transformers/all-MiniLM-L6-v2").choice
        >>> choice.backend, choice.precision, choice.error
        ('ONNX Runtime', 'float32', 0.0)
    """

    backend: str = FLOAT32.backend
    precision: str = FLOAT32.precision
    variant: str = ""
    error: float = 0.0
    speedup: float = 1.0
    own_texts: int = 0
    rows: list[dict[str, Any]] = field(default_factory=list, repr=False)

    @property
    def engine(self) -> Engine:
        """The back end, the precision and the variant; it prints as their name."""
        return Engine(self.backend, self.precision, self.variant)

    @property
    def table(self) -> pd.DataFrame:
        """Each candidate's `error`, its `speedup` over float32 and its `fate`."""
        import pandas as pd

        return pd.DataFrame(self.rows, columns=[*Engine._fields, "error", "speedup", "fate"])


def sampled(own: Sequence[Tokens], spare: Callable[[], list[Tokens]]) -> tuple[list[Tokens], int]:
    """Some of the user's texts, made up with spare ones if they are few; and how many are the user's."""
    sample = _within(
        [own[i] for i in np.random.default_rng(0).permutation(len(own))], _MOST_TOKENS, _FEWEST_TEXTS
    )
    return sample + (spare() if len(sample) < _FEWEST_TEXTS else []), len(sample)


def is_outgrown(choice: Choice, texts: int) -> bool:
    """Whether a choice made on a few of the user's texts should be made again on this many."""
    return choice.own_texts < _FEWEST_TEXTS <= texts


def race(
    opened: Callable[[Engine], Answers],
    ladders: list[Ladder],
    sample: list[Tokens],
    error_of: Callable[[np.ndarray, np.ndarray], float],
    max_error: float,
    is_forced: bool,
) -> Choice:
    """With `is_forced`, float32 is only the yardstick: the best of the others wins even over the bar."""
    from workbench.core.timing import compare

    runs = {FLOAT32: opened(FLOAT32)}
    expected = runs[FLOAT32](sample)
    errors, fates = {FLOAT32: 0.0}, {FLOAT32: _PASSES}
    for ladder in progress(ladders, "Choosing a precision"):
        for engine in ladder:
            try:
                runs[engine] = opened(engine)
                answers = runs[engine](sample)
                errors[engine] = error_of(answers, expected)
                fates[engine] = _fate(runs[engine], sample, answers, errors[engine] * MARGIN <= max_error)
            except Exception as error:  # a runtime may raise anything on a model that it does not know
                errors[engine], fates[engine] = math.nan, _failure(error)
                break
            if fates[engine] == _PASSES:
                break
    finalists = [engine for engine, fate in fates.items() if fate == _PASSES]
    if is_forced and len(finalists) == 1:
        usable = [engine for engine, fate in fates.items() if fate == "over the bar"]
        finalists += sorted(usable, key=errors.__getitem__)[:1]
    timed = _within(sample, _TIMED_TOKENS, 2)
    calls = {str(engine): partial(runs[engine], timed) for engine in finalists}
    speedups = dict(
        zip(finalists, compare(calls, rounds=_ROUNDS, warmup=0, check=False).speedup, strict=True)
    )
    winner = max(finalists[1:], key=speedups.__getitem__, default=FLOAT32)
    if not is_forced and speedups[winner] < _CLEARLY_FASTER:
        winner = FLOAT32
    fates |= {engine: "slower" for engine in finalists if fates[engine] == _PASSES} | {winner: _CHOSEN}
    if is_forced and winner != FLOAT32:
        fates[FLOAT32] = "not asked for"
    rows = [
        {**engine._asdict(), "error": errors[engine], "speedup": speedups.get(engine, math.nan), "fate": fate}
        for engine, fate in fates.items()
    ]
    return Choice(*winner, errors[winner], speedups[winner], rows=rows)


def _failure(error: Exception) -> str:
    is_unlucky = any(isinstance(each, OSError | MemoryError) for each in (error, error.__cause__))
    return f"{UNLUCKY if is_unlucky else 'failed'}: {first_line(error)}"


def _fate(run: Answers, sample: list[Tokens], answers: np.ndarray, is_accurate: bool) -> str:
    if not np.isfinite(answers).all():
        return "its answers are not finite"
    if any(
        abs(run([sample[i]])[0] - answers[i]).max() > _BATCH_TOLERANCE for i in range(min(4, len(sample)))
    ):
        return "its answers depend on the batch"
    return _PASSES if is_accurate else "over the bar"


def _within(texts: list[Tokens], tokens: int, fewest: int) -> list[Tokens]:
    fitting = int(np.searchsorted(np.cumsum([len(text.ids) for text in texts]), tokens))
    return texts[: min(max(fitting, fewest), _MOST_TEXTS)]
