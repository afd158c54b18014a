"""The one progress bar, and quiet for the libraries that bring their own."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from io import StringIO
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")


def progress(items: Iterable[T], description: str) -> Iterable[T]:
    """Iterate with a text bar, which reads the same in a terminal and in a notebook."""
    # Nested bars share one line: a notebook cannot move the cursor up, and would keep the blank lines.
    return tqdm(list(items), desc=description, leave=False, mininterval=1.0, delay=1.0, ncols=80, position=0)


@contextmanager
def silence() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
            yield
    finally:
        logging.disable(before)
