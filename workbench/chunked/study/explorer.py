"""Trying a mix of lengths by hand."""

from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from workbench.chunked.study.figures import timeline_figure
from workbench.chunked.study.models import Model
from workbench.chunked.study.strategies import AUTO, PADDED, PROPORTIONAL, padded_feed

_TRIES = 3


def mix_timeline(model: Model, lengths: list[int]) -> Figure:
    """Run sequences of these lengths in three ways, and draw which ran on which core when."""
    session, feeds = model.encoder.session, model.feeds(lengths)
    jobs = {
        PADDED: ([padded_feed(feeds)], "proportional"),
        PROPORTIONAL: (feeds, "proportional"),
        AUTO: (feeds, "auto"),
    }
    rounds = [{name: session.trace(None, *job) for name, job in jobs.items()} for _ in range(_TRIES)]
    traces: dict[str, pd.DataFrame] = {
        name: min((each[name] for each in rounds), key=lambda trace: trace.end_ms.max()) for name in jobs
    }
    waste = 1 - sum(lengths) / (len(lengths) * max(lengths))
    traces[PADDED] = traces[PADDED].assign(parts=[list(range(len(lengths)))], padding=waste)
    return timeline_figure(traces, lengths, session.cores)


def explore_mixes(model: Model) -> Any:
    """Sliders for a mix of long and short sequences, which is run and drawn as they are released."""
    import ipywidgets
    from IPython.display import display

    def slider(value: int, low: int, high: int) -> Any:
        return ipywidgets.IntSlider(min(value, high), low, high, continuous_update=False)

    def show(long_count: int, long_length: int, short_count: int, short_length: int) -> None:
        display(mix_timeline(model, [long_length] * long_count + [short_length] * short_count))

    return ipywidgets.interactive(
        show,
        long_count=slider(1, 1, 8),
        long_length=slider(256, 1, model.longest),
        short_count=slider(7, 0, 32),
        short_length=slider(16, 1, min(128, model.longest)),
    )
