"""What the start notebook is made of, and the only code that calls several studies."""

from typing import TYPE_CHECKING

from workbench.core.exports import on_first_use

if TYPE_CHECKING:
    from workbench.start.advice import advise, studies
    from workbench.start.browsing import browser, past_runs, side_by_side
    from workbench.start.figures import plot_side_by_side, plot_times

__all__ = ["advise", "browser", "past_runs", "plot_side_by_side", "plot_times", "side_by_side", "studies"]

# So that `workbench.load_optimized` does not wait for pandas.
__getattr__, __dir__ = on_first_use(
    __name__,
    {
        **dict.fromkeys(["advise", "studies"], ".advice"),
        **dict.fromkeys(["browser", "past_runs", "side_by_side"], ".browsing"),
        **dict.fromkeys(["plot_side_by_side", "plot_times"], ".figures"),
    },
)
