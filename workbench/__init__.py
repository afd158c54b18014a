"""A workbench for making machine-learning workloads faster. Each study is a subpackage."""

from typing import TYPE_CHECKING

from workbench.core.errors import WorkbenchError
from workbench.core.exports import on_first_use

if TYPE_CHECKING:
    from workbench.core.recording import RunWriter, start_run
    from workbench.core.runs import Run, load_run
    from workbench.core.timing import compare
    from workbench.runner.report.sweeps import Sweep, load_sweep
    from workbench.start.optimizing.result import Optimized, load_optimized
    from workbench.start.optimizing.search import optimize

__version__ = "0.1.0"
__all__ = [
    "Optimized",
    "Run",
    "RunWriter",
    "Sweep",
    "WorkbenchError",
    "compare",
    "load_optimized",
    "load_run",
    "load_sweep",
    "optimize",
    "start_run",
]

# So that `workbench --help` does not wait for pandas.
__getattr__, __dir__ = on_first_use(
    __name__,
    {
        "Run": ".core.runs",
        "load_run": ".core.runs",
        "RunWriter": ".core.recording",
        "start_run": ".core.recording",
        "Sweep": ".runner.report.sweeps",
        "load_sweep": ".runner.report.sweeps",
        "compare": ".core.timing",
        "optimize": ".start.optimizing.search",
        "Optimized": ".start.optimizing.result",
        "load_optimized": ".start.optimizing.result",
    },
)
