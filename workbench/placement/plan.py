"""A placement with its run order and its cost."""

from __future__ import annotations

import json
import math
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from workbench.core.checks import number, whole_number
from workbench.core.errors import WorkbenchError, unknown_name
from workbench.core.files import input_path, user_path, write_atomically
from workbench.placement.formats import json_files
from workbench.placement.problem import OBJECTIVES, Problem

FORMAT = "workbench-placement-plan"
_VERSION = 1


@dataclass(frozen=True, repr=False)
class Plan:
    """A device for each operator, the order to run them in, and what that costs.

    Get one from `solve`, `evaluate` or `Plan.load`. Of a plan that your own method returns, `solve` keeps
    `device_of` and `order`, and works out the rest.

    Attributes:
        device_of: the device's name, by operator name.
        order: all operators' names. Each device runs its own in this order.
        objective: what the cost counts: sequential, makespan or throughput.
        cost_ms: the simulator's cost, whichever method made the plan.
        bound_ms: no plan can cost less.
        contiguous: whether it is a pipeline of contiguous stages. If so, the bound is on those alone.
        method: the name of the method, or "given" from `evaluate`.
        search_s: the wall time of the search.
        samples: how many placements the method had scored; 0 if it does not sample.
        history: pairs of (samples so far, best cost in ms), one at each improvement.
        measured_ms: the placement's reward, where that was not the simulator's.
        problem: the problem that was solved. It is not saved.

    Example:
        >>> from workbench import placement
        >>> plan = placement.solve(placement.generate(operators=12), "heft")
        >>> plan.order[0], plan.device_of[plan.order[0]], round(plan.cost_ms, 1)
        ('conv0', 'gpu', 12.2)
        >>> plan.save("plan.json")
        >>> placement.Plan.load("plan.json") == plan
        True
    """

    device_of: dict[str, str]
    order: tuple[str, ...]
    objective: str
    cost_ms: float
    bound_ms: float
    contiguous: bool = False
    method: str = "given"
    search_s: float = field(default=0.0, compare=False)
    samples: int = 0
    history: tuple[tuple[int, float], ...] = ()
    measured_ms: float | None = None
    problem: Problem | None = field(default=None, compare=False)

    @property
    def optimal(self) -> bool:
        """Whether the plan is proved to be the best."""
        return self.cost_ms <= self.bound_ms

    @property
    def gap(self) -> float:
        """The most by which the cost can exceed the optimum, as a share of it."""
        return 0.0 if self.optimal else self.cost_ms / self.bound_ms - 1 if self.bound_ms else math.inf

    def __repr__(self) -> str:
        proof = "optimal" if self.optimal else f"the optimum is at least {self.bound_ms:.5g}"
        proof += " for contiguous stages" * self.contiguous
        shares = ", ".join(f"{count} on {name}" for name, count in Counter(self.device_of.values()).items())
        return f"Plan({self.method}: {self.objective} {self.cost_ms:.5g} ms simulated, {proof}; {shares})"

    def save(self, path: str | Path) -> None:
        """Write the plan as JSON, by operator name."""
        content = {"format": FORMAT, "version": _VERSION, **{name: getattr(self, name) for name in _SAVED}}
        write_atomically(user_path(path), json.dumps(content, indent=1) + "\n")

    @staticmethod
    def load(path: str | Path) -> Plan:
        """Read what `save` wrote."""
        path = input_path(path)
        content = json_files.read(path)
        with json_files.naming(path):
            return _from_content(content)


_NEEDED = ("objective", "cost_ms", "bound_ms", "device_of")
_SAVED = ("method", "contiguous", "search_s", "samples", "measured_ms", *_NEEDED, "order", "history")


def _from_content(content: Any) -> Plan:
    json_files.check_format(content, FORMAT, _VERSION)
    json_files.record("The plan", content, _NEEDED, ("format", "version", *_SAVED))
    device_of = json_files.typed("device_of", content["device_of"], dict)
    for operator, device in device_of.items():
        json_files.typed(f"The device of {operator!r}", device, str)
    listed = json_files.typed("order", content.get("order", list(device_of)), list)
    order = tuple(json_files.typed("An entry of order", name, str) for name in listed)
    counts = Counter(order)
    for name in (*device_of, *order):
        if counts[name] != 1 or name not in device_of:
            raise WorkbenchError(f"Operator {name!r} must stand once in order and once in device_of.")
    if content["objective"] not in OBJECTIVES:
        raise unknown_name("objective", content["objective"], OBJECTIVES)
    history = json_files.typed("history", content.get("history", []), list)
    if not all(isinstance(point, list) and len(point) == 2 for point in history):
        raise WorkbenchError("history must hold pairs of samples and milliseconds.")
    measured_ms = content.get("measured_ms")
    return Plan(
        device_of=device_of,
        order=order,
        objective=content["objective"],
        cost_ms=number("cost_ms", content["cost_ms"]),
        bound_ms=number("bound_ms", content["bound_ms"]),
        contiguous=json_files.typed("contiguous", content.get("contiguous", False), bool),
        method=json_files.typed("method", content.get("method", "given"), str),
        search_s=number("search_s", content.get("search_s", 0)),
        samples=whole_number("samples", content.get("samples", 0), 0),
        history=tuple((whole_number("history", n, 0), number("history", ms)) for n, ms in history),
        measured_ms=None if measured_ms is None else number("measured_ms", measured_ms),
    )
