"""Supervising one run: start it, report its tables, and record how it ended."""

import math
import os
import pickle
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import pandas as pd

from workbench.core.errors import WorkbenchError
from workbench.core.files import write_atomically
from workbench.core.manifest import FOLDER_VARIABLE, close_run, create_run, read_manifest, write_manifest
from workbench.core.progress import TERMINAL_VARIABLE
from workbench.core.runs import load_run
from workbench.core.table_files import read_table
from workbench.runner.freshness import request_key
from workbench.runner.inputs.record import Recorder
from workbench.runner.parameters import as_stored
from workbench.runner.processes import end_marked, kernel_environment, new_mark
from workbench.runner.studies import Study
from workbench.runner.wording import run_command

# Held until the end, so that a full disk still has room for the manifest that says so.
_RESERVE_NAME = ".reserve"
_RESERVE_BYTES = 128 * 1024
_POLL_S = 0.2

TableCallback = Callable[[str, str, pd.DataFrame], None]


@dataclass(frozen=True)
class Outcome:
    study: str
    folder: Path | None
    status: str  # complete, failed, timed out or interrupted
    cause: str | None


def run_study(
    study: Study,
    parameters: dict[str, Any],
    out: Path | None = None,
    timeout_s: float = math.inf,
    on_table: TableCallback = lambda name, caption, table: None,
    slurm: dict[str, Any] | None = None,
    is_quiet: bool = False,
) -> Outcome:
    """Run a notebook in a fresh kernel. A failure is returned, not raised, so that other studies go on.

    With `is_quiet`, what the cells print stays in the run's notebook, and only their warnings are passed on.
    """
    folder, recorder = None, None
    with _caught_signals() as signals, ExitStack() as stack:
        try:
            values = study.with_defaults(parameters)
            folder, manifest = create_run(study.name, as_stored(values), out)
            # A socket's path must be short, which a user's own temporary folder may not be.
            temporary = tempfile.TemporaryDirectory(prefix="workbench-", dir=_short_temp_folder())
            scratch = Path(stack.enter_context(temporary))
            recorder = Recorder(study, values, folder, scratch)
            stack.callback(recorder.watch.close)
            manifest.update(
                code={"notebook": study.code_hash},
                data=recorder.parameter_hashes,
                request=request_key(study, parameters),
                command=run_command(study, parameters),
                **({"slurm": slurm} if slurm else {}),
            )
            write_manifest(folder, manifest)
            write_atomically(folder / _RESERVE_NAME, bytes(_RESERVE_BYTES))
            reporter = _TableReporter(folder, on_table)
            job = {"source": study.source, "folder": folder, "scratch": scratch, "parameters": parameters}
            job["is_quiet"] = is_quiet
            status, cause = _supervise(job, timeout_s, signals, [reporter.report_new, recorder.watch.collect])
            if status == "complete":
                _check_finished(folder)
        except (WorkbenchError, OSError) as error:
            status, cause = "failed", str(error)
        if folder is not None:
            try:
                for leftover in [folder / _RESERVE_NAME, *folder.rglob(".*.partial")]:
                    leftover.unlink(missing_ok=True)
                manifest = read_manifest(folder)
                if recorder and status == "complete":
                    with suppress(OSError):  # the run is whole all the same, and will not be reused
                        recorder.complete(manifest)
                close_run(folder, manifest, status, cause)
            except (WorkbenchError, OSError) as error:
                status, cause = ("failed", str(error)) if cause is None else (status, cause)
    if signals and status != "interrupted":  # it came as the run ended, and must still stop the next
        signal.raise_signal(signals[0])
    return Outcome(study.name, folder, status, cause)


def _check_finished(folder: Path) -> None:
    if load_run(folder).manifest["status"] != "finishing":
        raise WorkbenchError("the notebook ended without calling finish() on a run from start_run")


@contextmanager
def _caught_signals() -> Iterator[list[int]]:
    """Collect stop signals in a list, so that not even a second Ctrl-C cuts the clean-up short."""
    caught: list[int] = []
    stops = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as nohup sets it
        stops.append(signal.SIGHUP)
    previous = {stop: signal.signal(stop, lambda number, _: caught.append(number)) for stop in stops}
    try:
        yield caught
    finally:
        for stop, handler in previous.items():
            signal.signal(stop, handler)


class _TableReporter:
    def __init__(self, folder: Path, on_table: TableCallback) -> None:
        self._folder, self._on_table = folder, on_table
        self._reported: set[str] = set()

    def report_new(self) -> None:
        for name, entry in read_manifest(self._folder)["tables"].items():
            if name not in self._reported:
                with suppress(WorkbenchError):  # it is being saved again; the next poll gets it
                    self._on_table(name, entry["caption"], read_table(self._folder, entry))
                    self._reported.add(name)


def _supervise(
    job: dict[str, Any], timeout_s: float, signals: list[int], chores: list[Callable[[], None]]
) -> tuple[str, str | None]:
    """Run the worker to its end, doing the `chores` a few times a second and once more afterwards."""
    mark, deadline = new_mark(), time.monotonic() + timeout_s
    variables = {FOLDER_VARIABLE: str(job["folder"]), TERMINAL_VARIABLE: str(int(os.isatty(2))), mark: "1"}
    cause_read_fd, cause_write_fd = os.pipe()  # a pipe, since the disk may be full
    with (
        os.fdopen(cause_read_fd, "rb") as cause_pipe,
        subprocess.Popen(
            [sys.executable, "-P", "-m", "workbench.runner.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={**kernel_environment(), **variables},
            pass_fds=[cause_write_fd],
            start_new_session=True,
        ) as worker,
    ):
        os.close(cause_write_fd)
        assert worker.stdin and worker.stdout and worker.stderr
        outputs = {worker.stdout: 1, worker.stderr: 2}
        try:
            pickle.dump({**job, "mark": mark, "cause_fd": cause_write_fd}, worker.stdin)
            worker.stdin.flush()
            while worker.poll() is None:
                if signals:
                    return "interrupted", f"interrupted by {signal.Signals(signals[0]).name}"
                if time.monotonic() > deadline:
                    return "timed out", f"the time-out of {timeout_s:g} s ran out"
                for chore in chores:
                    chore()
                _relay(outputs, _POLL_S)
        finally:
            end_marked(mark)
            _relay(outputs, _POLL_S)
            for chore in chores:
                chore()
        if worker.returncode == 0:
            return "complete", None
        cause = cause_pipe.read().decode(errors="replace")
        return "failed", cause or f"papermill's process ended with status {worker.returncode}"


def _relay(outputs: dict[IO[bytes], int], for_s: float) -> None:
    """Pass on what the run prints. Writing there itself, it would fail once nobody reads any more."""
    deadline = time.monotonic() + for_s
    if not outputs:
        time.sleep(0.01)
    while outputs and (left_s := deadline - time.monotonic()) > 0:
        for pipe in select.select(list(outputs), [], [], left_s)[0]:
            if not (text := os.read(pipe.fileno(), 2**16)):
                del outputs[pipe]
            with suppress(OSError):
                while text:
                    text = text[os.write(outputs[pipe], text) :]


def _short_temp_folder() -> str:
    return tempfile.gettempdir() if len(os.fsencode(tempfile.gettempdir())) < 64 else "/tmp"
