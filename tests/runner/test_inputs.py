"""What makes a run stale and what does not. A plain Python process stands for the slower kernel."""

import json
import os
import platform
import py_compile
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import pytest

from workbench.core import provenance
from workbench.core.catalogue import catalogue
from workbench.core.files import sha256_of
from workbench.core.machine import timing_settings
from workbench.runner.freshness import what_changed
from workbench.runner.inputs import places, record
from workbench.runner.inputs.record import Recorder
from workbench.runner.studies import Study

# `c_read` and `c_write` go through the C library, out of Python's sight.
PRELUDE = """\
import ctypes, os, sys
from pathlib import Path
libc = ctypes.CDLL(None)
def c_read(name):
    fd = libc.open(name.encode(), os.O_RDONLY)
    assert os.read(fd, 99)
    os.close(fd)
def c_list(name):
    assert libc.scandir(name.encode(), ctypes.byref(ctypes.c_void_p()), None, None) > 0
def c_write(name, text):
    fd = libc.creat(name.encode(), 0o644)
    os.write(fd, text.encode())
    os.close(fd)
"""
FILES = {
    "a.txt": "1",
    "data/0.bin": "1",
    "mine.py": "X = 1",
    "lib/deep.py": "X = 1",
    "pack/__init__.py": "",
    "methods/rival.py": "import helper",
    "methods/helper.py": "X = 1",
    "read.sh": "cat a.txt",
    "../outside/far.py": "X = 1",
    "../outside/0.bin": "1",
    "../table/year=1/0.bin": "1",
    "../home/.cache/huggingface/hub/models--a--b/refs/main": "1",
    "../home/.cache/tool/state": "1",
    "../env/site-packages/library/__init__.py": "",
}
needs_inotify = pytest.mark.skipif(sys.platform != "linux", reason="needs inotify")


def write(name, text="X = 2"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


class Project:
    def __init__(self):
        self.runs = []

    def run(self, code, **values):
        time.sleep(0.011)  # a file's times advance in ticks of up to 10 ms
        self.study = Study("toy", Path("toy.ipynb"), "", {}, "hash", "", code)
        folder = Path(f"out/toy/{len(self.runs)}").absolute()
        folder.mkdir(parents=True)
        with tempfile.TemporaryDirectory() as scratch:
            recorder = Recorder(self.study, values, folder, Path(scratch))
            environment = {**os.environ, "PYTHONPATH": f"{scratch}:{os.environ['PYTHONPATH']}"}
            command = [sys.executable, "-c", f"{PRELUDE}globals().update({values})\n{code}"]
            done = subprocess.run(command, env=environment, capture_output=True, text=True)
            recorder.watch.close()
            assert (done.returncode, done.stderr) == (0, "")
            manifest = {"started": f"{len(self.runs):03}", "code": {"notebook": "hash"}, "data": {}}
            manifest.update(versions={"python": platform.python_version()}, settings=timing_settings())
            recorder.complete(manifest)
        self.runs.append(json.loads(json.dumps(manifest)))
        return done.stdout

    def change(self, run=-1):
        return what_changed(self.runs[run], self.study, self.runs)


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "my project").mkdir()
    monkeypatch.chdir(tmp_path / "my project")
    for name in ("HF_HOME", "HF_HUB_CACHE", "XDG_CACHE_HOME", "PYTHONDONTWRITEBYTECODE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "env/site-packages"))
    for name, text in FILES.items():
        write(name, text)
    return Project()


def child(code, *options):
    return f"import subprocess; subprocess.run([sys.executable, *{options}, '-c', {code!r}], check=True)"


MAYBE = "try:\n    {}\nexcept (ImportError, OSError):\n    pass"
READS = {
    "open": ("open('a' + '.txt').read()", "a.txt"),
    "after a change of folder": ("os.chdir('data'); Path('0.bin').read_bytes()", "data/0.bin"),
    "in a thread": ("import threading; threading.Thread(target=Path('a.txt').read_text).start()", "a.txt"),
    "a module": ("import mine", "mine.py"),
    "a module in a subfolder": ("sys.path.insert(0, 'lib'); import deep", "lib/deep.py"),
    "a module that was unloaded": ("import mine; del sys.modules['mine']", "mine.py"),
    "a module outside": ("sys.path.append('../outside'); import far", "../outside/far.py"),
    "a rival's neighbour": (
        "sys.path.append('methods'); exec(Path('methods/rival.py').read_text())",
        "methods/helper.py",
    ),
    "a Python child": (child("open('../outside/%d.bin' % 0).read()"), "../outside/0.bin"),
    "a forked child": ("os.wait() if os.fork() else open('../outside/%d.bin' % 0)", "../outside/0.bin"),
    "a program's argument": ("os.system('cat ../outside/%d.bin' % 0)", "../outside/0.bin"),
    "C, by a path in the code": ("c_read('../outside/0.bin')", "../outside/0.bin"),
    "C, after a check": (
        "name = '../outside/%d.bin' % 0; os.path.isfile(name); c_read(name)",
        "../outside/0.bin",
    ),
    "C, after a listing": ("[c_read(str(p)) for p in Path('../outside').glob('*.bin')]", "../outside/0.bin"),
    "a hub model": (
        "(Path.home() / '.cache/huggingface/hub/models--a--b/refs/main').read_text()",
        "../home/.cache/huggingface/hub/models--a--b/refs/main",
    ),
    "absent: exists": ("Path('b.txt').exists()", "b.txt"),
    "absent: lexists": ("os.path.lexists('b.txt')", "b.txt"),
    "absent: access": ("os.access('b.txt', os.R_OK)", "b.txt"),
    "absent: a glob's last part": ("import glob; glob.glob('*/m' + '.json')", "data/m.json"),
    "absent: a shell's test": ("os.system('test -f b.txt')", "b.txt"),
    "a shell's glob": ("os.system('cat *.%s' % 'txt')", "b.txt"),
    "a shell's glob outside": ("os.system('cat ../table/*/*.%s' % 'bin')", "../table/year=1/0.bin"),
    "a glob for a C library": ("query = 'from ../outside/*.bin'", "../outside/1.bin"),
    "a folder that the code names": ("c_list('../table')", "../table/year=1/1.bin"),
    "a folder that it checked": ("os.path.isdir('..' + os.sep + 'table')", "../table/year=1/0.bin"),
    "C, in a listed folder that it writes to": (
        "p = Path('..', 'outside'); [c_read(str(f)) for f in p.glob('*.bin')]; (p / 'sum.txt').touch()",
        "../outside/0.bin",
    ),
    "absent: open": (MAYBE.format("open('b.txt')"), "b.txt"),
    "absent: a folder": (MAYBE.format("os.listdir('more')"), "more/b.txt"),
    "absent: a module": (MAYBE.format("import tuned"), "tuned.py"),
    "absent: a submodule": (MAYBE.format("from pack import tuned"), "pack/tuned.py"),
    "absent: a library": (MAYBE.format("import faster"), "../env/site-packages/faster/__init__.py"),
    "a module that hides another": ("sys.path.append('lib'); import deep", "deep.py"),
    "a library installed again": ("import library", "../env/site-packages/library/__init__.py"),
    "a listing": ("import glob; glob.glob('data/*')", "data/1.bin"),
    "a walk": ("list(os.walk('.'))", "data/more/1.bin"),
    "defaults that it wrote": ("p = Path('b.txt'); p.exists() or p.write_text('1'); p.read_text()", "b.txt"),
}
WATCHED_READS = {
    "C": ("c_read('data/%d.bin' % 0)", "data/0.bin"),
    "a listing by C": ("c_list('data')", "data/1.bin"),
    "a shell script": ("os.system('sh read.sh')", "a.txt"),
    "an isolated child": (child("open('data/%d.bin' % 0).read()", "-I"), "data/0.bin"),
}


@pytest.mark.parametrize("kind", [*READS, *(pytest.param(k, marks=needs_inotify) for k in WATCHED_READS)])
def test_a_change_to_what_it_read_or_looked_for_counts(project, tmp_path, kind):
    code, name = (READS | WATCHED_READS)[kind]
    project.run(code)
    assert project.change() is None
    assert str(tmp_path) not in json.dumps(project.runs)
    write(name)
    assert project.change() is not None


def test_the_cause_is_named_and_only_content_counts(project):
    project.run("import mine; open('a.txt').read(); os.path.exists('b.txt'); 4 // 2 * 3")
    assert project.runs[0]["code"]["file:mine.py"] == sha256_of(Path("mine.py"))
    assert project.runs[0]["data"] == {"file:a.txt": sha256_of(Path("a.txt"))}
    for name, text in {"notes.txt": "", "unused.py": "", "data/0.bin": "2", "a.txt": "1"}.items():
        write(name, text)
    assert project.change() is None
    write("b.txt")
    assert project.change() == "b.txt is new"
    before = Path("a.txt").stat()
    write("a.txt", "2")
    os.utime("a.txt", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert project.change() == "a.txt changed"
    Path("a.txt").unlink()
    assert project.change() == "a.txt is gone"


def test_a_star_in_a_python_childs_code_is_no_glob(project):
    project.run(child("print(*range(2 * 3))"))
    write("notes.txt")
    assert project.change() is None


def test_a_moved_project_is_fresh(project, tmp_path, monkeypatch):
    project.run("import mine, library; open('a.txt').read(); os.listdir('data')")
    monkeypatch.chdir(shutil.copytree(Path.cwd(), tmp_path / "elsewhere/copy"))
    assert project.change() is None


@pytest.mark.parametrize(
    "code",
    [
        "import mine; Path('mine.py').write_text('X = 2')",
        "import mine; c_write('mine.py', 'X = 2')",
        "c_write('mine.py', 'X = 2'); import mine; c_write('mine.py', 'X = 33')",
        "open('a.txt').read(); c_write('a.txt', '2'); open('a.txt').read()",
        "open('a.txt').read(); os.remove('a.txt')",
        "os.path.exists('b.txt'); c_write('b.txt', '1')",
        "os.listdir('data'); c_write('data/1.bin', '1')",
        "os.listdir('data'); Path('data/1.bin').touch()",
        "list(Path('data').glob('*.bin')); Path('data/1.bin').touch()",
        "list(Path('data').glob('*.bin')); os.listdir('data'); Path('data/sum.txt').touch()",
        "c_list('../table'); c_write('../table/year=%d/0.bin' % 1, '2')",
        "os.listdir('../outside'); c_write('../outside/1.bin', '1')",
        MAYBE.format("import tuned") + "\nc_write('tuned.py', 'X = 1')",
        pytest.param("c_read('a' + '.txt'); Path('a.txt').write_text('2')", marks=needs_inotify),
    ],
)
def test_an_edit_during_the_run_counts(project, code):
    project.run(code)
    assert project.change() is not None


def test_an_edit_before_the_read_is_used_and_a_later_one_counts(project):
    project.run("c_write('a.txt', '2'); open('a.txt').read()")
    assert project.change() is None
    write("a.txt", "3")
    assert project.change() == "a.txt changed"


OWN = {
    "a result": "Path('result.txt').write_text(str(seed))",
    "a result read back": "p = Path('result.txt').resolve(); p.write_text(str(seed)); p.read_text()",
    "a checkpoint written by C": "c_write('best.pt', str(seed)); open('best.pt').read()",
    "the same, outside": "c_write('../outside/best.pt', str(seed)); open('../outside/best.pt').read()",
    "a copy": "import shutil; Path('x').write_text(str(seed)); open(shutil.copy('x', 'y')).read()",
    "a shared log": "os.path.exists('log.csv'); open('log.csv', 'a').write(str(seed))",
    "a cache": "p = Path('cache.txt'); p.exists() or p.write_text(open('a.txt').read()); p.read_text()",
    "a cache folder": "os.makedirs('c', exist_ok=True); p = Path(f'c/{seed}'); p.exists() or p.touch()",
    "a file written back the same": "Path('a.txt').write_text(Path('a.txt').read_text())",
    "a tool's cache": "p = Path.home() / '.cache/tool/state'; p.write_text(p.read_text() + '1')",
    "the workbench's cache": "p = Path(os.environ['WORKBENCH_CACHE'], 'c'); p.exists() and p.read_text(); "
    "p.write_text(str(seed))",
    "temporary files": "import tempfile\nwith tempfile.TemporaryDirectory() as d:\n"
    "    os.path.exists(d + '/x'); c_write(d + '/x', '1'); open(d + '/x').read(); os.listdir(d)",
    "results in a listed folder": "os.listdir(); Path(f'result-{seed}').write_text(str(os.getpid()))",
    "a listed folder of results": "os.makedirs('data', exist_ok=True); os.listdir('data')\n"
    "open(f'data/{seed}', 'w')",
    "a result beside globbed inputs": "import glob; glob.glob('data/*.bin'); open(f'data/{seed}.txt', 'w')",
    "the same, by pathlib": "list(Path('data').rglob('*.bin')); open('data/sum.txt', 'w')",
    "a named folder of results": "Path('../outside', f'{seed}.txt').write_text(str(os.getpid()))",
    "a walk into the runs": "[p.is_dir() for p in Path().rglob('*')]",
    "a folder for results, by parameter": "Path(folder, str(seed)).write_text(str(os.getpid()))",
    "a file for results, by parameter": "Path(file).write_text(str(os.getpid()))",
}


@pytest.mark.parametrize("kind", OWN)
def test_its_own_outputs_and_those_of_the_sweeps_other_runs_do_not_count(project, kind):
    named = {"folder": "data", "file": "a.txt"} if "parameter" in kind else {}
    for _ in range(2):  # the second time, as after an edit, the first outputs are in the way
        for seed in (0, 1):
            project.run(OWN[kind], seed=seed, **named)
        write("out/sweeps/toy/a.csv", str(len(project.runs)))
        assert [project.change(-2), project.change(-1)] == [None, None]


@pytest.mark.parametrize(
    ("value", "name"),
    [
        ("../outside", "../outside/0.bin"),
        ("../outside", "../outside/more/1.bin"),
        ("~/.cache/tool/state", "../home/.cache/tool/state"),
        (["mine.py:f", "../outside/far.py:g"], "../outside/far.py"),
    ],
)
def test_what_a_parameter_names_counts_however_it_is_read(project, value, name):
    project.run("pass", model=value)
    assert project.change() is None
    write(name)
    assert project.change() is not None


def test_old_bytecode_is_not_run(project):
    before = Path("mine.py").stat()
    py_compile.compile("mine.py")
    write("mine.py", "X = 2")
    os.utime("mine.py", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert project.run("import mine; print(mine.X)") == "2\n"
    assert project.run("import mine; print(mine.X)") == "2\n"
    write("mine.py", "X = 3")  # though the second run read only the new bytecode
    assert project.change() == "mine.py changed"


def test_many_files_and_large_ones_go_by_size_and_time(project, monkeypatch):
    monkeypatch.setattr(record, "_MOST_HASHED_BYTES", 10)
    for number in range(201):
        write(f"data/{number}.bin")
    write("a.txt", "1" * 11)
    project.run("open('a.txt').read(); [open(f'data/{n}.bin').read() for n in range(201)]")
    assert list(project.runs[0]["inputs"]["files"]) == ["a.txt"]
    assert project.change() is None
    write("data/7.bin", "X = 3")
    assert project.change() == "data/*.bin changed"
    write("a.txt", "2" * 11)
    assert project.change() == "a.txt changed"


@pytest.mark.parametrize("folder", ["parts", "../parts"])
def test_the_parts_of_a_parquet_folder_count(project, folder):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    Path(folder).mkdir()
    parquet.write_table(pyarrow.table({"x": [1]}), f"{folder}/0.parquet")
    assert project.run(f"import pyarrow.parquet as p; print(len(p.read_table({folder!r})))") == "1\n"
    write("data/unrelated.bin")
    assert project.change() is None
    shutil.copy(f"{folder}/0.parquet", f"{folder}/1.parquet")
    assert project.change() == f"the list of files in {folder} changed"
    parquet.write_table(pyarrow.table({"x": [2]}), f"{folder}/0.parquet")
    assert project.change() == f"{folder}/0.parquet changed"


@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize("name", ["rows", "../rows", "file:../rows?mode=rwc"])
def test_rows_in_a_databases_log_count(project, name, is_open):
    with closing(sqlite3.connect(name, uri=True)) as first:
        first.executescript("pragma journal_mode=wal; create table t(a); insert into t values(1)")
        if not is_open:
            first.close()
        code = f"import sqlite3; c = sqlite3.connect({name!r}, uri=True)\n"
        assert project.run(code + "print(*c.execute('select * from t')); c.close()") == "(1,)\n"
        assert project.change() is None
        with closing(sqlite3.connect(name, uri=True)) as second:
            second.executescript("insert into t values(2)")
            assert "rows-wal" in project.change()


@pytest.mark.parametrize(("old", "new", "rest"), [("data", "../outside", "0.bin"), ("a.txt", "mine.py", "")])
def test_a_resolved_link_that_points_elsewhere_counts(project, old, new, rest):
    Path("latest").symlink_to(old)
    project.run(f"(Path('latest').resolve() / {rest!r}).read_text()")
    assert project.change() is None
    Path("latest").unlink()
    Path("latest").symlink_to(new)
    assert project.change() == "latest changed"


def test_variables_that_its_code_reads_or_names_and_thread_settings_count(project, monkeypatch):
    write("mine.py", "import os; os.getenv('DEPTH')")
    write("../env/site-packages/library/__init__.py", "import os; os.getenv('UNRELATED')")
    write("read.sh", "echo ${IN_SCRIPT}")
    code = "import mine, library; os.environ.get('WIDTH'); os.getenv('size'.upper()); 'FLAG' in os.environ\n"
    project.run(code + "os.path.expandvars('$' + 'ROOT'); os.system('sh read.sh $' + 'IN_SHELL')")
    monkeypatch.setenv("UNRELATED", "7")
    assert project.change() is None
    for name in ("WIDTH", "DEPTH", "SIZE", "FLAG", "ROOT", "IN_SHELL", "IN_SCRIPT", "OMP_NUM_THREADS"):
        with monkeypatch.context() as patch:
            patch.setenv(name, "7")
            assert project.change() == f"{name} changed"


@pytest.mark.parametrize("is_edited", [False, True])
def test_the_workbenchs_own_code_counts_as_any_process_loaded_it(project, monkeypatch, is_edited):
    package = Path("../env/site-packages/workbench").resolve()
    for name in ("__init__.py", "used/__init__.py", "unused/__init__.py"):
        write(package / name)
    for module in (provenance, places, record):
        monkeypatch.setattr(module, "PACKAGE_FOLDER", package)
    edit = f"\nc_write({str(package / 'used/__init__.py')!r}, 'X = 3')"
    project.run(child("import workbench.used") + edit * is_edited)
    write(package / "unused/__init__.py", "X = 4")
    assert project.change() == ("workbench.used changed" if is_edited else None)
    write(package / "used/more.py")
    assert project.change() == "workbench.used changed"


def test_the_notebook_python_and_named_data_count(project, monkeypatch):
    monkeypatch.setenv("WORKBENCH_DATA", "data")
    project.run("pass")
    votes = catalogue()["wiki-vote"]

    def change(**fields):
        return what_changed(project.runs[0] | fields, project.study)

    assert change(code={"notebook": "old"}) == "the notebook changed"
    assert change(versions={"python": "2.7"}) == "Python's version changed"
    assert change(data={"wiki-vote": "old"}) == "wiki-vote changed"
    assert change(data={"wiki-vote": votes.sha256}) is change(data={"wiki-vote": "absent"}) is None
    write(f"data/{votes.files[0].path}", "0" * votes.size_bytes)
    assert change(data={"wiki-vote": "absent"}) == "wiki-vote is now on this machine"


def test_a_run_whose_journal_was_lost_is_not_reused(project):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1, 1))"
    assert project.run(f"{limit}; print(open('a.txt').read())") == "1\n"
    assert project.change() == "it has no record of what it read"


def test_the_hook_leaves_python_as_it_was(project):
    write("../env/site-packages/sitecustomize.py", "print('theirs')")
    code = "import pickle, shutil; print(pickle.loads(pickle.dumps(os.stat))('a.txt').st_size)\n"
    code += "print(shutil.rmtree.avoids_symlink_attacks, os.path.exists('\\0'), os.stat(0) is not None)"
    assert project.run(code) == "theirs\n1\nTrue False True\n"
