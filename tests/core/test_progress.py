import sys
import time

import nbformat
from nbclient import NotebookClient

from workbench.core.progress import progress

SLOW_LOOPS = """\
import time
from workbench.core.progress import progress
for _ in progress(range(1), "outer"):
    for _ in progress(range(2), "inner"):
        time.sleep(0.6)
"""


def test_nested_bars_keep_to_one_line_of_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    exec(SLOW_LOOPS, {})
    shown = capsys.readouterr().err
    assert "inner" in shown and "\n" not in shown and "\x1b" not in shown


def test_a_log_gets_no_bar(capsys):
    for _ in progress(range(2), "work"):
        time.sleep(0.6)
    assert capsys.readouterr().err == ""


def test_a_notebook_is_left_with_an_empty_output_and_nothing_red():
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(SLOW_LOOPS)])
    (output,) = NotebookClient(notebook).execute().cells[0].outputs
    assert (output.output_type, output.data) == ("display_data", {})
