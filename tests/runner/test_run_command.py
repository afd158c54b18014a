"""`workbench run`, as a user starts it, on stub notebooks."""

import json
import os
import signal
import subprocess
import sys
import time

import nbformat
import psutil
import pytest

import workbench
from workbench.runner.parameters import Parameter, as_stored
from workbench.runner.wording import as_typed

PARAMETERS = """\
scale = "quick"  # smoke, quick or paper
label: str | None = "a=b # c"  # text
widths = [1, 2]
rate = 0.5
loud = False
shape = (1, 2)
rivals = []
names = {1: "a"}
"""
START = """\
import os, subprocess, sys, time
import pandas as pd
import workbench
run = workbench.start_run("stub", {"scale": scale})
values = repr([label, widths, rate, loud, shape, rivals, names])
run.table("first", pd.DataFrame({"values": [values]}), "the headline")
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(300)"], start_new_session=True)
with open("pids.tmp", "w") as file:
    print(os.getpid(), os.getppid(), child.pid, file=file)
os.rename("pids.tmp", "pids")
"""


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def stub(folder, *cells, name="stub"):
    code = nbformat.v4.new_code_cell
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    notebook = nbformat.v4.new_notebook(
        cells=[code(PARAMETERS, metadata={"tags": ["parameters"]}), *map(code, (START, *cells))],
        metadata={"kernelspec": kernel},
    )
    nbformat.write(notebook, folder / f"{name}.ipynb")
    return f"{name}.ipynb"


def start(folder, *arguments):
    command = [sys.executable, "-m", "workbench", "run", *arguments]
    return subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def finish(process):
    stdout, stderr = process.communicate(timeout=120)
    return process.returncode, stdout, stderr


def only_run(out, name="stub"):
    (folder,) = (out / name).iterdir()
    return workbench.load_run(folder)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def survivors(folder):
    def alive(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [pid for pid in map(int, (folder / "pids").read_text().split()) if alive(pid)]


def test_a_run_gets_typed_values_and_prints_its_tables(tmp_path):
    text = '"); raise SystemExit #{x}\\ é\n'
    values = ["-p", "label", text, "-p", "widths", "3,4", "-p", "rate", "-1e-3", "-p", "loud", "false"]
    values += ["-p", "shape", "(3,)", "-p", "rivals", "a.py:f,b.py:g", "-p", "names", '{"2": "b"}']
    out = tmp_path / "out {é}"
    listener = "sleeper = subprocess.Popen(['sh', '-c', 'trap \"mkdir interrupted\" INT; sleep 300 & wait'])"
    code, stdout, stderr = finish(
        start(tmp_path, stub(tmp_path, listener, "run.finish()"), *values, "--out", out.name)
    )
    assert (code, stderr) == (0, "")
    assert not (tmp_path / "interrupted").exists()  # which at times made the kernel print a KeyboardInterrupt
    assert "== first: the headline" in stdout
    run = only_run(out)
    assert run.manifest["status"] == "complete"
    assert run.manifest["parameters"]["widths"] == [3, 4]
    assert run.tables["first"]["values"][0] == repr(
        [text, [3, 4], -0.001, False, (3,), ["a.py:f", "b.py:g"], {2: "b"}]
    )
    assert nbformat.read(run.folder / "notebook.ipynb", 4).cells[-1].outputs
    assert sorted(path.name for path in run.folder.iterdir()) == ["manifest.json", "notebook.ipynb", "tables"]
    assert not survivors(tmp_path)


@pytest.mark.parametrize(
    ("default", "text", "value"),
    [
        *(((1, 2), text, (3, 4)) for text in ("3,4", "(3, 4)", "[3, 4]", " 3, 4, ")),
        ((1, 2), "()", ()),
        ((1, 2), "(3)", (3,)),
        ((0.5,), "1", (1.0,)),
        (("relu", 3), "gelu,4", ("gelu", 4)),
        ([(1, 2)], "[[3, 4], (5, 6)]", [(3, 4), (5, 6)]),
        ([1], "(3, 4)", [3, 4]),
        *(([], text, ["a.py:f"]) for text in ("a.py:f", '["a.py:f"]', "['a.py:f']", "[a.py:f]")),
        ([], "a.py:f, my methods/b.py:g", ["a.py:f", "my methods/b.py:g"]),
        *(([], text, []) for text in ("", "[]")),
        (["a"], "[b, 007]", ["b", "007"]),
        (["a"], "(old) a.csv,b (2)", ["(old) a.csv", "b (2)"]),
        ({"a": 1}, "{'b': (1, 2)}", {"b": (1, 2)}),
    ],
)
def test_a_value_takes_its_defaults_type_and_can_be_typed_again(default, text, value):
    parameter = Parameter("x", default, "")
    assert repr(parameter.parse(text)) == repr(value)
    assert as_stored(parameter.parse(as_typed(value))) == as_stored(value)


@pytest.mark.slow
def test_a_run_goes_on_when_nobody_reads_its_output(tmp_path):
    noise = "print('x' * 10**5); print('y', file=sys.stderr); os.system('seq 50000; seq 50000 >&2')"
    process = start(tmp_path, stub(tmp_path, noise, "run.finish()"), "--out", "out")
    assert process.stdout.readline() == "Running stub\n"
    process.stdout.close()
    process.stderr.close()
    assert process.wait(120) == 0
    assert only_run(tmp_path / "out").manifest["status"] == "complete"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["-p", "widhts", "1"], "Did you mean 'widths'"),
        (["-p", "widths", "1,x"], "takes a list like [1, 2]"),
        (["-p", "widths", "[1.5]"], "takes a list"),
        (["-p", "shape", "(1, x)"], "takes a tuple like (1, 2)"),
        (["-p", "rivals", '["a.py:f"'], "takes a list"),
        (["-p", "rivals", "a.py:f,,b.py:g"], "takes a list"),
        (["-p", "names", "{1: {2}}"], "takes a JSON object"),
        (["--out", "~results/x"], "Did you mean ~/results/x?"),
        (["~nobody-here/a.ipynb"], "is no user's home folder"),
        (["-p", "rate", "fast"], "takes a number"),
        (["-p", "loud", "2"], "true or false"),
        (["-p", "rate"], "has no value"),
        (["--scale", "huge"], "Unknown scale"),
        (["--scale", "smoke", "-p", "scale", "paper"], "given twice"),
        (["nothing"], "Unknown study"),
        (["absent.ipynb"], "Cannot read"),
    ],
)
def test_bad_arguments_are_refused_before_anything_starts(tmp_path, command, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    code, stderr = command("run", stub(tmp_path), *arguments)
    assert code == 2
    assert cause in stderr
    assert [path.name for path in tmp_path.iterdir()] == ["stub.ipynb"]


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        (["os.kill(os.getpid(), 9)", "run.finish()"], "kernel died"),
        (["sys.exit(0)", "run.finish()"], "sys.exit"),
        slow(["run.finish()", "sys.exit()", "1"], "sys.exit"),
        slow(["run.finish()", "1 / 0"], "ZeroDivisionError"),
        (["pass"], "without calling finish"),
        slow(["run.finish()", "os.remove(run.folder / 'tables/scorecard.csv')"], "scorecard.csv"),
    ],
)
def test_a_broken_run_is_never_complete(tmp_path, cells, cause):
    code, _, stderr = finish(start(tmp_path, stub(tmp_path, *cells)))
    (folder,) = (tmp_path / "results/runs/stub").iterdir()
    manifest = json.loads((folder / "manifest.json").read_text())
    assert (code, manifest["status"]) == (1, "failed")
    assert cause in stderr
    assert cause in manifest["cause"]
    assert (folder / manifest["tables"]["first"]["file"]).exists()
    assert not survivors(tmp_path)


@pytest.mark.parametrize("options", [[], slow(["--verbose"])])
def test_several_studies_print_their_headlines_and_end_with_the_verdicts(tmp_path, options):
    cells = (
        "print('chatter'); run.table('second', pd.DataFrame({'n': [1]}))",
        "from workbench.core.progress import progress\nfor _ in progress(range(2), 'bar'): time.sleep(0.6)",
        "from workbench.core.scorecard import Claim, scorecard\n"
        "claim = Claim(claim='c', source='', ours=1, unit='', verdict='met', origin='paper', paper='Alpha')\n"
        "run.table('scorecard', scorecard([claim])); run.finish()",
    )
    names = [stub(tmp_path, *cells, name="a"), stub(tmp_path, "1 / 0")]
    code, stdout, stderr = finish(start(tmp_path, *names, "--out", "out", "--report", *options))
    assert (code, stdout.count("== first"), "[2/2]" in stdout) == (1, 2, True)
    assert ["chatter" in stdout, "== second" in stdout] == [bool(options)] * 2
    assert "bar" not in stderr
    ending = stdout.splitlines()[-6:]
    assert ending[:3] == [
        "1 of 2 runs are complete; stub failed.",
        "Of the papers' 1 claim: 1 met.",
        "  Alpha (a)  1 met",
    ]
    assert "report.html" in ending[-1]


def test_each_study_has_its_time_out(tmp_path, command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code, output = command(
        "run", stub(tmp_path, name="a"), stub(tmp_path), "--timeout", "0.1", "--out", "out"
    )
    assert (code, output.count("the time-out of 0.1 s ran out")) == (1, 2)
    assert only_run(tmp_path / "out").manifest["status"] == "timed out"


@pytest.mark.slow
def test_one_study_timing_out_does_not_stop_the_next(tmp_path):
    names = [stub(tmp_path, "time.sleep(300)", name="slow"), stub(tmp_path, "run.finish()")]
    code, _, stderr = finish(start(tmp_path, *names, "--timeout", "15", "--out", "out"))
    slow = only_run(tmp_path / "out", "slow")
    assert (code, slow.manifest["status"], list(slow.tables)) == (1, "timed out", ["first"])
    assert "15 s" in stderr
    assert only_run(tmp_path / "out").manifest["status"] == "complete"


@pytest.mark.parametrize(
    ("stop", "status"),
    [slow(signal.SIGINT, "interrupted"), (signal.SIGTERM, "interrupted"), (signal.SIGKILL, "running")],
)
def test_a_stopped_command_keeps_tables_and_leaves_no_process(tmp_path, stop, status):
    process = start(tmp_path, stub(tmp_path, "time.sleep(300)", "run.finish()"), "--out", "out")
    wait_until((tmp_path / "pids").exists)
    process.send_signal(stop)
    assert finish(process)[0] != 0
    wait_until(lambda: not survivors(tmp_path))
    run = only_run(tmp_path / "out")
    assert (run.manifest["status"], list(run.tables)) == (status, ["first"])


@pytest.mark.slow
def test_a_write_that_the_system_refuses_fails_the_run(tmp_path):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))"
    notebook = stub(tmp_path, limit, "run.table('big', pd.DataFrame({'x': range(10**5)}))", "run.finish()")
    code, _, stderr = finish(start(tmp_path, notebook, "--out", "out"))
    run = only_run(tmp_path / "out")
    assert (code, run.manifest["status"], list(run.tables)) == (1, "failed", ["first"])
    assert "File too large" in stderr


@pytest.mark.slow
def test_a_really_full_disk_is_recorded(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if os.geteuid() or subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", disk]).returncode:
        pytest.skip("mounting a small disk needs root")
    try:
        fill = "os.system('head -c 2000000 /dev/zero > disk/filler')"
        code, _, stderr = finish(start(tmp_path, stub(tmp_path, fill, "run.finish()"), "--out", "disk"))
        run = only_run(disk)
        assert (code, run.manifest["status"], list(run.tables)) == (1, "failed", ["first"])
        assert "No space left" in stderr
    finally:
        subprocess.run(["umount", disk], check=True)


def test_the_kernels_own_unfinished_tasks_are_not_printed_and_a_users_are(tmp_path):
    log = "__import__('logging').getLogger('asyncio').error('Task was destroyed: coro=<{}()>')"
    cells = [log.format("Kernel.dispatch_control"), log.format("mine"), "run.finish()"]
    code, _, stderr = finish(start(tmp_path, stub(tmp_path, *cells)))
    assert (code, stderr.strip()) == (0, "Task was destroyed: coro=<mine()>")


def test_bare_papermill_records_the_same_run(tmp_path):
    notebook = stub(tmp_path, "child.kill()", "run.finish()")
    subprocess.run(
        [sys.executable, "-m", "papermill", notebook, "o.ipynb", "-p", "rate", "2"], cwd=tmp_path, check=True
    )
    run = only_run(tmp_path / "results/runs")
    assert run.manifest["status"] == "complete"
    assert "rate = 2" in (run.folder / "notebook.ipynb").read_text()
