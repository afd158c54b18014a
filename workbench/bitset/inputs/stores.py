"""The files of a folder or an archive, read one at a time and never unpacked to disk."""

import lzma
import os
import tarfile
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from workbench.core import provenance
from workbench.core.errors import WorkbenchError
from workbench.core.files import input_path

MAX_FILE_BYTES = 256 * 2**20
_READ_ERRORS = (
    OSError,
    EOFError,
    KeyError,
    RuntimeError,
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
)


class Store:
    """`names` are paths inside it, sorted, without hidden files."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.path = input_path(location)
        if not os.fspath(location) or not self.path.exists():
            raise WorkbenchError(f"There is no folder or archive {os.fspath(location)!r}.")
        with self._reading(""):
            self._kind = self._find_kind()
            self._sizes = dict(self._listing())
        if self._kind != "folder":
            provenance.note_file(self.path)
        hidden = (".", "__MACOSX")
        self.names = sorted(n for n in self._sizes if not any(p.startswith(hidden) for p in n.split("/")))

    def title(self, name: str) -> str:
        """A file as an error names it."""
        return str(self.path / name) if self._kind == "folder" or not name else f"{name} in {self.path}"

    def read(self, names: Collection[str]) -> Iterator[tuple[str, bytes]]:
        """In any order: a compressed tar file can only be read from its start."""
        for name in names:
            if self._sizes[name] > MAX_FILE_BYTES:
                raise WorkbenchError(f"{self.title(name)} is over {MAX_FILE_BYTES >> 20} MiB, the limit.")
        if self._kind == "folder":
            for name in names:
                with self._reading(name):
                    yield name, (self.path / name).read_bytes()
        elif self._kind == "zip":
            with self._reading(""), zipfile.ZipFile(self.path) as archive:
                members = {_tidy(member.filename): member for member in archive.infolist()}
                for name in names:
                    with self._reading(name):
                        yield name, archive.read(members[name])
        else:
            wanted = set(names)
            with self._reading(""), tarfile.open(self.path) as tar:
                while wanted and (member := tar.next()):
                    if (name := _tidy(member.name)) in wanted and (file := tar.extractfile(member)):
                        wanted.remove(name)
                        yield name, file.read()

    def _find_kind(self) -> str:
        if self.path.is_dir():
            return "folder"
        if self.path.is_file() and tarfile.is_tarfile(self.path):
            return "tar"
        if self.path.is_file() and zipfile.is_zipfile(self.path):
            return "zip"
        raise WorkbenchError(f"{self.path} is neither a folder nor a whole zip or tar archive.")

    def _listing(self) -> Iterator[tuple[str, int]]:
        if self._kind == "folder":
            seen = set()
            for folder, children, files in os.walk(self.path, onerror=_raise, followlinks=True):
                seen.add(Path(folder).resolve())  # links may form a loop
                children[:] = [child for child in children if Path(folder, child).resolve() not in seen]
                for path in (Path(folder, file) for file in files):
                    if path.is_file() or not path.exists():  # a broken link is named when it is read
                        yield (
                            path.relative_to(self.path).as_posix(),
                            path.stat().st_size if path.exists() else 0,
                        )
        elif self._kind == "zip":
            with zipfile.ZipFile(self.path) as archive:
                yield from ((_tidy(m.filename), m.file_size) for m in archive.infolist() if not m.is_dir())
        else:
            with tarfile.open(self.path) as tar:
                yield from ((_tidy(m.name), m.size) for m in tar if m.isfile() or m.islnk() or m.issym())
                # tarfile takes a damaged header for the end, which should be a block of zeros.
                tar.fileobj.seek(tar.offset)
                if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                    raise tarfile.ReadError(f"it is damaged or cut short after {tar.getnames()[-1]}")

    @contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except _READ_ERRORS as error:
            cause = getattr(error, "strerror", None) or error
            raise WorkbenchError(f"Cannot read {self.title(name)}: {cause}.") from error


def _tidy(name: str) -> str:
    return PurePosixPath(name.replace("\\", "/")).as_posix()


def _raise(error: OSError) -> None:
    raise error
