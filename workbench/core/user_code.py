"""A notebook parameter that names the user's code, as `net.py:build`."""

import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from workbench.core import provenance
from workbench.core.errors import WorkbenchError, first_line, unknown_name
from workbench.core.files import input_path


def load_object(location: str, what: str) -> Any:
    """What `file.py:name` names. The file is run as it is now, and recorded in every open run."""
    file, _, name = location.rpartition(":")
    path = input_path(file)
    if not (path.is_file() and name.isidentifier()):
        raise WorkbenchError(
            f"{what} must be an existing file and a function in it, as net.py:build, not {location!r}."
        )
    provenance.note_file(path)
    defined = vars(_run(path.absolute()))
    if name not in defined:
        own = (
            key for key, value in defined.items() if getattr(value, "__module__", "") == defined["__name__"]
        )
        raise WorkbenchError(f"{path} defines no function {name}. {unknown_name('name', name, own)}")
    return defined[name]


def _run(path: Path) -> ModuleType:
    """As a module that can import its neighbours, and whose functions can be sent to other processes."""
    try:
        source = path.read_bytes()
    except OSError as error:
        raise WorkbenchError(f"Cannot read {path}: {error.strerror}.") from error
    name = f"_user_{provenance.hash_of(str(path))[:12]}"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    try:
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        del sys.modules[name]
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)
        ]
        where = f"{path}, line {lines[-1]}," if lines else path
        raise WorkbenchError(f"{where} raised {type(error).__name__}: {first_line(error)}") from error
    cloudpickle.register_pickle_by_value(module)
    return module


def call_builder(location: str) -> Any:
    """Run `file.py:function`, which takes no arguments, and record the file in every open run."""
    build = load_object(location, "model")
    if not callable(build):
        raise WorkbenchError(f"{location} is a {type(build).__name__}, not a function.")
    return build()


def load_model(location: str) -> tuple[Any, Any]:
    """The `torch.nn.Module` and the inputs that `file.py:function` returns."""
    from torch import nn

    match call_builder(location):
        case (nn.Module() as model, inputs):
            return model, inputs
    raise WorkbenchError(f"{location} must return a torch.nn.Module and its inputs.")
