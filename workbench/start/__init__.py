"""What the start notebook is made of. It knows the studies by their notebooks, and imports none."""

from workbench.start.advice import advise, studies
from workbench.start.browsing import browser, past_runs, side_by_side
from workbench.start.figures import plot_side_by_side, plot_times

__all__ = ["advise", "browser", "past_runs", "plot_side_by_side", "plot_times", "side_by_side", "studies"]
