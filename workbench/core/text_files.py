"""Opening a user's text file, whatever its compression and encoding."""

import bz2
import codecs
import gzip
import lzma
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from workbench.core.errors import WorkbenchError

MAX_TEXT_BYTES = 8 * 2**30
_BLOCK_BYTES = 2**22
_OPENERS: dict[bytes, Any] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ": lzma.open,
    **{b"BZh%d1AY" % level: bz2.open for level in range(1, 10)},
}
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


@contextmanager
def _opened(path: Path, mode: str, **options: Any) -> Iterator[IO[Any]]:
    try:
        if path.is_fifo() or path.is_char_device():  # it is read more than once
            raise WorkbenchError(f"{path} is a pipe or a device; save its text to a file first.")
        with path.open("rb") as file:
            start = file.read(8)
        if start.startswith(b"PK\x03\x04"):
            raise WorkbenchError(f"{path} is a zip archive or a spreadsheet; unpack it or save it as CSV.")
        opener = next((opener for magic, opener in _OPENERS.items() if start.startswith(magic)), open)
        with opener(path, mode, **options) as file:
            yield file
    except (OSError, EOFError, zlib.error, lzma.LZMAError, UnicodeError) as error:
        raise WorkbenchError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error


def encoding_of(path: Path) -> str:
    """Detect the encoding in one pass of bounded memory, which also enforces the size limit."""
    utf8, is_utf8, has_nul, size_bytes = codecs.getincrementaldecoder("utf-8")(), True, False, 0
    with _opened(path, "rb") as file:
        start = block = file.read(_BLOCK_BYTES)
        while block:
            size_bytes += len(block)
            if size_bytes > MAX_TEXT_BYTES:
                raise WorkbenchError(f"{path} holds over {MAX_TEXT_BYTES / 2**30:g} GiB of text, the limit.")
            has_nul = has_nul or b"\0" in block
            current, block = block, file.read(_BLOCK_BYTES)
            try:
                utf8.decode(current if is_utf8 else b"", final=not block)
            except UnicodeDecodeError:
                is_utf8 = False
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    if not has_nul:
        return "utf-8-sig" if is_utf8 else "cp1252"
    even_nuls, odd_nuls = start[:400:2].count(0), start[1:400:2].count(0)
    if min(even_nuls, odd_nuls) == 0 and max(even_nuls, odd_nuls) > len(start[:400]) / 4:
        return "utf-16-le" if odd_nuls else "utf-16-be"
    raise WorkbenchError(f"{path} is not a text file: it holds NUL bytes.")


def open_text(path: Path, encoding: str) -> Any:
    """A context manager for the decoded text, with every kind of line end read as a newline."""
    return _opened(path, "rt", encoding=encoding)
