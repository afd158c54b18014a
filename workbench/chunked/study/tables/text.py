"""`Encoder` beside the embedding libraries and the fixed strategies, on real text."""

import math
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from workbench.chunked.study.inputs import Corpus
from workbench.chunked.study.libraries import DEFAULT_BATCH, Embed, dense_multiply, embedding_libraries
from workbench.chunked.study.models import Model
from workbench.chunked.study.scales import Grid
from workbench.chunked.study.strategies import FIXED_RIVALS, fixed_rivals, length_of, unpadded
from workbench.chunked.study.tables.measuring import measure, named, speedup
from workbench.chunked.text.recipe import read_recipe
from workbench.core.agreement import relative_error
from workbench.core.progress import progress

ENCODER, DENSE = "Encoder", "dense multiply"
_TOKENS_PER_BATCH = (224, 640)  # each library also runs at the batch sizes nearest to these
_TOLERANCE = 1e-4


def text_table(model: Model, corpora: list[Corpus], grid: Grid) -> pd.DataFrame:
    """Texts to embeddings, tokenising and pooling included. Speed-ups are over the padded batch.

    The row "dense multiply" does the same arithmetic as plain matrix products, in the same rounds.
    """
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Text .* is longer than the limit")  # every method cuts alike
        libraries = embedding_libraries(model.encoder, Path(scratch))
        tables = [_one_corpus(model, corpus, libraries, grid) for corpus in progress(corpora, "Real text")]
    return pd.concat(tables, ignore_index=True)


def headline_table(text: pd.DataFrame) -> pd.DataFrame:
    """Encoder's speed-up over each rival at its best batch size, and the most that float32 could give."""
    rows = []
    for data, group in text.groupby("data", sort=False):
        for rival in [*DEFAULT_BATCH, *FIXED_RIVALS]:
            if settings := list(group.method[group.library == rival]):
                best = min(settings, key=lambda method: speedup(group, ENCODER, method)[0])
                default = f"{rival}, {DEFAULT_BATCH[rival]}" if rival in DEFAULT_BATCH else rival
                over_default = speedup(group, ENCODER, default)[0]
                rows.append(
                    {
                        "data": data,
                        "Encoder over": best,
                        **named(speedup(group, ENCODER, best)),
                        "over its default": over_default,
                        "ceiling": speedup(group, DENSE, best)[0] * group.dense_scale.iloc[0],
                        "kind": "measured",
                    }
                )
    return pd.DataFrame(rows)


def _one_corpus(model: Model, corpus: Corpus, libraries: dict[str, Embed], grid: Grid) -> pd.DataFrame:
    encoder, texts = model.encoder, corpus.texts
    lengths = list(map(length_of, encoder.feeds(texts)))
    methods = _fixed_embedders(model, texts)
    for library, embed in libraries.items():
        tuned = {2 ** max(0, round(math.log2(tokens / np.mean(lengths)))) for tokens in _TOKENS_PER_BATCH}
        for batch in sorted({DEFAULT_BATCH[library], *tuned}):
            methods[f"{library}, {batch}"] = partial(embed, texts, batch)
    methods[ENCODER] = partial(encoder.encode, texts, progress=False)
    gflop = model.gflop(lengths)
    methods[DENSE], dense_gflop = dense_multiply(gflop, encoder.session.cores)

    errors = [0.0]  # compare checks the methods in order, after the first

    def agrees(output: Any, expected: Any) -> bool:
        errors.append(math.nan if output is None else relative_error(output, expected))
        return not errors[-1] > _TOLERANCE

    labels = {"data": corpus.name, "input": corpus.origin, "model": model.name, "tokens": sum(lengths)}
    spinning = [name for name in methods if name.startswith(tuple(DEFAULT_BATCH))]
    table = measure(methods, labels, spinning, rounds=grid.rounds, check=agrees, seed=grid.seed)
    return table.assign(
        error=errors,
        gflop_per_s=1e3 * np.where(table.method == DENSE, dense_gflop, gflop) / table.median_ms,
        library=table.method.str.partition(",")[0],
        dense_scale=dense_gflop / gflop,
    )


def _fixed_embedders(model: Model, texts: list[str]) -> dict[str, Callable[[], Any]]:
    """Batches of 32 as the texts come, one at a time, and sorted buckets."""
    encoder, recipe = model.encoder, read_recipe(model.encoder.folder)
    rivals = fixed_rivals(
        encoder.session,
        partial(encoder.feeds, texts),
        lambda row, feed: recipe.pool(unpadded(row, feed)[0], 0),
        batch=32,
    )
    return {name: partial(lambda run: recipe.finish(np.stack(run())), run) for name, run in rivals.items()}
