"""A plan as a picture: its graph, and its timeline."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from workbench.core.checks import of_type
from workbench.core.style import BLUE, GREEN, GREY, ORANGE, PURPLE, RED, SKY, new_figure, styled
from workbench.placement import Plan, Problem, simulation
from workbench.placement.names import as_arrays
from workbench.placement.solving import checked_objective

_COLOURS = (BLUE, ORANGE, GREEN, RED, PURPLE, SKY, GREY)
MARKERS = "osD^vPX"


def look_of(number: int) -> dict[str, Any]:
    return {"color": _COLOURS[number % len(_COLOURS)], "marker": MARKERS[number % len(MARKERS)]}


def _layout(problem: Problem) -> np.ndarray:
    """Depth from left to right; each operator stays in its parent's lane if that is free."""
    count = len(problem.operators)
    depth, lane, parents = np.zeros(count, int), np.zeros(count, int), [list[int]() for _ in range(count)]
    for parent, child in problem.edges.tolist():
        depth[child] = max(depth[child], depth[parent] + 1)
        parents[child].append(parent)
    taken: set[tuple[int, int]] = set()
    for v in range(count):
        lane[v] = wanted = lane[parents[v][0]] if len(parents[v]) == 1 else 0
        offset = 0
        while (depth[v], lane[v]) in taken:
            offset = -offset if offset > 0 else 1 - offset
            lane[v] = wanted + offset
        taken.add((depth[v], lane[v]))
    return np.column_stack([depth, lane])


def _check(problem: Problem, plan: Plan) -> None:
    checked_objective(problem, None)
    of_type("The plan", plan, Plan, "one from solve or evaluate")


def draw_graph(axes: Axes, problem: Problem, plan: Plan) -> None:
    """The operators coloured by device. Area is time, and dark edges are transfers."""
    of_type("axes", axes, Axes, "Matplotlib's Axes")
    _check(problem, plan)
    device, points = as_arrays(problem, plan.device_of, None)[0], _layout(problem)
    cost_ms = problem.cost_ms[np.arange(len(device)), device]
    crossing = device[problem.edges[:, 0]] != device[problem.edges[:, 1]]
    colours = np.where(crossing, "#333333", "#CCCCCC").tolist()
    axes.add_collection(LineCollection(list(points[problem.edges]), colors=colours, linewidths=0.6, zorder=1))
    sizes = (6 + 90 * cost_ms / max(cost_ms.max(), 1e-12)) * min(1, 200 / len(device))
    for d in np.unique(device):
        x, y = points[device == d].T
        axes.scatter(x, y, s=sizes[device == d], linewidths=0, label=problem.devices[d], **look_of(d))
    axes.axis("off")
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), ncols=1 + len(set(device)) // 8)


def draw_timeline(axes: Axes, problem: Problem, plan: Plan) -> None:
    """When each device is busy. For throughput its operators stand side by side, as in the steady state."""
    of_type("axes", axes, Axes, "Matplotlib's Axes")
    _check(problem, plan)
    device, order = as_arrays(problem, plan.device_of, plan.order)
    assert order is not None
    cost_ms = problem.cost_ms[np.arange(len(device)), device]
    if plan.objective == "makespan":
        finish_ms = simulation.finish_times_ms(problem, device, order)
    else:
        finish_ms = simulation.loads_ms(problem, device[None], order)[1][0]
    for d in range(len(problem.devices)):
        own = device == d
        ends_ms = np.cumsum(cost_ms[own]) if plan.objective == "throughput" else finish_ms[own]
        bars = list(zip(ends_ms - cost_ms[own], cost_ms[own], strict=True))
        axes.broken_barh(
            bars, (d - 0.35, 0.7), facecolors=look_of(d)["color"], edgecolors="white", linewidths=0.3
        )
    axes.set_yticks(range(len(problem.devices)), problem.devices)
    axes.set(
        ylim=(len(problem.devices) - 0.5, -0.5), xlim=(0, 1.01 * plan.cost_ms or 1), xlabel="ms, simulated"
    )


@styled()
def plot_plan(problem: Problem, plan: Plan, title: str = "") -> Figure:
    """The graph coloured by device, above its timeline. Area is time, and dark edges are transfers."""
    _check(problem, plan)
    lanes_in = 0.5 + 0.22 * len(problem.devices)
    figure = new_figure(9, 2.8 + lanes_in)
    above, below = figure.subplots(2, height_ratios=(2, lanes_in))
    draw_graph(above, problem, plan)
    draw_timeline(below, problem, plan)
    figure.suptitle(title or f"{problem.name}: {plan.objective} {plan.cost_ms:.4g} ms, by {plan.method}")
    return figure
