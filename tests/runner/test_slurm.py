"""`workbench sweep --slurm`, against a real one-node Slurm of our own on loopback."""

import getpass
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from workbench import WorkbenchError
from workbench.core.machine import usable_cores
from workbench.runner.slurm import Cluster, sweep_on_slurm

CONFIGURATION = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
MpiDefault=none
SelectType=select/cons_tres
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
ReturnToService=2
KillWait=5
NodeName={host} NodeAddr=127.0.0.1 CPUs={cpus}
PartitionName=main Nodes=ALL Default=YES State=UP
PartitionName=short Nodes=ALL MaxTime=1 State=UP
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def output(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


@pytest.fixture(scope="module")
def slurm():
    path = f"{os.environ['PATH']}:/usr/sbin"
    programs = {name: shutil.which(name, path=path) for name in ("munged", "slurmctld", "slurmd", "sbatch")}
    if not all(programs.values()) or os.geteuid():
        pytest.skip("needs root, and Debian's munge, slurmctld, slurmd and slurm-client")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        folder.chmod(0o755)
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(secrets.token_bytes(128))
        host, ports = socket.gethostname().partition(".")[0], (free_port(), free_port())
        (folder / "slurm.conf").write_text(
            CONFIGURATION.format(
                host=host, ports=ports, user=getpass.getuser(), folder=folder, cpus=os.cpu_count()
            )
        )
        stack.enter_context(pytest.MonkeyPatch.context()).setenv("SLURM_CONF", str(folder / "slurm.conf"))

        def serve(*command):
            daemon = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            stack.callback(daemon.wait, 30)
            stack.callback(daemon.terminate)

        files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        serve(programs["munged"], "-F", *(f"--{flag}={folder}/munge.{end}" for flag, end in files.items()))
        wait_until((folder / "munge.socket").exists)
        serve(programs["slurmctld"], "-D")
        serve(programs["slurmd"], "-D")
        wait_until(lambda: output("sinfo", "-h", "-p", "main", "-o", "%T") == "idle")
        yield
        output("scancel", "--me")
        wait_until(lambda: not output("squeue", "-h"))


def job_of(bench, seed):
    return next(
        run["slurm"]["job"] for run in bench.manifests("running") if run["parameters"]["seed"] == seed
    )


@pytest.mark.slow
def test_a_failed_and_a_cancelled_job_are_reported_and_the_rest_kept(slurm, bench):
    for name in ("fail-1", "hold-2"):
        (bench.folder / name).touch()
    options = ("-g", "seed=0,1,2,3,4", "--slurm", "--partition", "main", "--time", "7")
    process = bench.start(*options)
    bench.wait_for("began-2")
    running = job_of(bench, 2)
    details = output("scontrol", "show", "job", running)
    assert all(text in details for text in ("TimeLimit=00:07:00", "OverSubscribe=NO", "ArrayTaskId=2"))
    output("scancel", running.replace("_2", "_4"))  # one that has not started
    output("scancel", running)
    code, text = bench.finish(process)
    assert code == 1
    assert "seed=1: failed: cell 3 raised ValueError: told to fail" in text
    assert "seed=2: cancelled" in text
    assert "seed=4: cancelled" in text
    assert bench.seeds("complete") == [0, 3]
    assert not bench.manifests("running")
    assert {run["machine"]["cores"] for run in bench.manifests()} == {usable_cores()}

    for name in ("fail-1", "hold-2"):
        (bench.folder / name).unlink()
    code, text = bench.sweep(*options)
    assert code == 0, text
    assert "Submitted 3 runs" in text
    assert bench.seeds("complete") == [0, 1, 2, 3, 4]


@pytest.mark.slow
def test_jobs_outlive_their_command_and_are_taken_up_again(slurm, bench):
    (bench.folder / "hold-0").touch()
    options = ("-g", "seed=0,1", "--slurm", "--cpus", "1")
    lost = bench.start(*options)
    bench.wait_for("began-0")
    lost.kill()
    again = bench.start(*options)
    assert "already queued" in again.stdout.readline()
    (bench.folder / "hold-0").unlink()
    assert bench.finish(again)[0] == 0
    assert bench.seeds(None) == [0, 1]
    assert {run["machine"]["cores"] for run in bench.manifests()} == {1}


@pytest.mark.slow
def test_ctrl_c_cancels_the_jobs(slurm, bench):
    (bench.folder / "hold-0").touch()
    process = bench.start("-g", "seed=0,1", "--slurm")
    bench.wait_for("began-0")
    process.send_signal(signal.SIGINT)
    assert bench.finish(process)[0] == 130
    wait_until(lambda: not output("squeue", "-h"))
    assert not bench.seeds("complete")


@pytest.mark.slow
def test_a_job_that_is_killed_outright_is_noticed(slurm, bench):
    (bench.folder / "hold-0").touch()
    process = bench.start("-g", "seed=0", "--slurm")
    bench.wait_for("began-0")
    output("scancel", "--signal=KILL", "--full", job_of(bench, 0))
    assert bench.finish(process)[0] == 1
    assert not bench.seeds("complete") + bench.seeds("running")


@pytest.mark.slow
def test_the_time_limit_ends_a_job(slurm, bench):
    (bench.folder / "hold-0").touch()
    code, text = bench.sweep("-g", "seed=0", "--slurm", "--time", "1")
    assert code == 1
    assert "timed out" in text
    assert "raise --time" in text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("partition", "code", "cause"), [("absent", 2, "nvalid partition"), ("short", 1, "PartitionTimeLimit")]
)
def test_jobs_that_cannot_start_do_not_hang(slurm, bench, partition, code, cause):
    exit_code, text = bench.sweep("-g", "seed=0,1", "--slurm", "--partition", partition)
    assert exit_code == code
    assert cause in text


def test_what_is_missing_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(WorkbenchError, match="sbatch was not found"):
        next(sweep_on_slurm(None, [], tmp_path, 1, Cluster(), print))
    monkeypatch.setitem(sys.modules, "submitit", None)
    with pytest.raises(WorkbenchError, match=r"slurm extra, run: .* install 'submitit>="):
        next(sweep_on_slurm(None, [], tmp_path, 1, Cluster(), print))
