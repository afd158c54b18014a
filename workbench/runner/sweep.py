"""Running a grid on this machine, one run at a time, and merging its tables."""

import errno
import fcntl
import socket
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from workbench.core.errors import WorkbenchError
from workbench.core.machine import machine_facts
from workbench.core.provenance import hash_of
from workbench.core.runs import Run, load_run
from workbench.core.table_files import write_table
from workbench.runner.comparing import stacked, unused_name
from workbench.runner.execute import Outcome, run_study
from workbench.runner.freshness import PastRuns, request_key
from workbench.runner.grid import Point
from workbench.runner.studies import Study
from workbench.runner.wording import as_cell, assignments

Say = Callable[[str], None]


@dataclass(frozen=True)
class Result:
    point: Point
    outcome: Outcome
    reused: bool = False


def reuse(study: Study, point: Point, folder: Path) -> Result:
    return Result(point, Outcome(study.name, folder, "complete", None), reused=True)


def sweep_here(
    study: Study, points: Sequence[Point], out: Path, timeout_s: float, say: Say
) -> Iterator[Result]:
    """Each point's result as it comes. It ends early only when interrupted."""
    past, machine_id = PastRuns(study, out), machine_facts()["id"]
    for point in points:
        # Looking happens within the turn, or two commands would both find a run missing.
        with turn(out / ".locks" / hash_of(socket.gethostname())[:12], say):
            past.refresh()
            folder, why = past.finished(point.parameters, lambda run: run["machine"].get("id") == machine_id)
            if folder is None:
                say(f"Running {assignments(point.varied)}{f' again: {why}' if why else ''}")
                result = Result(point, run_study(study, point.parameters, out, timeout_s))
            else:
                result = reuse(study, point, folder)
        yield result
        if result.outcome.status == "interrupted":
            return


@contextmanager
def turn(lock_path: Path, say: Say) -> Iterator[None]:
    """Wait for other sweeps. The system frees the lock however its holder ends, so none goes stale."""
    try:
        lock_path.parent.mkdir(parents=True, exist_ok=True)
        lock = lock_path.open("a")
    except OSError as error:
        raise WorkbenchError(f"Cannot write {lock_path}: {error.strerror}.") from error
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say("Waiting for another sweep into this folder")
            fcntl.flock(lock, fcntl.LOCK_EX)
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            say("This file system has no locks: start only one sweep into this folder at a time")
        yield


def merge(
    study: Study, points: Sequence[Point], results: Sequence[Result], out: Path
) -> dict[Path, pd.DataFrame]:
    """Write each of the study's tables stacked over the complete runs, the headline first.

    Rows stay as their runs wrote them, beside the grid's values, the run and its machine: none is pooled.
    """
    place = {id(point): position for position, point in enumerate(points)}
    parts: dict[str, list[tuple[Point, Run]]] = {}
    for result in sorted(results, key=lambda result: place[id(result.point)]):
        if result.outcome.status == "complete" and result.outcome.folder:
            run = load_run(result.outcome.folder)
            for name in run.tables:
                parts.setdefault(name, []).append((result.point, run))
    grid_id = hash_of(sorted(request_key(study, point.parameters) for point in points))[:8]
    folder, merged = out / "sweeps" / f"{study.name}-{grid_id}", {}
    for name, runs in parts.items():
        table = stacked([run.tables[name] for _, run in runs])
        labels = [_labels(point, run, table.columns) for point, run in runs]
        rows = [row for row, (_, run) in zip(labels, runs, strict=True) for _ in run.tables[name].index]
        table = pd.concat([pd.DataFrame(rows, columns=list(labels[0])), table], axis=1)
        merged[folder / write_table(folder, f"{name}.csv", table)["file"]] = table
    for outdated in set(folder.glob("*.csv")) - merged.keys():  # of runs that have since gone stale
        outdated.unlink(missing_ok=True)
    return merged


def _labels(point: Point, run: Run, taken: Collection[str]) -> dict[str, object]:
    labels: dict[str, object] = {}
    for name, value in [
        ("run", run.folder.name),
        ("machine", run.manifest["machine"]["id"]),
        *point.varied.items(),
    ]:
        labels[unused_name(name, [*taken, *labels])] = as_cell(value)
    ours = list(labels.items())
    return dict(ours[2:] + ours[:2])
