"""A study's costly stages that time nothing, kept in the user's cache for the next run."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd

from workbench.core.compiling import source_hash
from workbench.core.files import cache_folder, write_atomically
from workbench.core.provenance import hash_of


def stage_path(module: str, inputs: Any, suffix: str) -> Path:
    """It changes with `inputs`, and with the source of `module` and of all that it imports."""
    return cache_folder() / "stages" / f"{module}-{hash_of([source_hash(module), inputs])[:24]}{suffix}"


def cached_table(module: str, inputs: Any, compute: Callable[[], pd.DataFrame]) -> pd.DataFrame:
    """What `compute` returns, as read back from a file; so the first run sees what later ones do."""
    path = stage_path(module, inputs, ".json")
    if not path.is_file():
        write_atomically(path, compute().to_json(orient="table", index=False, double_precision=15))
    return pd.read_json(io.StringIO(path.read_text(encoding="utf-8")), orient="table")
