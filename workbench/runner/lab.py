"""Opening the notebooks in JupyterLab."""

import json
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from workbench.core.errors import WorkbenchError
from workbench.core.files import sha256_of, shipped_folder, write_atomically
from workbench.runner.processes import kernel_environment
from workbench.runner.studies import START, shipped_notebooks

# The hashes of the copies as they were made, which tell an edited one from an outdated one.
_RECORD_NAME = ".shipped.json"


def copy_notebooks(folder: Path, say: Callable[[str], None]) -> None:
    """Bring `folder` up to date with the shipped notebooks, leaving alone any that the user has changed."""
    if folder.resolve() == shipped_folder("notebooks").resolve():
        return
    copied: dict[str, str] = {}
    with suppress(OSError, ValueError, TypeError):
        copied.update(json.loads((folder / _RECORD_NAME).read_bytes()))
    for shipped in shipped_notebooks().values():
        copy, newest = folder / shipped.name, sha256_of(shipped)
        try:
            present = sha256_of(copy) if os.path.lexists(copy) else None
        except OSError as error:
            raise WorkbenchError(f"Cannot read {copy}: {error.strerror}.") from error
        if present in (None, newest, copied.get(shipped.name)):
            if present != newest:
                write_atomically(copy, shipped.read_bytes())
                say(f"Copied {shipped.name} to {folder}")
            copied[shipped.name] = newest
        elif copied.get(shipped.name) != newest:
            say(f"Kept your {copy}. To get this release's, rename yours and run this again.")
    write_atomically(folder / _RECORD_NAME, json.dumps(copied, indent=1))


def open_lab(root: Path, jupyter_options: Sequence[str]) -> NoReturn:
    """Become JupyterLab, serving `root` on loopback behind Jupyter's token."""
    command = [
        *(sys.executable, "-P", "-m", "jupyterlab"),
        *_unless_given(jupyter_options, "--ip=127.0.0.1"),
        *_unless_given(jupyter_options, f"--LabApp.default_url=/lab/tree/notebooks/{START}.ipynb"),
        # These three would each call a server on the internet, unannounced.
        *_unless_given(jupyter_options, "--LabApp.news_url=None"),
        *_unless_given(jupyter_options, "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"),
        *_unless_given(jupyter_options, "--LabApp.extension_manager=readonly"),
        *(_unless_given(jupyter_options, "--allow-root") if os.geteuid() == 0 else []),  # as in a container
        *_unless_given(jupyter_options, f"--ServerApp.root_dir={root}"),
        *jupyter_options,
    ]
    # A user's own `python3` kernel may belong to an environment without the workbench.
    environment = {**kernel_environment(), "JUPYTER_PREFER_ENV_PATH": "1"}
    sys.stdout.flush()
    os.execve(sys.executable, command, environment)


def _unless_given(options: Sequence[str], default: str) -> list[str]:
    name = default.partition("=")[0]
    return [] if any(option.partition("=")[0] == name for option in options) else [default]
