"""Finding a Hugging Face model's files, on disk or on the hub."""

import json
import os
from pathlib import Path
from time import time
from typing import Any

from tqdm import tqdm

from workbench.chunked.optional import require
from workbench.core.errors import WorkbenchError

_ONNX_FILES = ("onnx/model.onnx", "model.onnx")
_SETTINGS = ["*.json", "*.txt", "*.model", "[0-9]_*/model.safetensors", "[0-9]_*/pytorch_model.bin"]
# In order of preference. Only the first kind that a repository has is downloaded.
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")


class ModelUnavailableError(WorkbenchError):
    """The model is neither on this machine nor to be had from the hub."""


class _Bar(tqdm):
    """Shows a download, and stays silent when the files are already here."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        options.pop("name", None)
        super().__init__(*arguments, **{**options, "delay": 1.0, "leave": False})

    def display(self, *arguments: Any, **options: Any) -> bool:
        # The hub renames its bars when it ends, which draws them whatever the delay.
        return bool(self.n and time() > self.start_t + self.delay and super().display(*arguments, **options))


def model_folder(name_or_folder: str | Path, with_weights: bool = False) -> Path:
    """Where a repository ships an ONNX graph, its PyTorch weights are fetched only `with_weights`."""
    if not isinstance(name_or_folder, str | os.PathLike):
        raise WorkbenchError(f"A model is a Hugging Face name or a folder, not {name_or_folder!r:.60}.")
    folder = Path(name_or_folder).expanduser()
    if name_or_folder and folder.is_dir():
        return folder.absolute()
    name = str(name_or_folder)
    if not isinstance(name_or_folder, str) or folder.exists() or name.startswith(("/", ".", "~")):
        raise WorkbenchError(f"{folder} is not a model's folder.")
    try:
        return _download(name, with_weights)
    except ModelUnavailableError as error:
        if "/" in name:
            raise
        try:  # sentence-transformers lets its own models go by their short names
            return _download(f"sentence-transformers/{name}", with_weights)
        except ModelUnavailableError:
            raise error from None


def _download(name: str, with_weights: bool) -> Path:
    hub = require("huggingface_hub")
    patterns = [*_SETTINGS, *(f"{file}*" for file in _ONNX_FILES)]
    for weights in ((), *([pattern] for pattern in _WEIGHTS)):
        try:
            folder = Path(hub.snapshot_download(name, allow_patterns=[*patterns, *weights], tqdm_class=_Bar))
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            raise ModelUnavailableError(
                f"{name!r} is not a folder, and Hugging Face did not provide it: {cause}"
            ) from error
        if weight_files(folder) or (shipped_onnx(folder) and not with_weights):
            break
    return folder


def shipped_onnx(folder: Path) -> Path | None:
    return next((folder / name for name in _ONNX_FILES if (folder / name).is_file()), None)


def weight_files(folder: Path) -> list[Path]:
    return next((files for pattern in _WEIGHTS if (files := sorted(folder.glob(pattern)))), [])


def read_json(path: Path, default: Any) -> Any:
    """The file's content, which must be of the default's type; the default where there is no such file."""
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        return default
    except (OSError, ValueError) as error:
        raise WorkbenchError(f"Cannot read {path}: {error}.") from error
    if not isinstance(content, type(default)):
        raise WorkbenchError(f"{path} should hold a JSON {type(default).__name__}.")
    return content
