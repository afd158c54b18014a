"""Trying a mix of lengths by hand."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from workbench.chunked.job import Policy
from workbench.chunked.study.figures import timeline_figure
from workbench.chunked.study.models import Model
from workbench.chunked.study.strategies import AUTO, PADDED, PROPORTIONAL, STOCK_POLICIES, padded_feed
from workbench.core.rivals import attempt
from workbench.core.widgets import with_whole_labels

_TRIES = 3


def mix_timeline(model: Model, lengths: list[int], rivals: Mapping[str, Policy] | None = None) -> Figure:
    """Which sequence ran on which core when: padded, by two stock policies, and by the grid's `rivals`."""
    session, feeds = model.encoder.session, model.feeds(lengths)

    def best_trace(feeds: list[Any], policy: str | Policy) -> pd.DataFrame:
        traces = [session.trace(None, feeds, policy) for _ in range(_TRIES)]
        return min(traces, key=lambda trace: trace.end_ms.max())

    traces = {
        PADDED: best_trace([padded_feed(feeds)], "proportional"),
        **{name: best_trace(feeds, STOCK_POLICIES[name]) for name in (PROPORTIONAL, AUTO)},
    }
    for name, policy in (rivals or {}).items():
        if (trace := attempt(partial(best_trace, feeds, policy))[0]) is not None:
            traces[name] = trace
    waste = 1 - sum(lengths) / (len(lengths) * max(lengths))
    traces[PADDED] = traces[PADDED].assign(parts=[list(range(len(lengths)))], padding=waste)
    return timeline_figure(traces, lengths, session.cores)


def explore_mixes(model: Model, rivals: Mapping[str, Policy] | None = None) -> Any:
    """Sliders for a mix of long and short sequences, which is run and drawn as they are released."""
    import ipywidgets
    from IPython.display import display

    def slider(value: int, low: int, high: int) -> Any:
        return ipywidgets.IntSlider(min(value, high), low, high, continuous_update=False)

    def show(long_count: int, long_length: int, short_count: int, short_length: int) -> None:
        display(mix_timeline(model, [long_length] * long_count + [short_length] * short_count, rivals))

    widget = ipywidgets.interactive(
        show,
        long_count=slider(1, 1, 8),
        long_length=slider(256, 1, model.longest),
        short_count=slider(7, 0, 32),
        short_length=slider(16, 1, min(128, model.longest)),
    )
    with_whole_labels(widget.kwargs_widgets)
    return widget
