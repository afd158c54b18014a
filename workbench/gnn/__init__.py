"""SENSEi: run each GNN layer in the matrix association that suits its graph and widths. See docs/gnn.md."""

from workbench.gnn import ir
from workbench.gnn.calibration import calibrate
from workbench.gnn.compositions import candidates
from workbench.gnn.loading import load_graph
from workbench.gnn.rewriting import explain, optimize

__all__ = ["calibrate", "candidates", "explain", "ir", "load_graph", "optimize"]
