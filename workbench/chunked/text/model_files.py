"""Finding a Hugging Face model's files, on disk or on the hub, and reading their settings."""

import json
import warnings
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

from workbench.chunked.cache import digest
from workbench.core.errors import WorkbenchError
from workbench.core.extras import how_to_install
from workbench.models import hub

_ONNX_FILES = ("onnx/model.onnx", "model.onnx")
_WEIGHTS = (hub.SAFETENSORS, "pytorch_model*.bin")  # in order of preference
_MODULE = "[0-9]*_*/"  # the folder of a module, such as 1_Pooling/
# Without one of these a model would still load, and give other results.
_NEEDED = [
    "modules.json",
    "config_sentence_transformers.json",
    *(
        folder + name
        for folder in ("", _MODULE)
        for name in (
            "config.json",
            "sentence_*config.json",
            "adapter_config.json",
            "tokenizer_config.json",
            "added_tokens.json",
            "chat_template.jinja",
            "additional_chat_templates/*",
        )
    ),
]


def model_folder(name_or_folder: str | Path, with_weights: bool = False) -> Path:
    """Where a repository ships an ONNX graph, its PyTorch weights are fetched only `with_weights`."""
    kinds = [*_WEIGHTS, *_ONNX_FILES] if with_weights else [*_ONNX_FILES, *_WEIGHTS]
    fetch = partial(
        hub.model_folder,
        weights=[*kinds, *(f"0_*/{kind}" for kind in _WEIGHTS)],
        needed=_NEEDED,
        optional="modules.json",  # transformers caches a model without it
        wanted=[
            f"{_MODULE}model.safetensors",
            f"{_MODULE}pytorch_model.bin",
            *(f"{file}*" for file in _ONNX_FILES),
        ],
    )
    try:
        return fetch(name_or_folder)
    except hub.ModelUnavailableError:
        # sentence-transformers lets its own models go by their short names.
        if "/" not in str(name_or_folder):
            with suppress(hub.ModelUnavailableError):
                return fetch(f"sentence-transformers/{name_or_folder}")
        raise


def shipped_onnx(folder: Path) -> Path | None:
    return next(iter(hub.weight_files(folder, _ONNX_FILES)), None)


def weight_files(folder: Path) -> list[Path]:
    return hub.weight_files(folder, _WEIGHTS)


def files_key(files: Iterable[Path], packages: list[str]) -> dict[str, str]:
    try:
        versions = {name: metadata.version(name) for name in packages}
    except metadata.PackageNotFoundError as error:
        raise WorkbenchError(f"{error}. {how_to_install('chunked')}") from error
    try:
        return {**versions, **{path.name: digest(path) for path in files}}
    except OSError as error:
        raise WorkbenchError(f"Cannot read {error.filename}: {error.strerror}.") from error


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


def required_json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise WorkbenchError(f"The model lacks {path}.")
    return read_json(path, {})


def check_settings(
    where: object,
    settings: Mapping[str, Any],
    known: Collection[str],
    only: Mapping[str, tuple[Any, ...]] | None = None,
    is_fatal: bool = True,
) -> None:
    """Any value of a `known` setting is followed, and `only` these values of some others.

    An unknown setting is not fatal where sentence-transformers ignores it too, but it is always named.
    """
    for name, value in settings.items():
        if only and name in only:
            if value not in only[name]:
                raise refusal(where, name, value)
        elif name not in known:
            if is_fatal:
                raise refusal(where, name, value)
            warnings.warn(f"{where} sets {name}, which is unknown and ignored.", stacklevel=2)


def refusal(where: object, name: str, value: Any) -> WorkbenchError:
    return WorkbenchError(f"{where} sets {name} to {value!r:.100}, which is not supported.")
