"""What a notebook records its tables and figures with."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from workbench.core import provenance
from workbench.core.display import ReadableTable
from workbench.core.errors import WorkbenchError
from workbench.core.files import sha256_of, write_atomically
from workbench.core.kernel import executed_cells, ipython_shell, latest_pass
from workbench.core.manifest import (
    FILE_NAME,
    FOLDER_VARIABLE,
    NOTEBOOK_NAME,
    Manifest,
    checked_name,
    close_run,
    create_run,
    read_manifest,
    write_manifest,
)
from workbench.core.scorecard import check_scorecard, scorecard, with_origins
from workbench.core.table_files import with_labels_as_columns, write_table
from workbench.core.timing import SAMPLES_COLUMN

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_starting_cells: list[int] = []  # the place of each of this kernel's runs among its executed cells


class RunWriter:
    """An open run, which saves a notebook's tables and figures. Get one from `start_run`.

    Each table, figure and file is on disk when its call returns, so a run that fails keeps them. Saving under
    a name again replaces the first. Nothing is saved after `finish`.

    Attributes:
        folder: the run's folder, `<out>/<study>/<id>`.

    Example:
        >>> import tempfile
        >>> import pandas as pd
        >>> import workbench
        >>> run = workbench.start_run("batching", {}, out=tempfile.mkdtemp())
        >>> times = pd.DataFrame({"ms": [1.5, 9.0]}, index=pd.Index([32, 256], name="batch"))
        >>> run.table("headline", times, "time by batch size")
           batch   ms
        0     32  1.5
        1    256  9.0
        >>> run.file("notes.txt", lambda path: path.write_text("warm cache"))
        >>> (run.finish() / "notes.txt").read_text()
        'warm cache'
    """

    def __init__(self, folder: Path, manifest: Manifest, supervised: bool) -> None:
        self.folder = folder
        self._manifest = manifest
        self._supervised = supervised
        self._finished = False
        self._unsaved: set[str] = set()
        self._starting_cell = len(executed_cells()) - 1
        _starting_cells.append(self._starting_cell)
        provenance.open_runs.add(self)

    def table(self, name: str, frame: pd.DataFrame, caption: str = "") -> pd.DataFrame:
        """Save `tables/<name>.csv`. A run's first table is its headline.

        Args:
            name: letters, digits, spaces and `_.-`. A table named "scorecard" needs a scorecard's columns.
            frame: the table. Its index is saved as the first columns, unless it is unnamed and only counts
                the rows from 0; call `reset_index(drop=True)` to leave out the numbers that filtering or
                sorting left behind. Several levels of column names are joined by `_`. A `samples_ms` column,
                as `compare` returns, goes to `samples/<name>.csv` instead.
            caption: a line that the command and the report show with it.

        Returns:
            The table as it was saved, for display.
        """
        if not isinstance(frame, pd.DataFrame):
            raise WorkbenchError(f"Table {name!r} must be a DataFrame, not a {type(frame).__name__}.")
        if name == "scorecard":
            check_scorecard(frame)
            frame = with_origins(frame.reset_index(drop=True) if _is_numbered(frame) else frame)
        frame = with_labels_as_columns(frame)
        if not self._begin("table", name):
            return ReadableTable(frame.drop(columns=SAMPLES_COLUMN, errors="ignore"))
        self._manifest["samples"].pop(name, None)
        if SAMPLES_COLUMN in frame.columns:
            samples = _long_samples(frame.pop(SAMPLES_COLUMN))
            self._manifest["samples"][name] = write_table(self.folder, f"samples/{name}.csv", samples)
        entry = write_table(self.folder, f"tables/{name}.csv", frame)
        self._commit("table", name, {**entry, "caption": str(caption or "")})
        return ReadableTable(frame)

    def figure(self, name: str, figure: Figure, caption: str = "") -> Figure:
        """Save `figures/<name>.png` and `.pdf`.

        Args:
            name: letters, digits, spaces and `_.-`.
            figure: a Matplotlib figure.
            caption: a line that the report shows with it.

        Returns:
            The figure, for display.
        """
        if not hasattr(figure, "savefig"):
            raise WorkbenchError(f"Figure {name!r} must be a Matplotlib figure, not {type(figure).__name__}.")
        from workbench.core.style import files_of

        if not self._begin("figure", name):
            return figure
        files = {suffix: f"figures/{name}.{suffix}" for suffix in ("png", "pdf")}
        for suffix, content in files_of(figure).items():
            write_atomically(self.folder / files[suffix], content)
        hashes = {f"{suffix}_sha256": sha256_of(self.folder / file) for suffix, file in files.items()}
        self._commit("figure", name, {**files, **hashes, "caption": str(caption or "")})
        return figure

    def file(self, name: str, write: Callable[[Path], object]) -> None:
        """Save a file of your own in the run's folder, as in `run.file("plan.json", plan.save)`.

        Args:
            name: the file's name, of letters, digits, spaces and `_.-`.
            write: a function that writes one file at the path that it is given.
        """
        if name in (FILE_NAME, NOTEBOOK_NAME, "tables", "samples", "figures"):
            raise WorkbenchError(f"A run keeps its own {name}; choose another name.")
        if not callable(write):
            raise WorkbenchError(f"File {name!r} needs a function that writes it, not {write!r:.60}.")
        if self._begin("file", name):
            write(self.folder / name)
            if not (self.folder / name).is_file():
                raise WorkbenchError(
                    f"The function for {name!r} wrote no file at the path that it was given."
                )
            self._manifest.setdefault("files", {})
            self._commit("file", name, {"file": name, "sha256": sha256_of(self.folder / name)})

    def note_data(self, name: str, sha256: str) -> None:
        """Record an input's hash in the manifest. The workbench's own loaders do this by themselves.

        Args:
            name: what the input is called.
            sha256: its hash, as text.
        """
        if not (isinstance(name, str) and isinstance(sha256, str)):
            raise WorkbenchError(
                f"An input's name and hash must be text, not {name!r:.60} and {sha256!r:.60}."
            )
        self._manifest["data"][name] = sha256

    def finish(self, *, announce: bool = False) -> Path:
        """Declare that the notebook reached its end. A run without a scorecard gets an empty one.

        Args:
            announce: whether to print the run's id, or on a second call that nothing more was saved.

        Returns:
            The run's folder, for `load_run`.
        """
        if self._finished:
            if announce:
                print(
                    f"Nothing more was saved: run {self.folder.name} had ended. Run all cells for a new run."
                )
            return self.folder
        if self._unsaved:
            raise WorkbenchError(
                f"The run is not complete: {', '.join(sorted(self._unsaved))} was not saved."
            )
        if "scorecard" not in self._manifest["tables"]:
            self.table("scorecard", scorecard())
        # Modules imported since the start count too; the others keep the hash that they were loaded with.
        self._manifest["code"] = {**provenance.code_hashes(self._manifest["study"]), **self._manifest["code"]}
        if self._supervised:
            # The runner has the last word, once the executed notebook is on disk.
            write_manifest(self.folder, {**self._manifest, "status": "finishing"})
        else:
            self._save_executed_cells()
            close_run(self.folder, self._manifest, "complete")
        self._finished = True
        provenance.open_runs.discard(self)
        if announce:
            print("Saved as run", self.folder.name)
        return self.folder

    def _begin(self, what: str, name: str) -> bool:
        """Whether to save. Someone who edits a cell after Run All should still see its result."""
        if not self._finished:
            self._unsaved.add(f"{what} {checked_name(what, name)}")
            return True
        if self._supervised or ipython_shell() is None:
            raise WorkbenchError(f"This run is finished; call start_run again to save {what} {name!r}.")
        print(f"This run is finished, so {what} {name!r} is not saved. Run all cells to make a new run.")
        return False

    def _commit(self, what: str, name: str, entry: dict[str, Any]) -> None:
        self._manifest[f"{what}s"][name] = entry
        write_manifest(self.folder, self._manifest)
        self._unsaved.discard(f"{what} {name}")

    def _save_executed_cells(self) -> None:
        """Outside the runner the notebook's file is unknown, so keep the cells in the order they ran."""
        if not (cells := executed_cells()):
            return
        import nbformat

        sources = latest_pass(cells, _starting_cells[0], min(self._starting_cell, len(cells) - 1))
        notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(text) for text in sources])
        write_atomically(self.folder / NOTEBOOK_NAME, nbformat.writes(notebook))
        self._manifest["code"]["notebook"] = provenance.hash_of(sources)


def start_run(study: str, parameters: Mapping[str, Any], *, out: str | Path | None = None) -> RunWriter:
    """Start recording a run: its parameters, code, data, machine, tables and figures.

    It works alike in a script, in JupyterLab, under papermill and under `workbench run`.

    Args:
        study: the name that the run is filed under, of letters, digits, spaces and `_.-`.
        parameters: the values that tell this run from others, by name. They are stored as JSON.
        out: where run folders go. By default it is `results/runs`, or the folder that `workbench run` made.

    Returns:
        A `RunWriter` for the new folder `<out>/<study>/<id>`. Call its `finish` last.

    Example:
        >>> import tempfile
        >>> import workbench
        >>> run = workbench.start_run("sorting", {"seed": 0}, out=tempfile.mkdtemp())
        >>> manifest = workbench.load_run(run.finish()).manifest
        >>> manifest["status"], manifest["parameters"]
        ('complete', {'seed': 0})
    """
    plain = _plain_parameters(parameters)
    prepared = os.environ.pop(FOLDER_VARIABLE, None) if out is None else None
    if prepared:
        folder, manifest = Path(prepared), read_manifest(Path(prepared))
        manifest["parameters"].update(plain)
    else:
        folder, manifest = create_run(study, plain, out)
    manifest["code"].update(provenance.code_hashes(study))
    write_manifest(folder, manifest)
    return RunWriter(folder, manifest, supervised=bool(prepared))


def _is_numbered(frame: pd.DataFrame) -> bool:
    return frame.index.name is None and pd.api.types.is_integer_dtype(frame.index)


def _plain_parameters(parameters: Mapping[str, Any]) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if hasattr(value, "tolist"):
            return value.tolist()
        raise TypeError(f"a {type(value).__name__} cannot be stored as JSON")

    try:
        return json.loads(json.dumps(dict(parameters), default=plain))
    except (TypeError, ValueError) as error:
        raise WorkbenchError(f"A run's parameters must be plain values by name: {error}.") from error


def _long_samples(samples_ms: pd.Series) -> pd.DataFrame:
    rows = [
        (row, round_number, float(f"{time_ms:.6g}"))
        for row, times_ms in enumerate(samples_ms)
        if pd.api.types.is_list_like(times_ms)
        for round_number, time_ms in enumerate(times_ms)
    ]
    return pd.DataFrame(rows, columns=["row", "round", "time_ms"])
