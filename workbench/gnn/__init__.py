"""SENSEi: run each GNN layer in the matrix association that suits its graph and widths. See docs/gnn.md."""

from workbench.gnn import ir
from workbench.gnn.calibration import calibrate
from workbench.gnn.loading import load_graph
from workbench.gnn.own_expressions import candidates, layer
from workbench.gnn.rewriting import explain, optimize

__all__ = ["calibrate", "candidates", "explain", "ir", "layer", "load_graph", "optimize"]
