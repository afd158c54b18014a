"""Where a run's inputs may lie, and the paths that its parameters, code and commands name."""

# ruff: noqa: PTH100, PTH109, PTH110, PTH111, PTH118, PTH120, PTH207
import glob
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from workbench.core.files import PACKAGE_FOLDER, cache_folder, shipped_folder
from workbench.runner.inputs.hook import absolute, signature

_MOST_FILES_IN_A_FOLDER = 200_000
_SYSTEM = (
    "/proc",
    "/sys",
    "/dev",
    "/run",
    "/var/cache",
    "/var/run",
    "/System",
    "/Library",
    "~/Library/Caches",
)
_PARTS_OF_A_PREFIX = ("bin", "sbin", "lib", "lib64", "libexec", "include", "share", "etc", "cuda", "ssl")
_CACHE_VARIABLES = (
    *("XDG_CACHE_HOME", "NUMBA_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"),
    *("MPLCONFIGDIR", "IPYTHONDIR", "HF_HOME", "PYTHONPYCACHEPREFIX"),
)
_PATH_PATTERNS = (r'(?<=")[^"\n]+(?=")', r"(?<=')[^'\n]+(?=')", r"[~\w./+-]+", r"(?m)^.+$")


def _full(path: str | Path) -> str:
    return os.path.abspath(os.path.expanduser(path))


def roots() -> dict[str, str]:
    """Folders that lie elsewhere on each machine, by the word that stands for them in a manifest."""
    hub_home = os.environ.get("HF_HOME") or f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    return {
        "<notebooks>": str(shipped_folder("notebooks")),
        "<datasets>": str(shipped_folder("datasets")),
        "<workbench>": str(PACKAGE_FOLDER),
        "<hub>": _full(os.environ.get("HF_HUB_CACHE") or f"{hub_home}/hub"),
    }


def name_of(path: str, roots: dict[str, str]) -> str:
    """Never an absolute path, so that a project can be moved and a manifest shared."""
    for word, root in roots.items():
        if f"{path}/".startswith(f"{root}/"):
            return word + path.removeprefix(root)
    return os.path.relpath(path)


def path_of(name: str, roots: dict[str, str]) -> str:
    word = name.partition("/")[0]
    return roots[word] + name.removeprefix(word) if word in roots else os.path.abspath(name)


def scope(*own_folders: Path) -> dict[str, bool]:
    """For `hook.counts`. The system, Python itself, and programs' settings and caches are no inputs."""
    prefixes = ("", "/usr", "/usr/local", sys.prefix, sys.base_prefix)
    unwanted: list[str | Path] = [
        *_SYSTEM,
        *(f"{prefix}/{part}" for prefix in prefixes for part in _PARTS_OF_A_PREFIX),
        *filter(None, map(os.environ.get, _CACHE_VARIABLES)),
        cache_folder(),
        *own_folders,
    ]
    temp = tempfile.gettempdir()
    starts = (f"{_full('~')}/.", f"{roots()['<hub>']}/.", f"{temp}/torchinductor_", f"{temp}/ipykernel_")
    wanted = (os.getcwd(), "/dev/shm", "/run/media", *roots().values())
    return {
        **{f"{_full(folder)}/": False for folder in unwanted},
        **dict.fromkeys(starts, False),
        **{os.path.join(folder, ""): True for folder in wanted},
    }


def paths_in_value(value: Any) -> Iterator[str]:
    """The files and folders that a parameter names."""
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from paths_in_value(item)
    elif isinstance(value, str) and "\0" not in value:
        for text in (value, value.rpartition(":")[0]):  # as in net.py:build
            if text.strip("./~ ") and os.path.exists(path := os.path.expanduser(text)):
                yield absolute(path)
                break


def paths_in_text(text: str) -> set[str]:
    """The files and folders that a line, a word or a quoted string of `text` names."""
    pieces = {piece for pattern in _PATH_PATTERNS for piece in re.findall(pattern, text.replace("\0", ""))}
    paths = (os.path.expanduser(piece) for piece in pieces if "/" in piece or "." in piece)
    return {absolute(path) for path in paths if os.path.exists(path)}


def missing_files_in(command: str) -> set[str]:
    """As in `test -f settings.json`."""
    words = re.findall(r"(?<![^\s'\"=<])[~\w./][\w./+-]*\.[A-Za-z]\w*(?![^\s'\";])", command)
    return {absolute(path) for path in map(os.path.expanduser, words) if not os.path.exists(path)}


def globbed_folders(code: str, shell_code: str) -> Iterator[str]:
    """The folders that a shell or a C library lists to expand patterns such as `data/*/*.csv`."""

    def patterns(text: str) -> set[str]:
        words = re.findall(r"[~\w./*?+\[\]-]+", text)
        return {os.path.expanduser(word) for word in words if "*" in word or "?" in word}

    # In code, most stars multiply.
    in_code = (word for word in patterns(code) if re.search(r"\w/|\.\w", word) and any(glob.iglob(word)))
    for pattern in {*in_code, *(word for word in patterns(shell_code) if word.strip("/*") or word == "*")}:
        while glob.has_magic(pattern := os.path.dirname(pattern)):
            yield from map(absolute, glob.iglob(f"{pattern}/"))
        yield absolute(pattern)


def tree(path: str) -> dict[str, str]:
    """The signature of a file, or those of a folder and what it holds."""

    def paths() -> Iterator[str]:
        yield path
        for parent, folders, files in os.walk(path):
            folders[:] = sorted(name for name in folders if not name.startswith((".", "__pycache__")))
            yield from (f"{parent}/{name}" for name in (*folders, *sorted(files)) if name[0] != ".")

    return {found: signature(found) for found in islice(paths(), _MOST_FILES_IN_A_FOLDER)}
