"""What a run was made from: code, data and package versions."""

import hashlib
import json
import os
import platform
import re
import sys
import weakref
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any, Protocol

from workbench.core.files import PACKAGE_FOLDER, sha256_of


class _Recorder(Protocol):
    def note_data(self, name: str, sha256: str) -> None: ...


# Loaders report what they read to every run that is open in this process.
open_runs: weakref.WeakSet[_Recorder] = weakref.WeakSet()
# These are recorded under their catalogue names, which hold on any machine.
catalogue_files: set[Path] = set()


def note_data(name: str, sha256: str) -> None:
    for run in list(open_runs):
        run.note_data(name, sha256)


def note_file(path: Path) -> None:
    """Record a user's file under its path from the working folder."""
    if open_runs and path not in catalogue_files:
        note_data(f"file:{Path(os.path.relpath(path)).as_posix()}", sha256_of(path))


def hash_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def package_hash(name: str) -> str:
    """The hash of one subpackage's source and data files."""
    folder = PACKAGE_FOLDER / name
    files = (path for path in folder.rglob("*") if path.suffix in (".py", ".csv", ".json"))
    return hash_of({path.relative_to(folder).as_posix(): sha256_of(path) for path in files})


def code_hashes(study: str) -> dict[str, str]:
    """Hashes of the core, the study's package, any other imported study and the user's own modules."""
    packages = {path.parent.name for path in PACKAGE_FOLDER.glob("*/__init__.py")} - {"runner"}
    used = {name for name in packages if name in ("core", study) or f"workbench.{name}" in sys.modules}
    return {**{name: package_hash(name) for name in sorted(used)}, **_own_module_hashes()}


def _own_module_hashes() -> dict[str, str]:
    """The modules imported from the working folder or its `src`, such as a user's method."""
    here, hashes = Path.cwd(), {}
    present = {path.name.removesuffix(".py") for root in (here, here / "src") for path in root.glob("*")}
    present.discard("workbench")
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in present:
            with suppress(OSError, ValueError, TypeError, KeyError):  # built in, or from somewhere else
                path = Path(vars(module)["__file__"]).relative_to(here)
                if "site-packages" not in path.parts:
                    hashes[f"file:{path.as_posix()}"] = sha256_of(path)
    return hashes


def versions() -> dict[str, str]:
    """Python's version, and that of each of our dependencies that is installed."""
    found = {"python": platform.python_version()}
    try:
        requirements = metadata.requires("mlsys-workbench") or []
    except metadata.PackageNotFoundError:
        return found
    for requirement in ["mlsys-workbench", *requirements]:
        name = re.split(r"[^\w.-]", requirement, maxsplit=1)[0]
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found
