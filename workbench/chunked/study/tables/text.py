"""`Encoder` beside the embedding libraries and the baselines, on real text."""

import math
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from workbench.chunked.parts import Feed
from workbench.chunked.study.inputs import Corpus
from workbench.chunked.study.libraries import DEFAULT_BATCH, Embed, dense_multiply, embedding_libraries
from workbench.chunked.study.models import Model
from workbench.chunked.study.scales import Grid
from workbench.chunked.study.strategies import (
    AUTO,
    BASELINES,
    PADDED,
    STOCK_POLICIES,
    baselines,
    length_of,
    unpadded,
)
from workbench.chunked.study.tables.measuring import ByTurns, measure, named, speedup, status_in
from workbench.chunked.study.tasks import dealt
from workbench.chunked.text.recipe import read_recipe
from workbench.chunked.text.tokenizing import Tokenizer
from workbench.core.agreement import relative_error
from workbench.core.progress import progress

ENCODER, DENSE = "Encoder", "dense multiply"
_TOKENS_PER_BATCH = (224, 640)  # each library also runs at the batch sizes nearest to these
_TOLERANCE = 1e-4


def text_table(model: Model, corpora: list[Corpus], grid: Grid) -> pd.DataFrame:
    """Texts to embeddings, tokenising and pooling included. Speed-ups are over the padded batch.

    A corpus is dealt into calls, and a round times one of them, so each method meets every text once.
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
        libraries = {name: list(group.method[group.library == name]) for name in DEFAULT_BATCH}
        others = group.method[~group.library.isin([*libraries, ENCODER, DENSE])]
        for rival, settings in (libraries | {name: [name] for name in others}).items():
            if settings:
                best = min(settings, key=lambda method: speedup(group, ENCODER, method)[0])
                default = f"{rival}, {DEFAULT_BATCH[rival]}" if rival in DEFAULT_BATCH else rival
                rows.append(
                    {
                        "data": data,
                        "Encoder over": best,
                        **named(speedup(group, ENCODER, best)),
                        "over its default": speedup(group, ENCODER, default)[0],
                        "ceiling": speedup(group, DENSE, best)[0] * group.dense_scale.iloc[0],
                        "status": status_in(group[group.method == best]),
                        "kind": "measured",
                    }
                )
    return pd.DataFrame(rows)


def _one_corpus(model: Model, corpus: Corpus, libraries: dict[str, Embed], grid: Grid) -> pd.DataFrame:
    encoder, lengths = model.encoder, list(map(length_of, model.encoder.feeds(corpus.texts)))
    calls = [[corpus.texts[i] for i in hand] for hand in dealt(corpus.texts, grid.calls)]
    embedders: dict[str, Any] = {name: _baseline(model, name) for name in BASELINES}
    for library, embed in libraries.items():
        tuned = {2 ** max(0, round(math.log2(tokens / np.mean(lengths)))) for tokens in _TOKENS_PER_BATCH}
        for batch in sorted({DEFAULT_BATCH[library], *tuned}):
            embedders[f"{library}, {batch}"] = partial(
                lambda embed, size, texts: embed(texts, size), embed, batch
            )
    spinning = [name for name in embedders if name.startswith(tuple(DEFAULT_BATCH))]
    for name, policy in {ENCODER: STOCK_POLICIES[AUTO], **grid.rivals}.items():
        embedders[name] = partial(encoder.encode, progress=False, policy=policy)
    methods: dict[str, Callable[[], Any]] = {name: ByTurns(embed, calls) for name, embed in embedders.items()}
    gflop = model.gflop(lengths) / len(calls)
    methods[DENSE], dense_gflop = dense_multiply(gflop, encoder.session.cores)

    errors = dict.fromkeys(methods, math.nan) | {PADDED: 0.0}

    def agrees(output: tuple[str, Any], expected: tuple[str, Any]) -> bool:
        name, embeddings = output
        if name != DENSE:
            errors[name] = relative_error(embeddings, expected[1])
        return not errors[name] > _TOLERANCE

    labels = {"data": corpus.name, "input": corpus.origin, "model": model.name, "tokens": sum(lengths)}
    with_names = {name: partial(lambda name: (name, methods[name]()), name) for name in methods}
    table = measure(
        with_names,
        labels,
        spinning,
        grid.rivals,
        rounds=len(calls),
        min_sample_s=0,
        check=agrees,
        seed=grid.seed,
    )
    return table.assign(
        error=table.method.map(errors),
        gflop_per_s=1e3 * np.where(table.method == DENSE, dense_gflop, gflop) / table.median_ms,
        library=[name.partition(",")[0] if name in spinning else name for name in table.method],
        dense_scale=dense_gflop / gflop,
    )


def _baseline(model: Model, strategy: str) -> Callable[[list[str]], np.ndarray]:
    """Batches of 32 as the texts come, one at a time, or sorted buckets."""
    encoder, recipe = model.encoder, read_recipe(model.encoder.folder)
    prompt_tokens = Tokenizer(recipe.transformer).prompt_tokens(recipe.prompt)

    def pooled(row: np.ndarray, feed: Feed) -> np.ndarray:
        return recipe.pool(unpadded(row, feed)[0], prompt_tokens)

    def embed(texts: list[str]) -> np.ndarray:
        run = baselines(encoder.session, partial(encoder.feeds, texts), pooled, batch=32)[strategy]
        return recipe.finish(np.stack(run()))[:, : recipe.truncate_dim]

    return embed
