"""Multi-GPU address translation: `trace` a PyTorch model, then `simulate` its TLBs and walks."""

from typing import TYPE_CHECKING

from workbench.core.exports import on_first_use

if TYPE_CHECKING:
    from workbench.translation.design import Design, Event
    from workbench.translation.engine.simulation import simulate
    from workbench.translation.engine.stats import Stats
    from workbench.translation.machine import Machine, Tlb
    from workbench.translation.tracing.applications import application
    from workbench.translation.tracing.classic import kernel_trace
    from workbench.translation.tracing.models import trace
    from workbench.translation.tracing.traces import Trace

__all__ = [
    "Design",
    "Event",
    "Machine",
    "Stats",
    "Tlb",
    "Trace",
    "application",
    "kernel_trace",
    "simulate",
    "trace",
]

# So that simulating a stored trace does not wait for torch.
__getattr__, __dir__ = on_first_use(
    __name__,
    {
        "Design": ".design",
        "Event": ".design",
        "Machine": ".machine",
        "Stats": ".engine.stats",
        "Tlb": ".machine",
        "Trace": ".tracing.traces",
        "application": ".tracing.applications",
        "kernel_trace": ".tracing.classic",
        "simulate": ".engine.simulation",
        "trace": ".tracing.models",
    },
)
