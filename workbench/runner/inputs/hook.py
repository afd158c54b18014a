"""Writes down the paths and environment variables that a Python process touches.

A copy of this file is a run's `sitecustomize`, so it starts before any other code in the kernel and in the
kernel's Python children. It therefore imports only the standard library. It notes a file's size and times
and leaves the hashing to the runner, so that timed code does not wait for it.
"""

# ruff: noqa: PTH100, PTH108, PTH110, PTH112, PTH113, PTH114, PTH118, PTH119, PTH120, PTH123, PTH208
from __future__ import annotations

import _thread
import os
import stat
import sys
from importlib.machinery import PathFinder, SourceFileLoader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# Both files lie beside the copy, and hold fields that each end in a NUL.
JOURNAL_NAME = "journal"  # a kind of event, a path or name, and a detail
SCOPE_NAME = "scope"  # "+" or "-", and the start of a path
ABSENT, FOLDER = "absent", "folder"

_NEVER_INPUTS = ("/site-packages/", "/dist-packages/", "/lib/python3", "/__pycache__/")
# These search for modules, source lines and programs, and look in many places that decide nothing.
_SEARCHERS = ("importlib._bootstrap", "importlib.metadata.", "importlib_metadata.", "pkg_resources.")
_SEARCHING_MODULES = ("linecache", "inspect", "site", "sysconfig", "workbench.core.provenance")
_PATH_HELPERS = ("os", "genericpath", "posixpath", "pathlib", "glob", __name__)
_VARIABLE_HELPERS = ("os", "posixpath", "collections", "string", __name__)
_GLOBBERS = ("_iglob", "_select_from", "select_wildcard", "select_recursive_step")  # in glob and pathlib
_SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "fish", "csh", "tcsh")
_LARGEST_HASHED_BYTES = 2**26
_stat = os.stat


def counts(path: str, scope: dict[str, bool]) -> bool:
    """Whether a file can be an input. The longest start of its path that `scope` lists decides."""
    path += "/"
    start = max(filter(path.startswith, scope), key=len, default="/")
    return scope.get(start, True) and not any(part in path[len(start) - 1 :] for part in _NEVER_INPUTS)


def signature(path: str) -> str:
    """Text that any write to a file changes. It starts with the size and the time of the last change."""
    try:
        found = _stat(path)
    except (OSError, ValueError):
        return ABSENT
    if not stat.S_ISREG(found.st_mode):
        return FOLDER
    return f"{found.st_size} {found.st_ctime_ns} {found.st_mtime_ns}"


def absolute(path: str) -> str:
    return os.path.realpath(path) if ".." in path else os.path.abspath(path).replace("//", "/")


def _caller(helpers: tuple[str, ...] = _PATH_HELPERS) -> tuple[Any, set[str]]:
    """The nearest frame outside these modules, and the names of the functions on the way there."""
    frame: Any = sys._getframe()
    functions = set()
    while frame and str(frame.f_globals.get("__name__")).partition(".")[0] in helpers:
        functions.add(frame.f_code.co_name)
        frame = frame.f_back
    return frame, functions


def _is_a_search() -> bool:
    frame, _ = _caller()
    module = str(frame and frame.f_globals.get("__name__"))
    if module in ("shutil", "pkgutil"):
        return frame.f_code.co_name.startswith(("which", "_access_check", "rmtree", "_rmtree", "extend_path"))
    return module in _SEARCHING_MODULES or f"{module}.".startswith(_SEARCHERS)


class _Tracer:
    def __init__(self, folder: str) -> None:
        self._journal = os.path.join(folder, JOURNAL_NAME)
        with open(os.path.join(folder, SCOPE_NAME), "rb") as file:
            self._scope = {rule[1:]: rule[0] == "+" for rule in os.fsdecode(file.read()).split("\0")[:-1]}
        self._counts: dict[str, bool] = {}
        self._noted: set[tuple[str, str]] = set()
        self._busy: set[int] = set()  # threads that are in here, whose own file access is no event

    def install(self) -> None:
        handlers: dict[str, Any] = {
            "open": self._open,
            "os.listdir": self._list,
            "os.scandir": self._list,
            "os.mkdir": self._make_folder,
            "os.remove": lambda path, folder_fd: self._write(path) if folder_fd == -1 else None,
            "os.rename": self._rename,
            "glob.glob": lambda pattern, _: self._glob(pattern),
            "pathlib.Path.glob": lambda _, pattern: self._glob(pattern),
            "pathlib.Path.rglob": lambda _, pattern: self._glob(pattern),
            "sqlite3.connect": self._database,
            "ctypes.dlopen": lambda name: self._read(name) if "/" in os.fsdecode(name) else None,
            "os.system": lambda command: self._command(["sh", command]),
            "os.exec": lambda program, words, *_: self._command([program, *words]),
            "os.posix_spawn": lambda program, words, *_: self._command([program, *words]),
            "subprocess.Popen": lambda program, words, *_: self._command([program, *words]),
        }

        def hook(event: str, arguments: tuple[Any, ...]) -> None:
            if event in handlers:  # all that the other events cost, such as each call of `id`
                self._handle(handlers[event], *arguments)

        def get_variable(environment: Any, name: Any) -> Any:
            self._handle(self._variable, name)
            return plain_get_variable(environment, name)

        def get_code(loader: SourceFileLoader, name: str) -> Any:
            if self._handle(self._has_old_bytecode, loader.path):
                return loader.source_to_code(loader.get_data(loader.path), loader.path)
            return plain_get_code(loader, name)

        self._trace("stat", self._look)
        self._trace("access", self._look)
        self._trace("lstat", self._look_at_link)
        plain_get_variable = os._Environ.__getitem__
        os._Environ.__getitem__ = get_variable  # type: ignore[method-assign]
        plain_get_code = SourceFileLoader.get_code
        SourceFileLoader.get_code = get_code  # type: ignore[assignment]
        sys.meta_path.insert(0, self)
        sys.addaudithook(hook)
        self._handle(self._note, "start", "")

    def _trace(self, name: str, handler: Any) -> None:
        """For the functions of `os` that raise no audit event."""
        plain = getattr(os, name)

        def traced(path: Any, *arguments: Any, **options: Any) -> Any:
            if options.get("dir_fd") is None:
                self._handle(handler, path)
            return plain(path, *arguments, **options)

        traced.__module__, traced.__name__, traced.__qualname__ = "os", name, name
        for feature in ("dir_fd", "fd", "follow_symlinks", "effective_ids"):
            if plain in (supported := getattr(os, f"supports_{feature}")):
                supported.add(traced)
        setattr(os, name, traced)

    def find_spec(self, name: str, folders: Any = None, target: Any = None) -> None:
        self._handle(self._import, name, folders)

    def _handle(self, handler: Any, *arguments: Any) -> Any:
        thread = _thread.get_ident()
        if thread in self._busy:
            return None
        self._busy.add(thread)
        try:
            return handler(*arguments)
        except Exception:  # the call itself will say what is wrong with its arguments
            return None
        finally:
            self._busy.discard(thread)

    def _new(self, kind: str, given: Any) -> str | None:
        """The path in full, if it counts and this process has no such event for it yet."""
        if isinstance(given, int):
            return None
        path = absolute(os.fsdecode(given))
        if path not in self._counts:
            self._counts[path] = "\0" not in path and counts(path, self._scope)
        return path if self._counts[path] and (kind, path) not in self._noted else None

    def _note(self, kind: str, what: str, detail: str = "") -> None:
        if (kind, what) not in self._noted:
            self._noted.add((kind, what))
            line = os.fsencode(f"{kind}\0{what}\0{detail}\0")
            try:
                journal = os.open(self._journal, os.O_WRONLY | os.O_APPEND)
                try:
                    if os.write(journal, line) < len(line):
                        raise OSError
                finally:
                    os.close(journal)
            except OSError:
                os.unlink(self._journal)  # a run without a journal is never reused; one with a gap would be

    def _open(self, given: Any, _mode: Any, flags: int) -> None:
        if not flags & (os.O_TRUNC | os.O_EXCL):
            self._look(given) if flags & os.O_WRONLY else self._read(given)
        if flags & (os.O_WRONLY | os.O_RDWR):
            self._write(given)

    def _read(self, given: Any) -> None:
        if path := self._new("read", given):
            found = signature(path)
            self._look(path) if found in (ABSENT, FOLDER) else self._note("read", path, found)

    def _look(self, given: Any) -> None:
        if (path := self._new("look", given)) and not _is_a_search():
            self._note("look", path, signature(path))

    def _look_at_link(self, given: Any) -> None:
        if "realpath" not in _caller()[1]:
            self._look(given)
        elif (path := self._new("link", given)) and os.path.islink(path) and not _is_a_search():
            self._note("link", path)  # the run goes on with its target, and never names it again

    def _database(self, given: Any) -> None:
        name = os.fsdecode(given)
        if name.startswith("file:"):
            from urllib.parse import unquote, urlsplit

            name = unquote(urlsplit(name).path)
        self._read(name)
        if os.path.isfile(name) and (log := self._new("read", f"{os.path.realpath(name)}-wal")):
            self._read(log)  # the newest rows are in this write-ahead log
            if (found := signature(log)) != ABSENT:
                self._hash_before_it_is_lost(log, found)  # even a reader may change its times

    def _variable(self, name: Any) -> None:
        """Libraries ask for many variables that differ between terminals, so only the user's code counts."""
        frame, _ = _caller(_VARIABLE_HELPERS)
        source, package = frame.f_code.co_filename, frame.f_globals.get("__package__") or ""
        is_library = source.startswith("<frozen") or any(part in source for part in _NEVER_INPUTS)
        if not is_library and package.partition(".")[0] != "workbench":
            self._note("variable", os.fsdecode(name).replace("\0", ""))

    def _write(self, given: Any) -> None:
        if path := self._new("write", given):
            self._note("write", path)
            found = signature(path)
            if ("read", path) in self._noted and found not in (ABSENT, FOLDER):
                self._hash_before_it_is_lost(path, found)

    def _hash_before_it_is_lost(self, path: str, found: str) -> None:
        import hashlib

        if int(found.split()[0]) <= _LARGEST_HASHED_BYTES:
            with open(path, "rb") as file:
                self._note("hash", f"{found} {path}", hashlib.sha256(file.read()).hexdigest())

    def _rename(self, source: Any, target: Any, *_: Any) -> None:
        self._write(source)
        self._write(target)

    def _make_folder(self, given: Any, *_: Any) -> None:
        if path := self._new("write", given):
            self._note("make" if signature(path) == ABSENT else "write", path)

    def _list(self, given: Any) -> None:
        if not (path := self._new("list in full", "." if given is None else given)):
            return
        if _is_a_search():
            self._note("list in a search", path)
        elif os.path.isdir(path):
            if ("list", path) not in self._noted:
                self._note("list", path, "/".join(os.listdir(path)))
            if _caller()[1].isdisjoint(_GLOBBERS):
                self._note("list in full", path)
        else:
            self._look(path)

    def _glob(self, pattern: Any) -> None:
        if not _is_a_search():
            for part in os.fsdecode(pattern).replace("\0", "").replace("**/", "").split("/"):
                self._note("pattern", part)

    def _command(self, words: list[Any]) -> None:
        is_shell = any(os.path.basename(os.fsdecode(word)) in _SHELLS for word in words)
        self._note("shell" if is_shell else "command", "\n".join(map(os.fsdecode, words)).replace("\0", ""))

    def _import(self, name: str, folders: Any) -> None:
        if folders is not None:
            for folder in filter(lambda folder: self._new("import", folder), folders):
                stem = os.path.join(folder, name.rpartition(".")[2])
                if not os.path.exists(stem) and not os.path.exists(f"{stem}.py"):
                    self._note("look", absolute(stem), ABSENT)
                    self._note("look", absolute(f"{stem}.py"), ABSENT)
        elif name not in sys.stdlib_module_names:
            self._note("import", name)
            for folder in sys.path:
                if isinstance(folder, str) and (path := self._new("search", folder)):
                    self._note("search", path)

    def _has_old_bytecode(self, source: str) -> bool:
        """Python would trust a .pyc file after an edit within the same second that keeps the size."""
        if "-packages/" in source or not self._new("import", source):
            return False
        from importlib.util import cache_from_source

        self._read(source)
        bytecode = cache_from_source(source)
        if signature(bytecode) == ABSENT or _stat(bytecode).st_mtime_ns > _stat(source).st_ctime_ns:
            return False
        try:
            os.unlink(bytecode)
        except OSError:
            return True
        return False


def _start() -> None:
    folder = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    if hasattr(sys, "stdlib_module_names"):  # a child may be an older Python
        _Tracer(folder).install()
    if hidden := PathFinder.find_spec(__name__):  # the installation's own
        from importlib.util import module_from_spec

        assert hidden.loader is not None
        hidden.loader.exec_module(module_from_spec(hidden))


if __name__ == "sitecustomize":
    _start()
