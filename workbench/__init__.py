"""A workbench for making machine-learning workloads faster. Each study is a subpackage."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from workbench.core.errors import WorkbenchError

if TYPE_CHECKING:
    from workbench.core.recording import RunWriter, start_run
    from workbench.core.runs import Run, load_run
    from workbench.core.timing import compare

__version__ = "0.1.0"
__all__ = ["Run", "RunWriter", "WorkbenchError", "compare", "load_run", "start_run"]

# Loaded on first use, so that `workbench --help` does not wait for pandas.
_MODULE_OF = {
    "Run": "runs",
    "load_run": "runs",
    "RunWriter": "recording",
    "start_run": "recording",
    "compare": "timing",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'workbench' has no attribute {name!r}")
    return getattr(import_module(f"workbench.core.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
