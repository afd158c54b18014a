"""The one progress bar, and quiet for the libraries that bring their own."""

import logging
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import lru_cache
from io import StringIO
from typing import Any, TypeVar

from tqdm import tqdm

from workbench.core.kernel import ipython_shell

T = TypeVar("T")
# Set by `workbench run`, which relays the kernel's standard error: "1" if that ends in a terminal, else "0".
TERMINAL_VARIABLE = "WORKBENCH_RELAYED_TO_TERMINAL"


class _CellLine:
    """A file for tqdm that rewrites one output of a cell. JupyterLab would paint standard error red."""

    encoding = "utf-8"

    def __init__(self) -> None:
        self._output: Any = None

    def write(self, text: str) -> None:
        from IPython.display import display

        content = {"text/plain": text.strip()} if text.strip() else {}
        if self._output is not None:
            self._output.update(content, raw=True)
        elif content:
            self._output = display(content, raw=True, display_id=True)

    def flush(self) -> None:
        pass


@lru_cache(maxsize=1)
def _line_of_cell(_execution_count: int) -> _CellLine:
    return _CellLine()


def bar_options(is_wanted: bool = True) -> dict[str, Any]:
    """For `tqdm`: a bar that shows after a second, to a person alone, and leaves nothing behind."""
    # Nested bars share one line: a notebook cannot move the cursor up.
    options = {"leave": False, "mininterval": 1.0, "delay": 1.0, "ncols": 80, "position": 0}
    shell, relayed = ipython_shell(), os.environ.get(TERMINAL_VARIABLE)
    if is_wanted and relayed is None and hasattr(shell, "kernel"):
        return options | {"file": _line_of_cell(shell.execution_count)}
    is_watched = relayed == "1" or (sys.stderr is not None and sys.stderr.isatty())
    return options if is_wanted and is_watched else options | {"disable": True}


def progress(items: Iterable[T], description: str) -> Iterable[T]:
    return tqdm(list(items), desc=description, **bar_options())


@contextmanager
def silence() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
            yield
    finally:
        logging.disable(before)
