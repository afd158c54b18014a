"""Optional packages, and the command that installs them."""

import os
import shlex
import sys
from importlib import import_module, util
from typing import Any

from workbench.core.errors import WorkbenchError
from workbench.core.files import PACKAGE_FOLDER


def require(module: str, extra: str) -> Any:
    """Import `module`, which the extra of that name installs, with the runtimes' telemetry off."""
    os.environ.setdefault(
        "ORT_DISABLE_TELEMETRY", "1"
    )  # read as ONNX Runtime loads, as many packages make it
    if module == "openvino":  # importing it sends a usage event, unless its telemetry cannot be imported
        modules: dict[str, Any] = sys.modules
        modules.setdefault("openvino_telemetry", None)
    try:
        imported = import_module(module)
    except ImportError as error:
        raise WorkbenchError(f"Cannot import {module} ({error}). {how_to_install(extra)}") from error
    if module == "onnxruntime":
        imported.disable_telemetry_events()
    return imported


def how_to_install(extra: str) -> str:
    """A sentence that ends with a command for this very environment, good from any folder.

    The command lists the extra's packages: the project is on no index, and its source may be gone.
    """
    wanted = _requirements(extra)
    if not wanted:
        return f"The {extra} extra has nothing to install for this Python and system."
    pip = [sys.executable, "-m", "pip", "install"]
    installer = pip if util.find_spec("pip") else ["uv", "pip", "install", "--python", sys.executable]
    return f"To install the {extra} extra, run: {shlex.join([*installer, *wanted])}"


def _requirements(extra: str) -> list[str]:
    from importlib import metadata  # only an error waits for these

    from packaging.requirements import Requirement

    try:
        distribution = metadata.distribution("mlsys-workbench")
    except metadata.PackageNotFoundError:
        distribution = None
    if distribution is None or extra not in distribution.metadata.get_all("Provides-Extra", []):
        return ["--editable", f"{PACKAGE_FOLDER.parent}[{extra}]"]  # a checkout that is ahead of its install
    return [
        f"{requirement.name}{requirement.specifier}"
        for requirement in map(Requirement, distribution.requires or [])
        if requirement.marker and requirement.marker.evaluate({"extra": extra})
    ]
