"""Running a grid as a Slurm job array.

How a job ended is read from its run folder and from `squeue`. submitit would ask `sacct`, which fails
on a cluster without accounting, and would then wait for a killed job for ever.
"""

import json
import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workbench.core.errors import WorkbenchError
from workbench.core.extras import require
from workbench.core.files import write_atomically
from workbench.core.machine import machine_facts
from workbench.core.manifest import Manifest, close_run
from workbench.core.provenance import hash_of
from workbench.runner.execute import Outcome, run_study
from workbench.runner.freshness import PastRuns, request_key
from workbench.runner.grid import Point
from workbench.runner.studies import Study
from workbench.runner.sweep import Result, Say, reuse, turn
from workbench.runner.wording import assignments

_DEFAULT_TIME_MIN = 120
_ARRAY_SIZE = 1000  # Slurm's default MaxArraySize
_LONGEST_POLL_S = 15
_SILENCE_LIMIT_S = 300
_ENDED = {
    "BOOT_FAIL",
    "CANCELLED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
}
# How long a job may stay in each last state before we stop waiting for its manifest, which a network
# file system may show late.
_GRACE_S = {**dict.fromkeys(_ENDED, 3), "gone": 3, "COMPLETED": 90, "COMPLETING": 300}
_NEVER_STARTS = ("PartitionTimeLimit", "PartitionNodeLimit", "BadConstraints", "InvalidAccount", "InvalidQOS")
_HARDWARE_OPTIONS = ("partition", "constraint", "gres", "cpus_per_task")


@dataclass(frozen=True)
class Cluster:
    """What each job asks Slurm for, under `sbatch`'s names."""

    time: int | None = None
    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    constraint: str | None = None
    gres: str | None = None
    mem: str | None = None
    cpus_per_task: int | None = None
    array_parallelism: int | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, str) and not re.fullmatch(r"[\w.,:=+*&|()\[\]/@-]+", value):
                raise WorkbenchError(f"{value!r} is not a Slurm {name}.")

    @property
    def hardware(self) -> dict[str, Any]:
        return {name: value for name in _HARDWARE_OPTIONS if (value := getattr(self, name)) is not None}


@dataclass
class _Job:
    point: Point
    id: str
    ticket: str  # marks the job's run; a cluster reuses ids
    is_ours: bool
    state: str = "PENDING"
    state_since_s: float = 0.0


def sweep_on_slurm(
    study: Study, points: Sequence[Point], out: Path, timeout_s: float, cluster: Cluster, say: Say
) -> Iterator[Result]:
    """Each point's result as it comes. Ctrl-C cancels the jobs; after a lost connection they go on."""
    submitit = require("submitit", "slurm")
    if missing := [name for name in ("sbatch", "srun", "squeue", "scancel") if not shutil.which(name)]:
        raise WorkbenchError(f"{missing[0]} was not found: --slurm works from a cluster's login node.")
    if re.search(r"[%\\\n\r]", str(out)):
        raise WorkbenchError(f"Slurm cannot log to a folder with %, \\ or a line break in its path: {out}")
    array = _Array(study, out, cluster, say)
    try:
        with turn(out / ".locks" / "slurm", say):
            finished, wanted = array.sort_out(points)
            for first in range(0, len(wanted), _ARRAY_SIZE):
                array.submit(submitit, wanted[first : first + _ARRAY_SIZE], timeout_s)
        yield from finished
        yield from array.watch()
    except KeyboardInterrupt:
        if ours := [job.id for job in array.jobs if job.is_ours]:
            _slurm_output("scancel", *ours)
            say(f"Cancelled {len(ours)} jobs")
        if others := [job.id for job in array.jobs if not job.is_ours]:
            say(f"An earlier command's jobs go on; to end them, run: scancel {' '.join(others)}")
        raise


class _Array:
    def __init__(self, study: Study, out: Path, cluster: Cluster, say: Say) -> None:
        self._study, self._out, self._cluster, self._say = study, out, cluster, say
        self._past, self._logs = PastRuns(study, out), out / ".slurm" / study.name
        self._name = "workbench-" + re.sub(r"[^\w.-]", "_", study.name)
        self._machine_id = machine_facts()["id"]
        self.jobs: list[_Job] = []

    def sort_out(self, points: Sequence[Point]) -> tuple[list[Result], list[Point]]:
        """The finished points and those to submit. Jobs that an earlier command queued are taken over."""
        queue = self._queue()  # before the manifests, so that a job that ends in between is seen in one
        if queue is None:
            raise WorkbenchError("Slurm's controller does not answer; `squeue` will show why.")
        self._past.refresh()
        finished, wanted = [], []
        for point in points:
            folder, why = self._past.finished(point.parameters, self._is_right_machine)
            if folder:
                finished.append(reuse(self._study, point, folder))
            elif (job := self._earlier_job(point)) and job.id in queue and queue[job.id][0] not in _GRACE_S:
                self._say(f"{assignments(point.varied)} is already queued, as job {job.id}")
                self.jobs.append(job)
            else:
                wanted.append(point)
                if why:
                    self._say(f"Running {assignments(point.varied)} again: {why}")
        return finished, wanted

    def submit(self, submitit: Any, points: Sequence[Point], timeout_s: float) -> None:
        given = {name: value for name, value in vars(self._cluster).items() if value is not None}
        executor = submitit.SlurmExecutor(self._logs, max_num_timeout=0)
        executor.update_parameters(
            **{"time": _DEFAULT_TIME_MIN, **given},
            job_name=self._name,
            exclusive=True,
            ntasks_per_node=1,
            signal_delay_s=0,
            stderr_to_stdout=True,
            srun_args=[f"--cpus-per-task={self._cluster.cpus_per_task}", "--cpu-bind=cores"]
            if self._cluster.cpus_per_task
            else ["--cpu-bind=none"],
        )
        ticket = secrets.token_hex(8)
        facts = {"ticket": ticket, "hardware": self._cluster.hardware}
        try:
            with executor.batch():
                submitted = [
                    executor.submit(_run_job, self._study, point.parameters, self._out, timeout_s, facts)
                    for point in points
                ]
        except (submitit.core.utils.FailedJobError, submitit.core.utils.FailedSubmissionError) as error:
            raise WorkbenchError(f"Slurm refused the jobs: {str(error).strip()}") from error
        jobs = [_Job(point, job.job_id, ticket, True) for point, job in zip(points, submitted, strict=True)]
        self.jobs += jobs
        for job in jobs:
            write_atomically(self._record_path(job.point), json.dumps([job.id, ticket]))
        self._say(
            f"Submitted {len(jobs)} runs as job {jobs[0].id.partition('_')[0]}; logs are in {self._logs}"
        )

    def watch(self) -> Iterator[Result]:
        started_s = answered_s = time.monotonic()
        reasons_told = {"None"}
        while self.jobs:
            time.sleep(min(_LONGEST_POLL_S, 1 + (time.monotonic() - started_s) / 60))
            queue = self._queue()
            if queue is None:
                if time.monotonic() - answered_s > _SILENCE_LIMIT_S:
                    raise WorkbenchError("Slurm stopped answering. The same command takes the jobs up again.")
                continue
            answered_s = time.monotonic()
            self._past.refresh()
            for job in list(self.jobs):
                state, reason = queue.get(job.id, ("gone", "None"))
                if state != job.state:
                    job.state, job.state_since_s = state, answered_s
                if state == "PENDING" and reason not in reasons_told:
                    reasons_told.add(reason)
                    self._say(f"Job {job.id} is waiting: {reason}")
                if outcome := self._outcome(job, reason):
                    self.jobs.remove(job)
                    yield Result(job.point, outcome)

    def _outcome(self, job: _Job, reason: str) -> Outcome | None:
        runs = self._past.of(job.point.parameters)
        folder, manifest = next(
            (run for run in runs if run[1].get("slurm", {}).get("ticket") == job.ticket), (None, {})
        )
        # When Slurm ends a job its kernel dies too, and then Slurm's cause is the one to tell.
        failed_by_itself = manifest.get("status") in ("failed", "timed out") and job.state in (
            "FAILED",
            "gone",
        )
        if manifest.get("status") == "complete" or failed_by_itself:
            return Outcome(self._study.name, folder, manifest["status"], manifest["cause"])
        if job.state == "PENDING" and (reason in _NEVER_STARTS or "MaxWallDuration" in reason):
            _slurm_output("scancel", job.id)
            return Outcome(self._study.name, None, "failed", f"job {job.id} could never start: {reason}")
        if not self._is_over(job):
            return None
        status, cause = {
            "CANCELLED": ("cancelled", "was cancelled"),
            "TIMEOUT": ("timed out", "reached its time limit; raise --time"),
            "gone": ("cancelled", "was cancelled, or left the queue unfinished"),
        }.get(job.state, ("failed", f"ended as {job.state}; see {self._logs / job.id}_0_log.out"))
        if folder and not manifest["ended"]:
            close_run(folder, manifest, "interrupted", f"Slurm job {job.id} ended as {job.state}")
        return Outcome(self._study.name, folder, status, f"job {job.id} {cause}")

    def _is_over(self, job: _Job) -> bool:
        return job.state in _GRACE_S and time.monotonic() - job.state_since_s >= _GRACE_S[job.state]

    def _is_right_machine(self, manifest: Manifest) -> bool:
        """The login node cannot know a compute node's id, so the same request for hardware stands for it."""
        if "slurm" in manifest:
            return bool(manifest["slurm"]["hardware"] == self._cluster.hardware)
        return not self._cluster.hardware and manifest["machine"].get("id") == self._machine_id

    def _record_path(self, point: Point) -> Path:
        request = [request_key(self._study, point.parameters), self._study.code_hash, self._cluster.hardware]
        return self._logs / f"{hash_of(request)[:16]}.json"

    def _earlier_job(self, point: Point) -> _Job | None:
        with suppress(OSError, ValueError, TypeError):
            job_id, ticket = json.loads(self._record_path(point).read_bytes())
            return _Job(point, job_id, ticket, is_ours=False)
        return None

    def _queue(self) -> dict[str, tuple[str, str]] | None:
        """Each job's state and its reason; None when Slurm does not answer."""
        options = ("--noheader", "--array", "--all", "--states=all", "--format=%i|%T|%r")
        listing = _slurm_output("squeue", f"--name={self._name}", *options)
        if listing is None:
            return None
        rows = (line.strip().split("|", 2) for line in listing.splitlines())
        return {row[0]: (row[1], row[2]) for row in rows if len(row) == 3}


def _slurm_output(*command: str) -> str | None:
    # A user's own defaults, such as SQUEUE_PARTITION, could hide jobs.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    try:
        return subprocess.run(
            command, env=environment, capture_output=True, text=True, check=True, timeout=60
        ).stdout
    except subprocess.SubprocessError:
        return None


def _run_job(
    study: Study, parameters: dict[str, Any], out: Path, timeout_s: float, facts: dict[str, Any]
) -> None:
    """What runs on the node."""
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # submitit would raise wherever the run happens to be
    array, task = (os.environ.get(f"SLURM_ARRAY_{name}_ID") for name in ("JOB", "TASK"))
    job_id = f"{array}_{task}" if array else os.environ.get("SLURM_JOB_ID")
    outcome = run_study(study, parameters, out, timeout_s, slurm={**facts, "job": job_id})
    if outcome.status != "complete":
        sys.exit(f"{outcome.status}: {outcome.cause}")
