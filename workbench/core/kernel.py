"""The IPython kernel that we may be running in, and the cells that it has run."""

import ast
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any


def ipython_shell() -> Any:
    """None outside IPython, which this never imports."""
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def executed_cells() -> list[str]:
    """In the order that they ran, the present one last."""
    shell = ipython_shell()
    return [] if shell is None else [source for source in shell.history_manager.input_hist_raw if source]


def latest_pass(cells: Sequence[str], first_start: int, own_start: int) -> list[str]:
    """The cells without the earlier passes of Run All.

    A kernel is not told of Run All. A new pass shows in that the notebook's opening cells all come again.

    Args:
        first_start, own_start: the places of the cells that started the kernel's first run, and this one.
    """
    known = [_identity(cell) for cell in cells[: own_start + 1]]
    opening = known[: max(first_start, 1)]
    for place in range(len(opening)):  # what ran once before them stays
        for again in range(own_start, first_start, -1):
            if known[again] == opening[place] and set(opening[place:]) <= set(known[again:]):
                return [*cells[:place], *cells[again:]]
    return list(cells)


def _identity(cell: str) -> str | tuple[str, ...]:
    """A cell of parameters stays the same cell when its values are edited."""
    with suppress(SyntaxError, ValueError, TypeError):
        lines = ast.parse(cell).body
        assignments = [line for line in lines if isinstance(line, ast.Assign)]
        if len(assignments) == len(lines):
            return tuple({ast.unparse(line.targets[0]): ast.literal_eval(line.value) for line in assignments})
    return cell
