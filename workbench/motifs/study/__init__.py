"""What the motifs notebook is made of: experiments that return tables, and `figures` that draw them."""

from workbench.motifs.study import drawings, figures, tables
from workbench.motifs.study.ablations import ablate_constraints, ablate_trees
from workbench.motifs.study.accuracy import coverage, error_against_samples
from workbench.motifs.study.against_exact import against_exact
from workbench.motifs.study.claims import scorecard
from workbench.motifs.study.comparisons import at_paper_size, paper_grid, race, reach_one_percent
from workbench.motifs.study.explorer import explorer, plot_estimate
from workbench.motifs.study.growth import grow_edges, grow_window, largest_graph
from workbench.motifs.study.setup import prepare
from workbench.motifs.study.three_edges import three_edge_motifs

__all__ = [
    "ablate_constraints",
    "ablate_trees",
    "against_exact",
    "at_paper_size",
    "coverage",
    "drawings",
    "error_against_samples",
    "explorer",
    "figures",
    "grow_edges",
    "grow_window",
    "largest_graph",
    "paper_grid",
    "plot_estimate",
    "prepare",
    "race",
    "reach_one_percent",
    "scorecard",
    "tables",
    "three_edge_motifs",
]
