"""Multi-GPU execution. `trace` and `simulate` take a PyTorch model to its address-translation costs."""

from workbench.multigpu.machine import Machine, Tlb
from workbench.multigpu.tracing.classic import kernel_trace
from workbench.multigpu.tracing.models import trace
from workbench.multigpu.tracing.traces import Trace
from workbench.multigpu.translation.simulation import simulate
from workbench.multigpu.translation.stats import Stats

__all__ = ["Machine", "Stats", "Tlb", "Trace", "kernel_trace", "simulate", "trace"]
