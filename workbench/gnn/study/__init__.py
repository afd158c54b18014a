"""What the GNN notebook is made of: `time_*` measure, and `tables` and `figures` present."""

from workbench.gnn.study import figures, tables
from workbench.gnn.study.claims import scorecard
from workbench.gnn.study.explorer import explorer, plot_prediction
from workbench.gnn.study.grid_tables import paper_cells, paper_selectors, reassociation
from workbench.gnn.study.kernel_steps import kernel_shares, time_kernel_steps
from workbench.gnn.study.layer_speed import (
    time_dgl_layers,
    time_floors,
    time_layers,
    time_middling_widths,
    time_mini_batches,
)
from workbench.gnn.study.model_speed import accuracy, time_epochs, time_models
from workbench.gnn.study.own_model import load_model, race, time_own_model
from workbench.gnn.study.paper_grid import time_paper_grid
from workbench.gnn.study.peak_memory import peak_memory, traced_peak_memory
from workbench.gnn.study.selection_speed import time_compositions, time_overheads
from workbench.gnn.study.setup import prepare
from workbench.gnn.study.traced_speed import time_convolutions, time_traced_dgl_layers, time_traced_layers

__all__ = [
    "accuracy",
    "explorer",
    "figures",
    "kernel_shares",
    "load_model",
    "paper_cells",
    "paper_selectors",
    "peak_memory",
    "plot_prediction",
    "prepare",
    "race",
    "reassociation",
    "scorecard",
    "tables",
    "time_compositions",
    "time_convolutions",
    "time_dgl_layers",
    "time_epochs",
    "time_floors",
    "time_kernel_steps",
    "time_layers",
    "time_middling_widths",
    "time_mini_batches",
    "time_models",
    "time_overheads",
    "time_own_model",
    "time_paper_grid",
    "time_traced_dgl_layers",
    "time_traced_layers",
    "traced_peak_memory",
]
