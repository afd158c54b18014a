"""Graphs from edge lists, TNTP, Parquet, Matrix Market and npz files."""

import io
import os
import re
import zipfile
import zlib
from collections.abc import Sequence, Sized
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.io
import scipy.sparse
import torch
from torch_geometric.data import Data

from workbench.core import provenance
from workbench.core.delimited import parse_delimited
from workbench.core.edge_columns import END_NAMES, find_ends, heed_comment, in_order, named_keys
from workbench.core.edge_lists import NOT_WHOLE, id_error, is_parquet, node_ids, read_parquet
from workbench.core.errors import WorkbenchError
from workbench.core.text_files import MAX_TEXT_BYTES, read_text
from workbench.core.user_tables import NUMBER, Table
from workbench.gnn.pattern import MOST_ENTRIES

_WEIGHTS = {"weight", "weights", "edgeweight"}
_VAGUE_WEIGHTS = {"w", "value"}
_DEFAULT_NAMES = (["v1", "v2", "v3"], ["x1", "x2", "x3"], ["0", "1", "2"])  # R's and pandas'
_NPZ_NAMES = {"x": ("x", "node_features", "features"), "y": ("y", "node_labels", "labels", "target")}
_NETWORKX_DATA = re.compile(r"[ \t,;|]\{(?:'weight': (?:np\.\w+\()?([^,{}()\n]+)\)?)?\}$", re.MULTILINE)


def read_graph_file(
    path: Path, header: bool | None, columns: Sequence[str | int] | None, text_ids: bool
) -> Data:
    if columns is not None and (
        isinstance(columns, str) or not isinstance(columns, Sized) or len(columns) not in (2, 3)
    ):
        raise WorkbenchError(f"columns names the source, the target and perhaps the weight, not {columns!r}.")
    columns = None if columns is None else list(columns)
    if is_parquet(path):
        return _from_table(read_parquet(path), path, columns, text_ids)
    if os.path.isfile(path) and (zipfile.is_zipfile(path) or path.suffix.lower() == ".npz"):  # noqa: PTH113
        return _read_npz(path)
    text = read_text(path)
    if re.match(r"\s*%%?matrixmarket", text, re.IGNORECASE) or ".mtx" in map(str.lower, path.suffixes):
        return _read_matrix_market(text, path)
    if is_tntp := "<END OF METADATA>" in text:
        text = _tntp_table(text)
    elif "{" in text[:1000]:
        text = _NETWORKX_DATA.sub(lambda match: f"{match[0][0]}{match[1]}" if match[1] else "", text)
    table = parse_delimited(text, path, header, END_NAMES | _WEIGHTS | named_keys(columns))
    if is_tntp and columns is None and None in find_ends(table) and len(spare := table.spare((), 2)) > 2:
        columns = spare[:2]  # the format puts the ends first
    return _from_table(table, path, columns, text_ids)


def _tntp_table(text: str) -> str:
    """A road network's links, on their own lines. Tags come first, ~ marks a comment and ; ends a row."""
    tags, _, links = text.partition("<END OF METADATA>")
    indent = "\t" if re.search(r"\n *\t *\d", links) else ""
    rows = [line.strip().rstrip("; \t") for line in links.split("\n")]
    comment = "#\t" if indent else "# "
    return "\n" * tags.count("\n") + "\n".join(
        comment + row[1:].strip() if row.startswith("~") else indent + row for row in rows
    )


def _positions(table: Table, path: Path) -> list[int]:
    """The source's column, the target's and perhaps the weight's. Position settles only what no name does."""
    heed_comment(table, _WEIGHTS)
    ends, weight = find_ends(table), table.find(_WEIGHTS)
    if weight is None and table.frame.shape[1] > 2:
        weight = table.find(_VAGUE_WEIGHTS - {table.keys[end] for end in ends if end is not None})
    if wanted := ends.count(None):
        spare = table.spare([*ends, weight], wanted)
        keys = [key for i, key in enumerate(table.keys) if i in spare]
        if len(spare) == 3 and (not table.keys or keys in _DEFAULT_NAMES):
            weight = spare.pop()
        if len(spare) != wanted:
            raise WorkbenchError(
                f"{path} has {table.frame.shape[1]} columns, and no header says which are the source and the "
                "target. Name them, as in columns=(0, 1), or columns=(0, 1, 2) with a weight."
            )
        spare = in_order(table, *spare) if wanted == 2 else spare
        ends = [spare.pop(0) if end is None else end for end in ends]
    return [position for position in (*ends, weight) if position is not None]


def _from_table(table: Table, path: Path, columns: Sequence[str | int] | None, text_ids: bool) -> Data:
    source, target, *weight = _positions(table, path) if columns is None else table.positions(columns)
    if not len(table.frame):
        raise WorkbenchError(f"{path} has a header and no edges.")
    places, ids = node_ids(table, (source, target), text_ids, sort=True)
    if ids.dtype.kind != "i" and not text_ids:
        _refuse_stray_words(table, places, ids)
    graph = Data(edge_index=torch.from_numpy(places.reshape(2, -1)), num_nodes=len(ids))
    graph.node_ids = torch.tensor(ids.to_numpy()) if ids.dtype.kind == "i" else ids.tolist()
    if weight:
        graph.edge_weight = _as_weights(table.numbers(weight[0]), path)
    return graph


def _refuse_stray_words(table: Table, places: np.ndarray, ids: pd.Index) -> None:
    """Among whole numbers, a word or a fraction is likelier damage than a node."""
    digits = np.asarray(ids.str.fullmatch(r"[+-]?[0-9]+"))
    if not digits.all() and (digits[places].mean() > 0.5 or ids.str.fullmatch(NUMBER).all()):
        raise id_error(table, places, ~digits, ids, NOT_WHOLE)


def _as_weights(values: np.ndarray, path: Path) -> torch.Tensor:
    if values.dtype.kind not in "fiub":
        raise WorkbenchError(f"{path} has {values.dtype} values; edge weights must be real numbers.")
    weights = torch.tensor(values.astype(np.float64)).float()
    if not weights.isfinite().all():
        culprit = values.flat[int((~weights.isfinite()).flatten().nonzero()[0])]
        raise WorkbenchError(f"{path} has the weight {culprit}, which float32 cannot hold.")
    return weights


def _require_square(shape: tuple[int, ...], path: Path) -> None:
    if len(shape) != 2 or shape[0] != shape[1]:
        raise WorkbenchError(f"{path} holds a matrix of shape {tuple(shape)}; an adjacency must be square.")
    if shape[0] > MOST_ENTRIES:
        raise WorkbenchError(f"{path} has {shape[0]:,} nodes; the limit is {MOST_ENTRIES:,}.")


def _from_matrix(matrix: scipy.sparse.coo_array, path: Path, weighted: bool) -> Data:
    """Entry (i, j) is an edge from i to j."""
    _require_square(matrix.shape, path)
    edge_index = torch.from_numpy(np.stack([matrix.row, matrix.col]).astype(np.int64))
    graph = Data(edge_index=edge_index, num_nodes=matrix.shape[0])
    if weighted:
        graph.edge_weight = _as_weights(matrix.data, path)
    return graph


def _read_matrix_market(text: str, path: Path) -> Data:
    content = text.strip().encode() + b"\n"
    if content.startswith(b"%M"):  # as Network Repository writes it
        content = b"%" + content
    try:
        *shape, entries, _, field, _ = scipy.io.mminfo(io.BytesIO(content))
        _require_square(tuple(shape), path)
        if entries > len(content):
            raise ValueError(f"it promises {entries:,} entries and is too short for them")
        matrix = scipy.sparse.coo_array(scipy.io.mmread(io.BytesIO(content)))
    except (ValueError, OverflowError) as error:
        raise WorkbenchError(
            f"{path} is not a valid Matrix Market file: {str(error).rstrip('.')}."
        ) from error
    provenance.note_file(path)
    return _from_matrix(matrix, path, weighted=field != "pattern")


def _read_npz(path: Path) -> Data:
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
        if not all(member.filename.endswith(".npy") for member in members):
            raise WorkbenchError(f"{path} is a zip archive or a spreadsheet; unpack it or save it as CSV.")
        if sum(member.file_size for member in members) > MAX_TEXT_BYTES:
            raise WorkbenchError(f"{path} unpacks to over {MAX_TEXT_BYTES / 2**30:g} GiB, the limit.")
        with np.load(path, allow_pickle=False) as arrays:
            graph = _from_arrays(arrays, path)
    except (
        OSError,
        EOFError,
        KeyError,
        TypeError,
        ValueError,
        MemoryError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise WorkbenchError(f"Cannot read {path} as npz: {error}.") from error
    provenance.note_file(path)
    return graph


def _from_arrays(arrays: np.lib.npyio.NpzFile, path: Path) -> Data:
    if "format" in arrays:
        matrix = scipy.sparse.load_npz(path)
        if hasattr(matrix, "check_format"):
            matrix.check_format(full_check=True)
        return _from_matrix(scipy.sparse.coo_array(matrix), path, weighted=True)
    if "edge_index" not in arrays and "edges" not in arrays:
        raise WorkbenchError(f"{path} has no edge_index, edges or SciPy matrix, only {', '.join(arrays)}.")
    edges = arrays["edge_index"] if "edge_index" in arrays else arrays["edges"].T
    if edges.ndim == 2 and len(edges) != 2:
        edges = edges.T
    if edges.ndim != 2 or len(edges) != 2 or edges.dtype.kind not in "iu":
        raise WorkbenchError(
            f"{path}: the edges must be pairs of integers, not {edges.dtype} of shape {edges.shape}."
        )
    graph = Data(edge_index=torch.from_numpy(np.ascontiguousarray(edges, np.int64)))
    for attribute, names in _NPZ_NAMES.items():
        if name := next((name for name in names if name in arrays), None):
            graph[attribute] = torch.tensor(arrays[name], dtype=torch.float32 if attribute == "x" else None)
    sizes = {len(graph[name]) for name in _NPZ_NAMES if name in graph}
    sizes |= {int(arrays["num_nodes"])} if "num_nodes" in arrays else set()
    if len(sizes) > 1:
        raise WorkbenchError(
            f"{path}: the features, labels and num_nodes disagree on the nodes: {sorted(sizes)}."
        )
    graph.num_nodes = nodes = sizes.pop() if sizes else int(edges.max()) + 1 if edges.size else 0
    _require_square((nodes, nodes), path)
    if edges.size and not 0 <= edges.min() <= edges.max() < nodes:
        raise WorkbenchError(
            f"{path}: edge indices run from {edges.min()} to {edges.max()}, out of range for {nodes} nodes."
        )
    if "edge_weight" in arrays:
        graph.edge_weight = _as_weights(arrays["edge_weight"], path)
        if graph.edge_weight.shape != (edges.shape[1],):
            raise WorkbenchError(
                f"{path}: edge_weight must hold one number for each of the {edges.shape[1]} edges."
            )
    return graph
