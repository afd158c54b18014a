"""Speed against quality: our precisions beside the rivals', on embedding, reranking and classification."""

import math
import tempfile
import warnings
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from workbench.chunked.study.contenders import Contender, Contenders
from workbench.chunked.study.scales import Grid
from workbench.chunked.study.strategies import length_of
from workbench.chunked.study.tables.measuring import ByTurns, measure, named, speedup
from workbench.chunked.study.tasks import EMBED, RERANK, Answer, Task
from workbench.chunked.text.similarity import unit_rows
from workbench.core.progress import progress
from workbench.core.rivals import attempt
from workbench.core.timing import SAMPLES_COLUMN, compare

FLOAT32, AUTO_PRECISION = "ours, float32", "ours, auto"
LOWEST_COSINE, MOST_POINTS_LOST = 0.99, 0.5
_TOKENS_PER_BATCH = 384  # from here a rival's batch size is doubled or halved for as long as that gains
_TUNING_TOKENS = 2500
_SAME_COSINE = 1 - 1e-5


def precision_table(tasks: list[Task], grid: Grid) -> pd.DataFrame:
    """Every method on every task, texts to answers. Speed-ups are over our float32.

    A round is one of the task's calls, so each method meets every text once. It `passes` with a lowest cosine
    of 0.99 with float32, or a task `score` within half a point, on the calls after the first.
    """
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Text .* is longer than the limit")  # every method cuts alike
        return pd.concat([_one_task(task, grid) for task in progress(tasks, "Precisions")], ignore_index=True)


def precision_summary(precision: pd.DataFrame) -> pd.DataFrame:
    """For each task what `auto` chose, and its speed-up over the fastest rival that passes the bar."""
    rows = []
    for task, group in precision.groupby("task", sort=False):
        auto = group[group.method == AUTO_PRECISION].iloc[0]
        passing = group.method[group.passes & ~group.method.str.startswith("ours")]
        best = min(passing, key=lambda rival: speedup(group, AUTO_PRECISION, rival)[0], default="")
        rows.append(
            {
                "task": task,
                "auto chose": auto.setting,
                "passes": auto.passes,
                "over float32": auto.speedup,
                "fastest rival that passes": best,
                **named(speedup(group, AUTO_PRECISION, best)),
                "input": auto.input,
                "kind": "measured",
            }
        )
    return pd.DataFrame(rows)


def _one_task(task: Task, grid: Grid) -> pd.DataFrame:
    exact, auto = task.load(), task.load("auto")
    choice = auto.calibrate(task.calls[0], cache=False)
    answers: dict[str, Answer] = {
        FLOAT32: partial(task.answer, exact),
        AUTO_PRECISION: partial(task.answer, auto),
    }
    settings, left_out = {FLOAT32: str(exact.choice.engine), AUTO_PRECISION: str(choice.engine)}, {}
    with tempfile.TemporaryDirectory() as scratch:
        lengths = list(map(length_of, exact.feeds(task.calls[0])))
        for name, load in Contenders(task, exact, Path(scratch)).loaders(grid.scale).items():
            tuned, status = attempt(partial(_tuned, load, task.calls[0], lengths))
            if tuned:
                answers[name], settings[name] = tuned
            else:
                left_out[name] = "left out:" + status.split(":", 2)[-1]
        turns = {name: ByTurns(answer, task.calls) for name, answer in answers.items()}
        labels = {"task": task.name, "job": task.kind, "input": task.origin}
        rivals = list(answers)[2:]
        options: dict[str, Any] = {"rounds": len(task.calls), "min_sample_s": 0, "seed": grid.seed}
        table = measure(turns, labels, rivals, check=False, **options).drop(columns=["error", "from_user"])
        qualities = pd.DataFrame(_qualities(task, turns, answers))
    table.insert(4, "setting", list(settings.values()))
    table = pd.concat([table, qualities], axis=1)
    lost = table.score[0] - table.score
    table["passes"] = (table.lowest_cosine >= LOWEST_COSINE) | (lost <= MOST_POINTS_LOST)
    absent = {**labels, "passes": False, "kind": "measured", SAMPLES_COLUMN: []}
    rows = [{**absent, "method": name, "status": why} for name, why in left_out.items()]
    return pd.DataFrame([*table.to_dict("records"), *rows])


def _tuned(load: Callable[[], Contender], inputs: list[Any], lengths: list[int]) -> tuple[Answer, str]:
    run, some = load(), inputs[: 1 + np.searchsorted(np.cumsum(lengths), _TUNING_TOKENS)]

    @cache
    def time_ms(size: int) -> float:
        timed = compare({"": partial(run, some, size)}, rounds=1, warmup=0, check=False).iloc[0]
        return min(timed.median_ms, timed.first_call_ms)

    def fastest_near(size: int) -> int:
        return min((size, max(1, size // 2), 2 * size if size < len(some) else size), key=time_ms)

    best = 2 ** max(0, round(math.log2(_TOKENS_PER_BATCH / np.mean(lengths))))
    while fastest_near(best) != best:
        best = fastest_near(best)
    return lambda texts: run(texts, best), f"batches of {best}"


def _qualities(task: Task, turns: dict[str, ByTurns], answers: dict[str, Answer]) -> Iterator[dict[str, Any]]:
    """With how far a text's answer alone is from its answer in a batch."""
    exact, unseen = np.concatenate(turns[FLOAT32].outputs), len(task.calls[0]) * (len(task.calls) > 1)
    exact_queries = cache(lambda queries: answers[FLOAT32](list(queries)))
    for name, answer in answers.items():
        own, cosine, change = np.concatenate(turns[name].outputs), math.nan, math.nan
        if task.kind == EMBED:
            cosine = float((unit_rows(own) * unit_rows(exact)).sum(1)[unseen:].min())
        if own.dtype.kind == "f":
            change = float(
                max(abs(answer([text])[0] - own[i]).max() for i, text in enumerate(task.calls[0][:4]))
            )
        # A float32 rival would embed the queries just as we have.
        embed = (lambda queries: exact_queries(tuple(queries))) if cosine >= _SAME_COSINE else answer
        score = task.score(own, exact, embed) if task.score else math.nan
        kept = _top_kept(own, exact, len(task.calls)) if task.kind == RERANK else math.nan
        yield {
            "lowest_cosine": cosine,
            "top_10_kept": kept,
            "measure": task.measure,
            "score": score,
            "change_in_a_batch": change,
        }


def _top_kept(own: np.ndarray, exact: np.ndarray, queries: int) -> float:
    """The share of float32's ten best passages that are among a method's. nDCG sees only the relevant one."""
    ours, theirs = (np.argsort(-scores.reshape(queries, -1))[1:, :10] for scores in (own, exact))
    return float(np.mean([np.isin(one, other) for one, other in zip(ours, theirs, strict=True)]))
