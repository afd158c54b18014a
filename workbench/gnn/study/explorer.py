"""A widget that shows how the choice follows the graph and the widths."""

from functools import cache, partial
from typing import Any

from matplotlib.figure import Figure

from workbench.core.checks import one_of
from workbench.core.style import COLOUR_OF_KIND, GREY, new_figure, styled
from workbench.core.widgets import slider, under_controls
from workbench.gnn.compositions import Candidate, derived
from workbench.gnn.graph_features import GraphFeatures
from workbench.gnn.ir import leaves_of
from workbench.gnn.selection import plans_for, typical_problem
from workbench.gnn.study.setup import Setup
from workbench.gnn.study.tables import EXPRESSIONS


@cache
def _candidates(layer: str) -> tuple[Candidate, ...]:
    return tuple(derived(EXPRESSIONS[layer]))


@styled()
def plot_prediction(
    setup: Setup,
    layer: str = "GAT",
    nodes: int = 2**14,
    degree: int = 16,
    width_in: int = 32,
    width_out: int = 256,
    training: bool = False,
) -> Figure:
    """The cost model's times for each candidate, on a power-law graph of that size."""
    one_of("layer", layer, EXPRESSIONS)
    graph = GraphFeatures(
        nodes, nodes, nodes * degree, degree * nodes**0.5, degree_variation=2, distance=0.25
    )
    dense = {leaf.name for leaf in leaves_of(EXPRESSIONS[layer]) if leaf.kind in ("features", "weight")}
    problem = typical_problem(
        graph=graph,
        width_in=width_in,
        width_out=width_out,
        trained=frozenset(dense if training else ()),
    )
    plans, figure = plans_for(_candidates(layer), problem, setup.cost_model), new_figure(8, 2.4)
    axes, colours = figure.subplots(), [COLOUR_OF_KIND["simulated"], *[GREY] * (len(plans) - 1)]
    bars = axes.barh(
        [plan.candidate.name for plan in plans], [plan.predicted_ms for plan in plans], color=colours
    )
    axes.bar_label(bars, fmt="%.3g", padding=2)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set_xlabel("predicted time (ms): simulated by the cost model, not measured")
    mode = "training" if training else "inference"
    axes.set_title(f"{layer} {mode}, {nodes:,} nodes of degree {degree}, widths {width_in} to {width_out}")
    return figure


def explorer(setup: Setup) -> Any:
    """`plot_prediction` under sliders."""
    import ipywidgets

    def powers_of_two(exponents: range) -> list[int]:
        return [2**exponent for exponent in exponents]

    controls = [
        ipywidgets.Dropdown(options=list(EXPRESSIONS), value="GAT", description="layer"),
        slider("nodes", powers_of_two(range(9, 22)), 2**14),
        slider("degree", powers_of_two(range(10)), 16),
        slider("width in", powers_of_two(range(2, 12)), 32),
        slider("width out", powers_of_two(range(2, 12)), 256),
        ipywidgets.Checkbox(description="training"),
    ]
    return under_controls(partial(plot_prediction, setup), controls)
