"""Sees what C libraries and other programs read and list below the working folder, by Linux's inotify."""

# ruff: noqa: PTH118
import ctypes
import os
import struct
import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress

_ACCESS = 0x1
_READ = _ACCESS | 0x10  # with IN_CLOSE_NOWRITE for a file that was mapped
_WRITTEN = 0x2 | 0x80 | 0x100  # IN_MODIFY, IN_MOVED_TO, IN_CREATE
_IS_FOLDER = 0x4000_0000
# People open these while a run goes on. The hook sees those that Python reads.
_DOCUMENTS = (".py", ".ipynb", ".md", ".tex", ".bib", ".log", ".out", ".html")
_EVENT = struct.Struct("iIII")
# The system allows a user as few as 8,192 watches, and a home folder may hold millions of files.
_MOST_FOLDERS = 2000
_MOST_NAMES = 100_000


class Watch:
    """inotify does not say who read a file, so an editor's reads count too. That can only cause a rerun."""

    def __init__(self, root: str, is_wanted: Callable[[str], bool]) -> None:
        self.read: set[str] = set()
        self.written_first: set[str] = set()
        self.folders: dict[int, str] = {}
        self.names_at_start: dict[str, list[str]] = {}  # by folder
        self.listed: set[str] = set()
        self._fd = -1
        if sys.platform == "linux":
            libc = ctypes.CDLL(None)
            self._fd = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
            waiting, names = deque([root]), 0
            while waiting and len(self.folders) < _MOST_FOLDERS:
                folder = waiting.popleft()
                number = libc.inotify_add_watch(self._fd, os.fsencode(folder), _READ | _WRITTEN)
                if number >= 0 and self.folders.setdefault(number, folder) == folder and names < _MOST_NAMES:
                    with suppress(OSError):
                        entries = list(os.scandir(folder))
                        names += len(entries)
                        self.names_at_start[folder] = [entry.name for entry in entries]
                        waiting += filter(is_wanted, (entry.path for entry in entries if entry.is_dir()))
                    self.collect()  # or the listing's own events would fill the queue
            self.listed.clear()

    def collect(self) -> None:
        """Take the events so far. The system drops those beyond 16,384, so call it often."""
        with suppress(OSError):
            events, start = os.read(self._fd, 2**21), 0
            while start < len(events):
                number, mask, _, length = _EVENT.unpack_from(events, start)
                start += _EVENT.size + length
                name = os.fsdecode(events[start - length : start].rstrip(b"\0"))
                if not name and mask & _ACCESS:
                    self.listed.add(self.folders[number])
                elif name and not name.startswith(".") and not mask & _IS_FOLDER:
                    path = os.path.join(self.folders[number], name)
                    if mask & _READ and not name.endswith(_DOCUMENTS):
                        self.read.add(path)
                    elif mask & _WRITTEN and path not in self.read:
                        self.written_first.add(path)

    def close(self) -> None:
        self.collect()
        with suppress(OSError):
            os.close(self._fd)
        self._fd = -1
