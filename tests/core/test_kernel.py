"""A run that is made by hand in a kernel, as in JupyterLab."""

import nbformat
import pytest
from nbclient import NotebookClient

from workbench.core.kernel import latest_pass


@pytest.mark.parametrize(
    ("history", "kept"),
    [
        ("n=1 start a end", "n=1 start a end"),
        ("n=1 start a end widget n=2 start a end", "n=2 start a end"),
        ("n=1 start fails n=1 start a end", "n=1 start a end"),
        ("n=1 start end n=2 start end n=3 added start end", "n=3 added start end"),
        ("start a end start a end", "start a end"),
        ("setup n=1 start end n=2 start end", "setup n=2 start end"),
        # With no new opening, the later run may rest on all that came before.
        ("n=1 start a end start b end", "n=1 start a end start b end"),
        ("n=1 setup start end n=2 start end", "n=1 setup start end n=2 start end"),
        ("x=load() start end x=x+1 start end", "x=load() start end x=x+1 start end"),
    ],
)
def test_earlier_passes_are_left_out(history, kept):
    cells = history.split()
    starts = [place for place, cell in enumerate(cells) if cell == "start"]
    assert latest_pass(cells, starts[0], starts[-1]) == kept.split()


def test_run_all_twice_and_then_the_last_cell_again(tmp_path):
    start = (
        f"import workbench\nrun = workbench.start_run('toy', {{'n': n}}, out={str(tmp_path)!r} + f'/{{n}}')"
    )
    end = "folder = run.finish(announce=True)"
    cells = [nbformat.v4.new_code_cell(text) for text in ("n = 1", start, end, "n = 2", start, end, end)]
    executed = NotebookClient(nbformat.v4.new_notebook(cells=cells)).execute().cells
    (saved,) = tmp_path.glob("2/toy/*/notebook.ipynb")
    assert [cell.source for cell in nbformat.read(saved, 4).cells] == ["n = 2", start, end]
    assert executed[-2].outputs[0].text == f"Saved as run {saved.parent.name}\n"
    assert executed[-1].outputs[0].text.startswith("Nothing more was saved")
