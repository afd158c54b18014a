"""Reading a run folder."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from workbench.core.errors import WorkbenchError
from workbench.core.files import input_path
from workbench.core.manifest import FILE_NAME, read_manifest
from workbench.core.scorecard import with_origins
from workbench.core.table_files import read_table


@dataclass(frozen=True)
class Run:
    """A stored run. Get one from `load_run`.

    Attributes:
        folder: the run's folder.
        manifest: what was run, on which machine, and how it ended; docs/results.md lists the fields. The run
            is whole only if `manifest["status"]` is "complete".
        tables: each table by name, in the order of saving, so the headline comes first.
        samples: the raw timings of the tables that have them, by the table's name. The columns are `row` (the
            table's row, from 0), `round` and `time_ms`.
        figures: each figure's PNG file by name. Its PDF lies beside it.

    Example:
        >>> import tempfile
        >>> import workbench
        >>> writer = workbench.start_run("adding", {}, out=tempfile.mkdtemp())
        >>> times = workbench.compare({"sum": lambda: sum(range(100)), "formula": lambda: 4950}, rounds=6)
        >>> shown = writer.table("headline", times)
        >>> run = workbench.load_run(writer.finish())
        >>> list(run.tables), run.samples["headline"].shape
        (['headline', 'scorecard'], (12, 3))
    """

    folder: Path
    manifest: dict[str, Any] = field(repr=False)
    tables: dict[str, pd.DataFrame] = field(repr=False)
    samples: dict[str, pd.DataFrame] = field(repr=False)
    figures: dict[str, Path] = field(repr=False)


def load_run(folder: str | Path) -> Run:
    """Open a run folder, finished or not, with every table that it got to save.

    Args:
        folder: the one with `manifest.json`. It may have been moved, or written by an earlier release.

    Returns:
        The `Run`. Its columns have the types that they were saved with.

    Raises:
        WorkbenchError: if the folder is not a run's, or a table does not match its hash.

    Example:
        >>> import tempfile
        >>> import pandas as pd
        >>> import workbench
        >>> writer = workbench.start_run("graphs", {}, out=tempfile.mkdtemp())
        >>> shown = writer.table("sizes", pd.DataFrame({"graph": ["007"], "edges": [5278]}))
        >>> workbench.load_run(writer.finish()).tables["sizes"].to_dict("records")
        [{'graph': '007', 'edges': 5278}]
    """
    folder = input_path(folder)
    manifest = read_manifest(folder)
    try:
        tables = {name: read_table(folder, entry) for name, entry in manifest["tables"].items()}
        if "scorecard" in tables:
            tables["scorecard"] = with_origins(tables["scorecard"])
        return Run(
            folder,
            manifest,
            tables=tables,
            samples={name: read_table(folder, entry) for name, entry in manifest["samples"].items()},
            figures={name: folder / entry["png"] for name, entry in manifest["figures"].items()},
        )
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise WorkbenchError(f"{folder / FILE_NAME} is damaged: {error!r}.") from error
