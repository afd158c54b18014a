"""Folders of derived files that appear whole or not at all, and are rebuilt when damaged."""

import atexit
import json
import os
import shutil
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from workbench.core.errors import WorkbenchError
from workbench.core.extras import require
from workbench.core.files import cache_folder, sha256_of, write_atomically
from workbench.core.provenance import hash_of

_CHECKSUMS = "checksums.json"
_KEPT_UNUSED_S = 30 * 24 * 3600
_ALWAYS_HASHED_BYTES = 2**20


def cache_path(kind: str, key: object) -> Path:
    """Where the entry for `key` lies. A key holds all that the entry depends on, so none is ever stale."""
    parent = cache_folder().absolute() / "chunked" / kind
    with suppress(OSError):
        parent.mkdir(parents=True, exist_ok=True)
    if not os.access(parent, os.W_OK):
        parent = _stand_in_for(cache_folder()) / kind
        parent.mkdir(exist_ok=True)
    return parent / hash_of(key)[:24]


def cached_folder(kind: str, key: object, build: Callable[[Path], None]) -> Path:
    """The folder that `build` filled for `key`, now or in an earlier process."""
    folder = cache_path(kind, key)
    try:
        with require("filelock", "chunked").FileLock(folder.with_suffix(".lock")):
            if not _is_intact(folder):
                _build_atomically(folder, build)
                _remove_unused(folder.parent)
            (folder / _CHECKSUMS).touch()
    except OSError as error:
        raise WorkbenchError(f"Cannot write the cache in {folder.parent}: {error}.") from error
    return folder


def remembered(kind: str, key: object, compute: Callable[[], Any]) -> Any:
    """What `compute` returned for `key`, now or in an earlier process. It travels as JSON."""
    return recalled(kind, key) or remember(kind, key, compute())


def recalled(kind: str, key: object) -> Any:
    """None where nothing whole is stored."""
    with suppress(OSError, ValueError, TypeError):
        value, checksum = json.loads(cache_path(kind, key).with_suffix(".json").read_bytes())
        if checksum == hash_of(value):
            return value
    return None


def remember(kind: str, key: object, value: Any) -> Any:
    with suppress(WorkbenchError):  # a full disk costs the next process the same work, and no more
        write_atomically(cache_path(kind, key).with_suffix(".json"), json.dumps([value, hash_of(value)]))
    return value


def digest(path: Path) -> str:
    """A file's SHA-256. A large one is read again only if its size, times or inode have changed."""
    stat = path.stat()
    changed_ns = max(stat.st_mtime_ns, stat.st_ctime_ns)
    # Until the file system's clock has ticked, another write would leave the times as they are.
    tick_ns = 2e7 if changed_ns % 10**9 else 2e9
    if stat.st_size < _ALWAYS_HASHED_BYTES or time.time_ns() - changed_ns < tick_ns:
        return sha256_of(path)
    stamp = [str(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
    return remembered("digests", stamp, lambda: sha256_of(path))


def empty(folder: Path) -> None:
    """An empty entry remembers that there is nothing to build."""
    for path in folder.iterdir():
        path.unlink()


@cache
def _stand_in_for(unwritable: Path) -> Path:
    warnings.warn(
        f"Cannot write to {unwritable}, so models are prepared anew in each process. Set WORKBENCH_CACHE.",
        stacklevel=2,
    )
    folder = tempfile.mkdtemp(prefix="workbench-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _checksums(folder: Path) -> dict[str, str]:
    return {path.name: digest(path) for path in folder.iterdir() if path.name != _CHECKSUMS}


def _is_intact(folder: Path) -> bool:
    try:
        return json.loads((folder / _CHECKSUMS).read_bytes()) == _checksums(folder)
    except (OSError, ValueError):
        return False


def _build_atomically(folder: Path, build: Callable[[Path], None]) -> None:
    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)  # what a killed process left
    partial.mkdir()
    try:
        build(partial)
        write_atomically(partial / _CHECKSUMS, json.dumps(_checksums(partial)))
        shutil.rmtree(folder, ignore_errors=True)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _remove_unused(parent: Path) -> None:
    for stamp in parent.glob(f"*/{_CHECKSUMS}"):
        with suppress(OSError):
            if time.time() - stamp.stat().st_mtime > _KEPT_UNUSED_S:
                shutil.rmtree(stamp.parent)
