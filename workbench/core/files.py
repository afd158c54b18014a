"""Where our files live, and how they are hashed and written."""

import hashlib
import os
import secrets
from pathlib import Path

import platformdirs

from workbench.core.errors import WorkbenchError

PACKAGE_FOLDER = Path(__file__).resolve().parents[1]


def file_path(path: str | os.PathLike[str]) -> Path:
    """As `user_path`, for what must not be a folder."""
    if os.path.isdir(checked := user_path(path)):  # noqa: PTH112 (Path's raises on a name too long)
        raise WorkbenchError(f"{checked} is a folder; name a file.")
    return checked


def shipped_folder(name: str) -> Path:
    """`notebooks` or `datasets`: inside an installed package, beside the package in a checkout."""
    inside = PACKAGE_FOLDER / name
    return inside if inside.is_dir() else PACKAGE_FOLDER.parent / name


def user_path(path: str | os.PathLike[str]) -> Path:
    """A path as a user typed it, with `~` expanded. `Path.expanduser` raises RuntimeError for `~results`."""
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise WorkbenchError(f"{path!r:.60} is not a path.")
    try:
        return Path(path).expanduser()
    except RuntimeError:
        first = Path(path).parts[0]
        if os.path.lexists(first):  # a name that starts with a tilde
            return Path(path)
        raise WorkbenchError(
            f"{path} does not exist, and {first} is no user's home folder. Did you mean ~/{str(path)[1:]}?"
        ) from None


def input_path(path: str | os.PathLike[str]) -> Path:
    """As `user_path`, for what is read.

    JupyterLab starts a kernel in `notebooks/`, so a file that is not there may lie in the folder above.
    """
    given = user_path(path)
    if given.is_absolute() or Path.cwd().name != "notebooks" or os.path.lexists(given):
        return given
    return above if os.path.lexists(above := ".." / given) else given


def cache_folder() -> Path:
    """The user's cache of downloads and calibrations."""
    chosen = os.environ.get("WORKBENCH_CACHE")
    return user_path(chosen) if chosen else platformdirs.user_cache_path("mlsys-workbench")


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_atomically(path: Path, content: str | bytes) -> None:
    """Replace `path` so that a reader, or a crash, sees the old content or the new and nothing between."""
    partial = file_path(path).with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(content.encode() if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise WorkbenchError(f"Cannot write {path}: {error.strerror}.") from error
