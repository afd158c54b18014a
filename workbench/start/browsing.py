"""Past runs: a list of them, and two side by side."""

import base64
import html
import os
from pathlib import Path
from typing import Any

import pandas as pd

from workbench.core.display import html_of
from workbench.core.errors import WorkbenchError
from workbench.core.files import input_path
from workbench.core.manifest import default_out, read_manifest
from workbench.core.table_files import read_table
from workbench.runner.comparing import outcomes_of, setting_of
from workbench.runner.finding import StoredRun, find_runs, records_folder


def past_runs(*folders: str | Path) -> pd.DataFrame:
    """The complete runs in `folders`, in `results` and among the runs of record, newest first.

    Args:
        *folders: further folders to search.

    Returns:
        A row a run: `study`, `id`, `scale`, the `command` that repeats it, and its `folder`.

    Example:
        >>> import workbench
        >>> from workbench import start
        >>> folders = [workbench.start_run("toy", {"seed": seed}, out="runs").finish() for seed in (0, 1)]
        >>> len(start.past_runs("runs").query("study == 'toy'"))
        2
    """
    given = [input_path(folder) for folder in folders if folder != ""]
    if absent := [folder for folder in given if not folder.is_dir()]:
        raise WorkbenchError(f"{absent[0]} is not a folder.")
    usual = [default_out().parent, records_folder()]
    runs = {
        (run.manifest["started"], run.manifest["id"]): run
        for folder in reversed([*given, *usual])
        if folder.is_dir()
        for run in find_runs(folder)[0]
    }
    rows = [
        (run.manifest["study"], run.manifest["id"], run.scale, run.command, os.path.relpath(run.folder))
        for _, run in sorted(runs.items(), reverse=True)
    ]
    return pd.DataFrame(rows, columns=["study", "id", "scale", "command", "folder"])


def stored_run(folder: str | Path) -> StoredRun:
    path = input_path(folder)
    return StoredRun(path, read_manifest(path))


def side_by_side(left: str | Path, right: str | Path) -> pd.DataFrame:
    """Two run folders' machines, parameters, sources and claims, marking where they differ.

    Args:
        left, right: the run folders.

    Returns:
        A row a fact, with the columns `left`, `right` and `differs`.

    Example:
        >>> import workbench
        >>> from workbench import start
        >>> folders = [workbench.start_run("toy", {"seed": seed}, out="runs").finish() for seed in (0, 1)]
        >>> start.side_by_side(*folders).loc["parameter seed"].tolist()
        ['0', '1', 'yes']
    """
    columns = {"left": _facts(left), "right": _facts(right)}
    table = pd.DataFrame(columns, index=list({**columns["left"], **columns["right"]})).fillna("")
    table["differs"] = ["yes" if differs else "" for differs in table.left != table.right]
    return table


def _facts(folder: str | Path) -> dict[str, str]:
    run = stored_run(folder)
    return {"run": f"{run.manifest['study']} {run.manifest['id']}"} | setting_of(run) | outcomes_of(run)


def browser(runs: pd.DataFrame) -> Any:
    """A widget that sets any two of `past_runs` side by side, a table or a figure at a time.

    Args:
        runs: a table from `past_runs`.

    Returns:
        The widget, which JupyterLab shows when it ends a cell.

    Example:
        >>> import workbench
        >>> from workbench import start
        >>> folders = [workbench.start_run("toy", {"seed": seed}, out="runs").finish() for seed in (0, 1)]
        >>> widget = start.browser(start.past_runs("runs"))
    """
    import ipywidgets

    if runs.empty:
        return ipywidgets.HTML("There are no complete runs yet.")
    options = [(f"{run.study} {run.id} {run.scale}", run.folder) for run in runs.itertuples()]
    # The newest run meets the next of its study, or else itself.
    alike = [place for place, study in enumerate(runs.study) if study == runs.study.iloc[0]]
    half, wide = ipywidgets.Layout(width="48%", margin="0 1%"), ipywidgets.Layout(width="95%")
    pickers = [
        ipywidgets.Dropdown(options=options, index=index, description=side, layout=wide)
        for side, index in (("left", 0), ("right", alike[:2][-1]))
    ]
    shown = ipywidgets.Dropdown(description="show")
    panes, differences = [ipywidgets.HTML(), ipywidgets.HTML()], ipywidgets.HTML()

    def draw(_change: Any = None) -> None:
        for picker, pane in zip(pickers, panes, strict=True):
            pane.value = _pane(picker.value, shown.value)

    def choose(_change: Any = None) -> None:
        try:
            manifests = [stored_run(picker.value).manifest for picker in pickers]
            facts = side_by_side(pickers[0].value, pickers[1].value)
        except WorkbenchError as error:  # a widget would swallow it
            differences.value = html.escape(str(error))
            return
        differing = facts[facts.differs == "yes"].drop(columns="differs")
        differences.value = f"<b>What differs</b>{_html(differing, index=True)}" if len(differing) else ""
        items = {
            f"{kind} {name}": None
            for manifest in manifests
            for kind in ("table", "figure")
            for name in manifest[f"{kind}s"]
        }
        chosen, shown.options = shown.value, list(items)
        shown.value = chosen if chosen in items else next(iter(items))
        draw()

    for picker in pickers:
        picker.observe(choose, "value")
    shown.observe(draw, "value")
    choose()
    sides = [ipywidgets.VBox(list(pair), layout=half) for pair in zip(pickers, panes, strict=True)]
    return ipywidgets.VBox([shown, ipywidgets.HBox(sides), differences])


def _pane(folder: str, item: str | None) -> str:
    kind, _, name = (item or "table ").partition(" ")
    try:
        run = stored_run(folder)
        entry = run.manifest[f"{kind}s"].get(name)
        if entry is None:
            return html.escape(f"This run has no {kind} {name}.")
        if kind == "table":
            return _html(read_table(run.folder, entry), index=False)
        picture = base64.b64encode(run.file(entry["png"]).read_bytes()).decode()
        return f'<img style="width: 100%" src="data:image/png;base64,{picture}">'
    except WorkbenchError as error:
        return html.escape(str(error))


def _html(table: pd.DataFrame, index: bool) -> str:
    cells = html_of(table, index)
    # The grid keeps a wide table within its pane, where it scrolls.
    style = "line-height: 1.3; padding: 0; display: grid; justify-content: start; overflow: auto"
    style += "; max-height: 30em" + "; grid-template-columns: max-content" * (not index)
    return f'<div class="jp-RenderedHTMLCommon" style="{style}">{cells}</div>'
