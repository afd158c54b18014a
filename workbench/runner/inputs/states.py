"""What an input holds now, as text to compare."""

# ruff: noqa: PTH110, PTH113, PTH114, PTH115, PTH118, PTH119, PTH122, PTH202, PTH204, PTH208
import os
import sys
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import cache
from importlib.machinery import all_suffixes
from pathlib import Path

from workbench.core.files import sha256_of
from workbench.core.provenance import hash_of
from workbench.runner.inputs.hook import ABSENT, FOLDER, signature

CHANGED = "changed during the run"  # equal to no state
UNREAD = "created"  # an output that the run did not read again
STAMP = "stamp:"  # starts a hash of sizes and times, which stands for content too large to read


def file_state(path: str, by_stamp: bool = False) -> str:
    found = signature(path)
    if found == FOLDER and os.path.islink(path):
        return f"link:{hash_of(os.readlink(path))}"
    if found in (ABSENT, FOLDER):
        return found
    if not by_stamp:
        with suppress(OSError):
            return _content_hash(path, found)
    return STAMP + hash_of(found)


@cache
def _content_hash(path: str, _signature: str) -> str:
    return sha256_of(Path(path))


def names_in(folder: str) -> list[str]:
    with suppress(OSError):
        return os.listdir(folder)
    return []


def group_state(pattern: str) -> str:
    """Of all of a folder's files with one suffix, as in `images/*.png`."""
    folder, _, suffix = pattern.rpartition("/*")
    names = sorted(name for name in names_in(folder) if os.path.splitext(name)[1] == suffix)
    return STAMP + hash_of([(name, signature(f"{folder}/{name}")) for name in names])


def listing_state(folder: str, names: Iterable[str], outputs: Collection[str]) -> str:
    shown = (name for name in names if not name.startswith((".", "__pycache__")))
    return hash_of(sorted(name for name in shown if os.path.join(folder, name) not in outputs))


def search_path() -> list[str]:
    """Where a kernel started from here would look for modules, before its notebook adds any folder."""
    given = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    return [*map(os.path.abspath, given), *(folder for folder in sys.path if folder.endswith("-packages"))]


def module_files(name: str, folders: Iterable[str]) -> list[str]:
    """All that could answer `import name`, in order."""
    ends = ("/", "/__init__.py", *all_suffixes())
    return [path for folder in folders for end in ends if os.path.exists(path := f"{folder}/{name}{end}")]


def module_state(files: list[str]) -> str:
    """Installing a library writes its first file anew. The content of a user's module is judged elsewhere."""
    marks = [
        (os.path.getsize(path), int(os.path.getmtime(path)))
        if "-packages/" in path and os.path.isfile(path)
        else os.path.basename(path)  # empty for a folder
        for path in files
    ]
    return hash_of(marks)[:12] if marks else ABSENT


def variable_state(name: str) -> str:
    """Short, since the value may be a secret."""
    return hash_of(os.environ[name])[:8] if name in os.environ else ABSENT
