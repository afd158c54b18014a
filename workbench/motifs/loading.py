"""`load_graph`: from the catalogue, the generator, a file or a DataFrame."""

import os
import re
from collections.abc import Hashable, Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from workbench.core import catalogue
from workbench.core.errors import WorkbenchError, unknown_name
from workbench.core.files import input_path
from workbench.motifs.edge_tables import Options, graph_from_file, graph_from_frame
from workbench.motifs.generator import generate
from workbench.motifs.graph import TemporalGraph

DEFAULT_GRAPH = "bursts-100000"
_GENERATED = re.compile(r"bursts-([1-9]\d*)")
_CATALOGUE_COLUMNS = {"bitcoin-otc": (0, 1, 3)}


def catalogue_graphs() -> list[str]:
    datasets = catalogue.catalogue().values()
    return [dataset.name for dataset in datasets if dataset.files[0].path.startswith("temporal/")]


def is_generated(name: str) -> bool:
    return _GENERATED.fullmatch(name.lower()) is not None


def load_graph(
    name_or_path_or_dataframe: str | Path | pd.DataFrame = DEFAULT_GRAPH,
    *,
    columns: Sequence[Hashable] | None = None,
    header: bool | None = None,
    time_unit: str | None = None,
    time_format: str | None = None,
    text_ids: bool = False,
) -> TemporalGraph:
    """Load a temporal graph: directed edges, each with a time.

    Rows may come in any order, and those with equal times keep theirs. docs/data.md lists the forms that a
    file, an id and a time may take.

    Args:
        name_or_path_or_dataframe: a name from `workbench data list`, `bursts-<edges>` for a generated
            graph, a delimited or Parquet file, or a DataFrame. A `Path` is always a file.
        columns: the source, the target and the time, by name or by position from 0. By default they are
            found by header, or are the only three.
        header: whether a file's first row names its columns; by default this is detected.
        time_unit: of times that are numbers, such as "ns". By default it is the unit that the header names,
            as `time_ms` does, or else seconds. It gives a window such as "1d" its meaning.
        time_format: a `strptime` format, for dates whose form is unusual or ambiguous.
        text_ids: accept ids that otherwise look like damage: `NA` among whole numbers, or `1.0` beside
            `1.00`.

    Returns:
        A `TemporalGraph`, with the edges in time order and self-loops set aside.

    Example:
        >>> import pandas as pd
        >>> from workbench import motifs
        >>> times = ["2024-01-31 09:00", "2024-01-31 09:20", "2024-01-31 10:30"]
        >>> edges = pd.DataFrame({"from": ["ann", "bob", "cy"], "to": ["bob", "cy", "ann"], "date": times})
        >>> graph = motifs.load_graph(edges)
        >>> graph
        TemporalGraph('DataFrame': 3 vertices, 3 edges)
        >>> motifs.count(graph, "01 12 20", "2h"), motifs.count(graph, "01 12 20", "1h")
        (1, 0)
    """
    source, options = name_or_path_or_dataframe, Options(columns, header, time_unit, time_format, text_ids)
    if isinstance(source, pd.DataFrame):
        return graph_from_frame(source, options)
    if not isinstance(source, str | os.PathLike):
        raise WorkbenchError(
            f"load_graph takes a name, a path or a DataFrame, not a {type(source).__name__}."
        )
    name, path = source.lower() if isinstance(source, str) else "", input_path(source)
    if name in catalogue_graphs():
        options = replace(options, columns=columns or _CATALOGUE_COLUMNS.get(name))
        return graph_from_file(catalogue.fetch(name)[0], name, options)
    if match := _GENERATED.fullmatch(name):
        return generate(int(match[1]))
    if re.fullmatch(r"[\w-]{1,100}", name) and not path.exists():
        raise unknown_name("graph or file", source, [*catalogue_graphs(), DEFAULT_GRAPH])
    return graph_from_file(path, path.name, options)
