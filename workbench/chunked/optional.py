"""The optional packages, imported on first use and with their telemetry off."""

import os
from importlib import import_module
from typing import Any

from workbench.core.errors import WorkbenchError


def require(module: str, extra: str = "chunked") -> Any:
    # ONNX Runtime reads this as it loads, and several of these packages load it.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        imported = import_module(module)
    except ImportError as error:
        raise WorkbenchError(
            f'Cannot import {module} ({error}). From the repository, run: pip install ".[{extra}]"'
        ) from error
    if module == "onnxruntime":
        imported.disable_telemetry_events()
    return imported
