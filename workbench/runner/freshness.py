"""Which finished runs still answer a request, and which changed code or data has made stale."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

from workbench.core.catalogue import ABSENT, catalogue, location
from workbench.core.errors import WorkbenchError
from workbench.core.files import sha256_of
from workbench.core.manifest import FILE_NAME, Manifest, read_manifest
from workbench.core.provenance import hash_of, package_hash
from workbench.core.runs import load_run
from workbench.runner.studies import Study

_MOST_FILES_IN_A_FOLDER = 200_000


def request_key(study: Study, parameters: Mapping[str, Any]) -> str:
    """The same for the same values, in any order, whether a default is spelt out or not."""
    return hash_of([study.name, study.with_defaults(parameters)])


def named_inputs(values: Mapping[str, Any]) -> dict[str, str]:
    """Hashes of the files and folders that parameters name, however the notebook goes on to read them."""
    hashes = {
        name: [found for text in _texts(value) if (found := _path_hash(text))]
        for name, value in values.items()
        if name != "scale"
    }
    return {
        f"parameter:{name}": found[0] if len(found) == 1 else hash_of(found)
        for name, found in hashes.items()
        if found
    }


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
    elif isinstance(value, str) and value.strip("./~ "):
        yield value


def _path_hash(text: str) -> str | None:
    for candidate in (text, text.rpartition(":")[0] or text):  # as in net.py:build
        with suppress(OSError, ValueError, RuntimeError):
            path = Path(candidate).expanduser()
            if path.is_dir():
                return hash_of(list(islice(_listing(path), _MOST_FILES_IN_A_FOLDER)))
            if found := _file_hash(path):
                return found
    return None


def _listing(folder: Path) -> Iterator[tuple[str, int, int]]:
    """Names, sizes and times stand for a folder's content, which may be too large to read."""
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__pycache__")))
        for path in (Path(parent, name) for name in sorted(files)):
            with suppress(OSError):
                status = path.stat()
                yield path.relative_to(folder).as_posix(), status.st_size, status.st_mtime_ns


def _file_hash(path: Path) -> str | None:
    with suppress(OSError):
        if path.is_file():
            status = path.stat()
            return _hash_once(path.absolute(), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return None


@cache
def _hash_once(path: Path, *_version: int) -> str:
    return sha256_of(path)


def what_changed(manifest: Manifest, study: Study, parameters: Mapping[str, Any]) -> str | None:
    """The first of a run's sources that is no longer as the run recorded it."""
    inputs = named_inputs(study.with_defaults(parameters))
    for name, recorded in manifest["code"].items():
        if name == "notebook":
            if recorded != study.code_hash:
                return "the notebook changed"
        elif name.startswith("file:"):
            if recorded != _file_hash(Path(name.removeprefix("file:"))):
                return f"{name.removeprefix('file:')} changed"
        elif recorded != package_hash(name):
            return f"workbench.{name} changed"
    for name, recorded in manifest["data"].items():
        kind, _, what = name.partition(":")
        if kind == "parameter" and recorded != inputs.get(name):
            return f"what {what} names changed"
        # A file's path is from the working folder, which may be another one this time.
        if kind == "file" and recorded not in (_file_hash(Path(what)), *inputs.values()):
            return f"{what} changed"
        if dataset := catalogue().get(name):
            if recorded == ABSENT and location(dataset) != ABSENT:
                return f"{name} is now on this machine"
            if recorded not in (ABSENT, dataset.sha256):
                return f"{name} changed"
    return None


class PastRuns:
    """One study's runs in a folder, which other commands may be adding to."""

    def __init__(self, study: Study, out: Path) -> None:
        self._study, self._folder = study, out / study.name
        self._manifests: dict[Path, Manifest] = {}

    def refresh(self) -> None:
        for path in self._folder.glob(f"*/{FILE_NAME}"):
            if not self._manifests.get(path.parent, {}).get("ended"):  # after the end, nothing changes
                with suppress(WorkbenchError):
                    self._manifests[path.parent] = read_manifest(path.parent)

    def of(self, parameters: Mapping[str, Any]) -> list[tuple[Path, Manifest]]:
        """The runs that were asked for with these parameters, newest first."""
        request = request_key(self._study, parameters)
        runs = [run for run in self._manifests.items() if run[1].get("request") == request]
        return sorted(runs, key=lambda run: run[1]["started"], reverse=True)

    def finished(
        self, parameters: Mapping[str, Any], is_right_machine: Callable[[Manifest], bool]
    ) -> tuple[Path | None, str | None]:
        """A whole, fresh run's folder; or None, and why the newest complete one will not do."""
        causes = []
        for folder, manifest in self.of(parameters):
            if manifest["status"] != "complete":
                continue
            if not is_right_machine(manifest):
                causes.append("it ran on another machine")
            elif change := what_changed(manifest, self._study, parameters):
                causes.append(change)
            else:
                try:
                    return load_run(folder).folder, None
                except WorkbenchError:
                    causes.append(f"run {folder.name} is damaged")
        return None, causes[0] if causes else None
