"""The optional packages, imported on first use and with their telemetry off."""

import os
from typing import Any

from workbench.core import extras


def require(module: str, extra: str = "chunked") -> Any:
    # ONNX Runtime reads this as it loads, and several of these packages load it.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    imported = extras.require(module, extra)
    if module == "onnxruntime":
        imported.disable_telemetry_events()
    return imported
