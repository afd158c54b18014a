"""Hugging Face models: from a folder, the hub, or whatever the hub's cache holds of them."""

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from time import time
from typing import Any

from tqdm import tqdm

from workbench.core.catalogue import is_offline
from workbench.core.errors import WorkbenchError, first_line
from workbench.core.extras import require
from workbench.core.files import input_path
from workbench.core.progress import bar_options

SAFETENSORS = "model*.safetensors"
_SETTINGS = ("*.json", "*.txt", "*.model")
_LONGEST_WAIT_S = 300


class ModelUnavailableError(WorkbenchError):
    """The model is neither on this machine nor to be had from the hub."""


class _Bar(tqdm):
    """Shows a download, and stays silent when the files are already here."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        options.pop("name", None)
        super().__init__(*arguments, **options | bar_options())

    def display(self, *arguments: Any, **options: Any) -> bool:
        # The hub renames its bars when it ends, which draws them whatever the delay.
        is_due = not self.disable and self.n and time() > self.start_t + self.delay
        return bool(is_due and super().display(*arguments, **options))


def model_folder(
    name_or_folder: str | Path,
    weights: Sequence[str] = (SAFETENSORS,),
    *,
    needed: Sequence[str] = ("config.json",),
    wanted: Sequence[str] = (),
    optional: str = "",
) -> Path:
    """The folder of a model. A name is downloaded, unless `WORKBENCH_OFFLINE` forbids it.

    Args:
        weights: patterns in order of preference. Only the first kind that the repository has is downloaded.
        needed: patterns of files that decide the model's answers. Where the hub cannot be asked, a cached
            copy is refused if it is known to lack one. It may lack any other file.
        wanted: patterns to download beside these, the settings and the tokenizer.
        optional: a needed file that only some models have. If the cache cannot tell whether this one does,
            there is a warning.
    """
    if not isinstance(name_or_folder, str | os.PathLike):
        raise WorkbenchError(f"A model is a Hugging Face name or a folder, not {name_or_folder!r:.60}.")
    folder, name = input_path(name_or_folder), str(name_or_folder)
    if name_or_folder and folder.is_dir():
        return folder.absolute()
    if not isinstance(name_or_folder, str) or folder.exists() or name.startswith(("/", ".", "~")):
        raise WorkbenchError(f"{folder} is not a model's folder.")
    try:
        hub = require("huggingface_hub", "hub")
    except WorkbenchError as error:
        raise ModelUnavailableError(str(error)) from error
    cause = "WORKBENCH_OFFLINE forbids a download"
    if not is_offline():
        try:
            return _download(hub, name, weights, [*_SETTINGS, *needed, *wanted])
        except Exception as error:  # the client's network errors share no narrower base
            cause = f"Hugging Face did not provide it: {first_line(error)}"
    try:
        folder = Path(hub.snapshot_download(name, allow_patterns=list(needed), local_files_only=True))
    except Exception as error:
        raise ModelUnavailableError(
            f"{name!r} is not a folder, nor whole in the cache, and {cause}."
        ) from error
    if not weight_files(folder, weights):
        raise ModelUnavailableError(f"The cached copy of {name!r} has no weights, and {cause}.")
    is_listed = any(folder.parents[1].glob(f"trees/{folder.name}*"))  # only whole downloads keep a list
    if optional and not is_listed and hub.try_to_load_from_cache(name, optional) is None:
        warnings.warn(
            f"The cached copy of {name!r} has no {optional}, and {cause}. If the model has that file, its "
            "answers here are wrong. Load it once with the network to complete the copy.",
            stacklevel=2,
        )
    return folder


def _download(hub: Any, name: str, weights: Sequence[str], patterns: list[str]) -> Path:
    # A download would wait for a silent network without end.
    wait_s = require("huggingface_hub.constants", "hub").HF_HUB_ETAG_TIMEOUT
    hub.model_info(name, timeout=min(wait_s, _LONGEST_WAIT_S))
    for kind in weights:
        folder = Path(hub.snapshot_download(name, allow_patterns=[*patterns, kind], tqdm_class=_Bar))
        if weight_files(folder, [kind]):
            break
    return folder


def weight_files(folder: Path, kinds: Sequence[str]) -> list[Path]:
    """The files of the first pattern that matches any."""
    return next((files for pattern in kinds if (files := sorted(folder.glob(pattern)))), [])


@contextmanager
def quiet_transformers() -> Iterator[Any]:
    """transformers without its bars and reports, whose settings are put back afterwards."""
    transformers = require("transformers", "hub")
    logging = transformers.utils.logging
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield transformers
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
