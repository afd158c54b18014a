"""Finding the runs under a folder, however it was moved or merged."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from workbench.core.errors import WorkbenchError
from workbench.core.files import sha256_of, shipped_folder
from workbench.core.manifest import FILE_NAME, NOTEBOOK_NAME, Manifest, checked_name, read_manifest
from workbench.runner.parameters import SCALES
from workbench.runner.studies import read_study, shipped_notebooks
from workbench.runner.wording import assignments, machine_text, run_command


@dataclass(frozen=True)
class StoredRun:
    folder: Path
    manifest: Manifest = field(repr=False)

    @property
    def scale(self) -> str:
        return str(self.manifest["parameters"].get("scale", ""))

    @property
    def standing(self) -> tuple[int, str, str]:
        """Orders runs by scale, then by age."""
        rank = SCALES.index(self.scale) if self.scale in SCALES else SCALES.index("quick")
        return rank, self.manifest["started"], self.manifest["id"]

    @property
    def machine(self) -> str:
        return machine_text(self.manifest["machine"])

    @property
    def command(self) -> str:
        """The command that made the run or, for a run made by hand, the one that would."""
        if "command" in self.manifest:
            return str(self.manifest["command"])
        values = self.manifest["parameters"]
        if path := shipped_notebooks().get(self.manifest["study"]):
            study = read_study(path)
            if values.keys() <= study.parameters.keys():
                return f"{run_command(study, values)}  # this run was made by hand"
        return f"# made by hand, with {assignments(values) or 'no parameters'}"

    def file(self, relative_path: str) -> Path:
        """A file that the manifest names. One outside the run's folder is never read."""
        path = self.folder / relative_path
        if not path.resolve().is_relative_to(self.folder.resolve()):
            raise WorkbenchError(f"its manifest names a file outside it: {relative_path}")
        if not path.is_file():
            raise WorkbenchError(f"{relative_path} is missing")
        return path


def records_folder() -> Path:
    """Of the runs of record, which only a clone has."""
    return shipped_folder("notebooks").parent / "results" / "reference"


def find_runs(root: Path) -> tuple[list[StoredRun], dict[Path, str]]:
    """The complete runs, each once, and why each other run folder was passed over."""
    runs: dict[tuple[str, str], StoredRun] = {}
    passed_over, visited = {}, set()

    def unreadable(error: OSError) -> None:
        passed_over[Path(error.filename)] = f"unreadable: {error.strerror}"

    for parent, folders, files in os.walk(root, onerror=unreadable, followlinks=True):
        folder = Path(parent)
        is_run = FILE_NAME in files or (NOTEBOOK_NAME in files and "tables" in folders)
        is_run = is_run or (folder / "tables" / "scorecard.csv").exists()
        is_new = folder.resolve() not in visited
        visited.add(folder.resolve())
        is_leaf = (is_run and (folder != root or "tables" in folders)) or not is_new
        folders[:] = [] if is_leaf else sorted(name for name in folders if not name.startswith("."))
        if is_run and is_new:
            try:
                run = checked_run(folder)
                runs.setdefault((run.manifest["study"], run.manifest["id"]), run)
            except WorkbenchError as error:
                passed_over[folder] = str(error)
    return list(runs.values()), passed_over


def checked_run(folder: Path) -> StoredRun:
    """The run, if it is complete and all that its manifest lists is whole."""
    try:
        run = StoredRun(folder, read_manifest(folder))
    except WorkbenchError as error:
        raise WorkbenchError(
            str(error).replace(f"{folder}{os.sep}", "").replace(str(folder), "it")
        ) from error
    status = run.manifest["status"]
    if status != "complete":
        cause = run.manifest.get("cause") or "it is still running, or was killed"
        raise WorkbenchError(f"{'unfinished' if status in ('running', 'finishing') else status}: {cause}")
    try:
        _check_files(run)
    except WorkbenchError as error:
        raise WorkbenchError(f"damaged: {error}") from error
    except (KeyError, TypeError, ValueError, AttributeError, OSError) as error:
        raise WorkbenchError(f"damaged: its manifest or a file cannot be read ({error!r})") from error
    return run


def _check_files(run: StoredRun) -> None:
    manifest = run.manifest
    machine_text(manifest["machine"])
    for name in (manifest["study"], manifest["id"], *manifest["tables"], *manifest["figures"]):
        checked_name("file", name)  # exports are named after them
    if "scorecard" not in manifest["tables"]:
        raise WorkbenchError("it has no scorecard")
    for entry in (
        entry for kind in ("tables", "samples", "files") for entry in manifest.get(kind, {}).values()
    ):
        if sha256_of(run.file(entry["file"])) != entry["sha256"]:
            raise WorkbenchError(f"{entry['file']} does not match its hash")
    for entry in manifest["figures"].values():
        for suffix, end in (("png", b"IEND"), ("pdf", b"%%EOF")):
            with run.file(entry[suffix]).open("rb") as file:
                file.seek(max(0, file.seek(0, os.SEEK_END) - 32))
                if end not in file.read():
                    raise WorkbenchError(f"{entry[suffix]} is cut short or is no {suffix.upper()} file")
            if (
                f"{suffix}_sha256" in entry
                and sha256_of(run.file(entry[suffix])) != entry[f"{suffix}_sha256"]
            ):
                raise WorkbenchError(f"{entry[suffix]} does not match its hash")
