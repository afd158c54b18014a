"""`load_graph`."""

import os
import re
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.io import read_planetoid_data
from torch_geometric.utils import to_undirected

from workbench.core import catalogue
from workbench.core.errors import WorkbenchError, unknown_name
from workbench.core.files import input_path
from workbench.gnn import generators
from workbench.gnn.graph_files import read_graph_file

_PLANETOID = ("cora", "citeseer", "pubmed")
_STORED_ONE_WAY = ("github", "tolokers")
_GENERATORS: dict[str, Callable[..., tuple[Tensor, int]]] = {
    "mycielski": generators.mycielski,
    "powerlaw": generators.power_law,
    "road": generators.road,
}
_GENERATED = re.compile(r"(mycielski|road)-([1-9]\d*)|(powerlaw)-([1-9]\d*)(?:-(\d+))?")
_EXAMPLES = ("mycielski-10", "powerlaw-10000-16", "road-10000")


def catalogue_graphs() -> list[str]:
    return [
        name for name, dataset in catalogue.catalogue().items() if dataset.files[0].path.startswith("graphs/")
    ]


def is_generated(name: str) -> bool:
    return _GENERATED.fullmatch(name.lower()) is not None


def load_graph(
    name_or_path: str | Path,
    *,
    undirected: bool = False,
    columns: Sequence[str | int] | None = None,
    header: bool | None = None,
    text_ids: bool = False,
    seed: int = 0,
) -> Data:
    """Load a graph from the catalogue, a generator or a file, as a PyG `Data`.

    An edge list's source, target and weight are found by their names in the header. Without a header they
    are the first, second and third columns. docs/data.md lists the forms that a file may take.

    Args:
        name_or_path: a name from `workbench data list`; `mycielski-<order>`, `powerlaw-<nodes>-<degree>` or
            `road-<nodes>` for a generated graph; or a delimited edge list or a Parquet, TNTP, Matrix Market
            or npz file. A `Path` is always a file.
        undirected: add each edge's reverse and merge repeated edges, averaging their weights.
        columns: an edge list's source, target and perhaps weight, by name or by position from 0.
        header: whether an edge list's first row names its columns; by default this is detected.
        text_ids: accept ids that otherwise look like damage: words among whole numbers, or fractions such
            as `1.10`.
        seed: for the generators.

    Returns:
        A `Data` with `edge_index` (int64, `[2, edges]`) and `num_nodes`, and with `edge_weight` (float32,
        `[edges]`), `x` and `y` where the source has them. An edge list's nodes are numbered in the sorted
        order of their ids. `node_ids` keeps those ids, as an int64 tensor or as a list of text.

    Example:
        >>> from pathlib import Path
        >>> from workbench import gnn
        >>> _ = Path("roads.csv").write_text("from,to,weight\\nRome,Milan,5.5\\nMilan,Turin,1.5\\n")
        >>> graph = gnn.load_graph("roads.csv")
        >>> graph.node_ids, graph.edge_index.tolist(), graph.edge_weight.tolist()
        (['Milan', 'Rome', 'Turin'], [[1, 0], [0, 2]], [5.5, 1.5])
        >>> gnn.load_graph("mycielski-4").num_nodes
        11
    """
    if not isinstance(name_or_path, str | os.PathLike):
        raise WorkbenchError(f"load_graph takes a name or a path, not a {type(name_or_path).__name__}.")
    name, path = name_or_path.lower() if isinstance(name_or_path, str) else "", input_path(name_or_path)
    if name in catalogue_graphs():
        graph = _from_catalogue(name)
    elif match := _GENERATED.fullmatch(name):
        family, *sizes = filter(None, match.groups())
        edge_index, nodes = _GENERATORS[family](*map(int, sizes), seed=seed)
        graph = Data(edge_index=edge_index, num_nodes=nodes)
    elif re.fullmatch(r"[\w-]{1,100}", name) and not path.exists():
        raise unknown_name("graph or file", name_or_path, [*catalogue_graphs(), *_EXAMPLES])
    else:
        graph = read_graph_file(path, header, columns, text_ids)
    return _made_undirected(graph) if undirected or name in _STORED_ONE_WAY else graph


def _from_catalogue(name: str) -> Data:
    paths = catalogue.fetch(name)
    if name not in _PLANETOID:
        return read_graph_file(paths[0], None, None, False)
    if len({path.parent for path in paths}) > 1:
        raise WorkbenchError(
            f"Some of {name}'s files are in WORKBENCH_DATA and some in the cache; put all in one."
        )
    with warnings.catch_warnings(action="ignore"):  # old pickles, whose hashes `fetch` has just checked
        return read_planetoid_data(str(paths[0].parent), name)


def _made_undirected(graph: Data) -> Data:
    graph.edge_index, weights = to_undirected(
        graph.edge_index, graph.edge_weight, graph.num_nodes, reduce="mean"
    )
    if weights is not None:
        graph.edge_weight = weights
    return graph
