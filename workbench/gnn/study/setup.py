"""What a run measures at each scale, and on which graphs."""

import os
import shutil
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn
from torch_geometric.data import Data
from torch_geometric.utils import remove_self_loops, to_undirected

from workbench.core.catalogue import DataUnavailableError
from workbench.core.checks import one_of, whole_number
from workbench.core.errors import WorkbenchError
from workbench.core.rivals import Rivals, WrongAnswerError, load_rivals
from workbench.core.timing import compare
from workbench.gnn.calibration import fit_cost_model
from workbench.gnn.cost_model import CostModel
from workbench.gnn.layers.base import Rewritten
from workbench.gnn.layers.engine import Policy
from workbench.gnn.loading import catalogue_graphs, is_generated, load_graph
from workbench.gnn.rewriting import optimize

# From a PyG layer to something that is called the same way and uses the same parameters.
Method = Callable[[nn.Module], Any]
OURS = "ours"
PYG_DEFAULT, PYG_PREPARED, PYG_CSR, DGL = "PyG default", "PyG prepared", "PyG CSR", "DGL"
COMPILED = "torch.compile"
TORCH_FIXED, TORCH_CHOSEN = "torch operators, DGL's association", "torch operators, chosen association"
SELECTORS = ("learned", "analytic", "smaller_width")
# With one machine and one system, choosing by either is one choice for all cells.
HINDSIGHT = {"widths only": ["widths"], "graph only": ["graph"], "hardware only": [], "system only": []}
_TAKEN = (
    *(OURS, PYG_DEFAULT, PYG_PREPARED, PYG_CSR, DGL, COMPILED, TORCH_FIXED, TORCH_CHOSEN),
    *(*SELECTORS, *HINDSIGHT, "smaller width", "optimal", "torch", "learned_worst"),
)
_MOST_SEED = 2**30  # torch keeps 32 bits of a seed, and a run takes several
REFERENCE_GRAPHS = ("cora", "pubmed", "github")
REFERENCE_WIDTHS = ((32, 32), (32, 256), (256, 256), (1024, 32))
LAYERS = ("GCN", "GAT", "GIN", "SGC", "SGC uncached", "TAGCN", "GraphSAGE")
PAPER_LAYERS = ("GCN", "GAT")
OWN_LAYERS = ("own: gated", "own: distance attention")
TRACED_LAYERS = (
    *("GATv2", "Transformer", "GAT edge features", "GAT pair", "GINE", "GraphConv", "LightGCN", "APPNP"),
    *("GCNII", "Cheb", "RGCN", "GraphSAGE max", "Hetero GATv2", *OWN_LAYERS),
)
MODES = ("inference", "training")
# With no data, a generated graph of about the same size stands in.
_STAND_INS = {
    "cora": "powerlaw-2708-4",
    "pubmed": "powerlaw-19717-5",
    "github": "powerlaw-37700-16",
}


@dataclass(frozen=True)
class Scale:
    grid: tuple[str, ...]  # graphs for every layer
    further: tuple[str, ...]  # graphs for GCN and GAT alone
    labelled: tuple[str, ...]  # graphs to train on
    widths: tuple[tuple[int, int], ...]
    full_layers: tuple[str, ...]  # the others are timed in inference only
    models: tuple[tuple[int, int], ...]  # hidden width and number of layers
    batch_seeds: tuple[int, ...]
    memory_graph: str
    calibration_s: float
    rounds: int | None
    budget_s: float
    sample_s: float
    epochs: int
    training_seeds: int
    traced_layers: tuple[str, ...] = ("GATv2", "own: gated")
    traced_width: int = 16
    memory_layers: tuple[str, ...] = ()  # each takes two fresh processes
    compiles: bool = False  # whether torch.compile is a rival, which takes seconds for each layer
    mid_graph: str = "powerlaw-300-6"
    mid_widths: tuple[tuple[int, int], ...] = ((16, 16),)
    convolutions: tuple[str, ...] | None = ("CuGraphSAGEConv", "LGConv", "WLConv")  # None is all
    convolution_graph: str = "powerlaw-300-6"
    paper_call_s: float = 0  # the paper's grid takes the sizes at which a call should last no longer
    paper_widths: tuple[int, ...] = (8, 64)
    paper_sizes: int = 1  # how many of each kind, from that one down

    @property
    def is_papers_grid(self) -> bool:
        return self.paper_widths == _SCALES["paper"].paper_widths


_SCALES = {
    "smoke": Scale(
        grid=("powerlaw-300-6",),
        further=("mycielski-6",),
        labelled=("powerlaw-300-6",),
        widths=((8, 16), (16, 8)),
        full_layers=PAPER_LAYERS,
        models=((8, 2), (8, 3)),
        batch_seeds=(16,),
        memory_graph="powerlaw-2000-10",
        calibration_s=0.3,
        rounds=2,
        budget_s=0,
        sample_s=0,
        epochs=10,
        training_seeds=1,
    ),
    "quick": Scale(
        grid=("cora", "pubmed"),
        further=(),
        labelled=("cora", "pubmed"),
        widths=((32, 32), (32, 128), (128, 128), (256, 32)),
        full_layers=PAPER_LAYERS,
        models=((32, 2), (32, 4), (256, 2)),
        batch_seeds=(256,),
        memory_graph="powerlaw-20000-52",
        calibration_s=8,
        rounds=6,
        budget_s=0,
        sample_s=0.004,
        epochs=60,
        training_seeds=1,
        traced_layers=("GATv2", "GINE", "APPNP", "GraphSAGE max", "own: gated"),
        traced_width=64,
        mid_graph="powerlaw-10000-16",
        memory_layers=("GATv2",),
        mid_widths=((128, 128),),
        convolutions=("ARMAConv", "CuGraphSAGEConv", "EdgeConv", "LGConv", "TransformerConv", "WLConv"),
        convolution_graph="powerlaw-3000-10",
        paper_call_s=0.03,
        paper_widths=(32, 256),
        paper_sizes=2,
    ),
    "paper": Scale(
        grid=REFERENCE_GRAPHS,
        further=("road-20000",),
        labelled=("cora", "pubmed"),
        widths=REFERENCE_WIDTHS,
        full_layers=LAYERS,
        models=((32, 2), (32, 3), (32, 4), (32, 8), (256, 2), (1024, 2)),
        batch_seeds=(32, 512),
        memory_graph="powerlaw-200000-52",
        calibration_s=60,
        rounds=None,
        budget_s=0.5,
        sample_s=0.004,
        epochs=200,
        training_seeds=3,
        traced_layers=TRACED_LAYERS,
        traced_width=64,
        memory_layers=("GATv2", "GINE"),
        compiles=True,
        mid_graph="powerlaw-10000-16",
        mid_widths=((64, 64), (128, 128), (384, 384), (64, 384), (384, 64)),
        convolutions=None,
        convolution_graph="powerlaw-3000-10",
        paper_call_s=1.5,
        paper_widths=(32, 256, 2048),
        paper_sizes=3,
    ),
}


@dataclass(frozen=True, eq=False)
class Graph:
    """Undirected, unweighted and without self-loops, as in the paper; only then do PyG and DGL agree."""

    name: str
    source: str  # real or generated
    data: Data
    note: str = ""

    @property
    def nodes(self) -> int:
        return self.data.num_nodes

    @property
    def edge_index(self) -> Tensor:
        return self.data.edge_index

    @property
    def labels(self) -> dict[str, str]:
        """The columns that name it in a table."""
        return {"graph": self.name, "input": self.source}


@dataclass(frozen=True)
class Setup:
    scale: Scale
    seed: int
    grid: list[Graph]
    further: list[Graph]
    labelled: list[Graph]
    cost_model: CostModel
    calibration: pd.DataFrame
    rivals: dict[str, Method] = field(default_factory=dict)

    @property
    def methods(self) -> dict[str, Method]:
        return {
            name: partial(self._apply, method) for name, method in {OURS: optimize, **self.rivals}.items()
        }

    def _apply(self, method: Method, layer: nn.Module) -> Any:
        """Whatever came from `gnn.optimize` gets this run's cost model."""
        fast = method(layer)
        if not callable(fast):
            raise WrongAnswerError(f"it returned a {type(fast).__name__}, not a module")
        for part in fast.modules() if isinstance(fast, nn.Module) else ():
            if isinstance(part, Rewritten):
                part._engine.policy = replace(part._engine.policy, cost_model=self.cost_model)
        return fast

    @property
    def training_seeds(self) -> range:
        """Runs with different seeds share none."""
        return range(self.seed * self.scale.training_seeds, (self.seed + 1) * self.scale.training_seeds)

    @property
    def compiles(self) -> bool:
        """Whether torch.compile is among the rivals. On a CPU it needs a C++ compiler."""
        return self.scale.compiles and bool(shutil.which(os.environ.get("CXX", "g++")))

    @property
    def policy(self) -> Policy:
        return Policy(cost_model=self.cost_model)

    def compare(self, functions: Mapping[str, Callable[[], Any]], **options: Any) -> pd.DataFrame:
        settings: dict[str, Any] = {
            "rounds": self.scale.rounds,
            "budget_s": self.scale.budget_s,
            "min_sample_s": self.scale.sample_s,
            "patience_s": 0.25,
        }
        return compare(functions, seed=self.seed, **settings | options)


def prepare(
    scale: str = "quick",
    seed: int = 0,
    graph: str = "",
    widths: list[list[int]] | None = None,
    rivals: Rivals = (),
) -> Setup:
    """Load the graphs and fit the cost models, in memory: a run neither reads nor writes your calibration.

    Args:
        scale: smoke, quick or paper.
        seed: for weights, features and generated graphs.
        graph: a graph of your own, which joins the others.
        widths: pairs of input and output widths, in place of the scale's.
        rivals: your own methods, as `file.py:name` or as functions; docs/gnn.md has the contract.
    """
    one_of("scale", scale, _SCALES)
    seed = whole_number("seed", seed, most=_MOST_SEED)
    if graph and not isinstance(graph, str | Path):
        raise WorkbenchError(
            f"graph must be a file, a catalogue name or a generator's name, not {graph!r:.60}."
        )
    graph, methods = str(graph or ""), load_rivals(rivals, _TAKEN)
    chosen = replace(_SCALES[scale], widths=_checked_widths(widths)) if widths else _SCALES[scale]
    own = [_load(graph, seed)] if graph and graph not in chosen.grid else []
    names = dict.fromkeys(chosen.grid + chosen.further + chosen.labelled)
    graphs = {name: _load(name, seed) if name == graph else _load_or_stand_in(name, seed) for name in names}
    torch.manual_seed(seed)
    return Setup(
        chosen,
        seed,
        [graphs[name] for name in chosen.grid] + own,
        [graphs[name] for name in chosen.further if name != graph],
        [graphs[name] for name in chosen.labelled],
        *fit_cost_model(chosen.calibration_s, seed),
        methods,
    )


def _checked_widths(widths: Any) -> tuple[tuple[int, int], ...]:
    def is_pair(pair: Any) -> bool:
        return (
            isinstance(pair, list | tuple) and len(pair) == 2 and all(type(w) is int and w > 0 for w in pair)
        )

    if not isinstance(widths, list | tuple) or not all(map(is_pair, widths)):
        raise WorkbenchError(
            f"widths takes pairs of positive whole numbers, like [[32, 256]], not {widths!r}."
        )
    return tuple(dict.fromkeys(map(tuple, widths)))


def _load(name: str, seed: int) -> Graph:
    data = load_graph(name, seed=seed)
    data.edge_index = to_undirected(remove_self_loops(data.edge_index)[0], num_nodes=data.num_nodes)
    if not data.num_edges:
        raise WorkbenchError(f"{name} has no edges between different nodes, so there is nothing to time.")
    is_file = not is_generated(name) and name.lower() not in catalogue_graphs()
    return Graph(
        Path(name).name if is_file else name.lower(), "generated" if is_generated(name) else "real", data
    )


def generated_graph(name: str, seed: int) -> Graph:
    return Graph(name, "generated", load_graph(name, seed=seed))


def _load_or_stand_in(name: str, seed: int) -> Graph:
    try:
        return _load(name, seed)
    except DataUnavailableError as error:
        print(f"Using the generated {_STAND_INS[name]}: {error}", file=sys.stderr)
        return replace(
            _load(_STAND_INS[name], seed), note=f"stands in for {name}; see `workbench data fetch`"
        )
