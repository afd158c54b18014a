"""Graphs from edge lists, Matrix Market and npz files."""

import io
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.io
import scipy.sparse
import torch
from torch_geometric.data import Data

from workbench.core import provenance
from workbench.core.delimited import DelimitedTable, column_key, is_number, read_delimited
from workbench.core.errors import WorkbenchError, unknown_name
from workbench.core.text_files import MAX_TEXT_BYTES, encoding_of, open_text
from workbench.gnn.pattern import MOST_ENTRIES


def _spellings(*stems: str) -> set[str]:
    return {
        start + stem + end for stem in stems for start in ("", "node") for end in ("", "id", "node", "nodeid")
    }


_SOURCES = _spellings("source", "src", "from", "u", "start", "sender", "1") | {"id1", "row"}
_TARGETS = _spellings("target", "dst", "dest", "destination", "to", "v", "end", "receiver", "2") | {
    "id2",
    "col",
}
_SOURCES, _TARGETS = _SOURCES - {"1"}, _TARGETS - {"2"}
_WEIGHTS = {"weight", "weights", "edgeweight", "w", "value"}
_MISSING_IDS = ("", "NA", "N/A", "#N/A", "NaN", "nan", "NULL", "null", "None", "-")
_NPZ_NAMES = {"x": ("x", "node_features", "features"), "y": ("y", "node_labels", "labels", "target")}


def read_graph_file(
    path: Path, header: bool | None, columns: Sequence[str | int] | None, text_ids: bool
) -> Data:
    if zipfile.is_zipfile(path) or path.suffix.lower() == ".npz":
        return _read_npz(path)
    encoding = encoding_of(path)
    with open_text(path, encoding) as file:
        has_banner = file.read(200).lstrip().lower().startswith(("%%matrixmarket", "%matrixmarket"))
    if has_banner or ".mtx" in map(str.lower, path.suffixes):
        return _read_matrix_market(path, encoding)
    table = read_delimited(path, header=header, known_names=_SOURCES | _TARGETS | _named(columns))
    return _from_table(table, path, columns, text_ids)


def _named(columns: Sequence[str | int] | None) -> set[str]:
    return {column_key(column) for column in columns or () if isinstance(column, str)}


def _positions(table: DelimitedTable, path: Path, columns: Sequence[str | int] | None) -> list[int]:
    """The source's column, the target's and perhaps the weight's."""
    count = table.frame.shape[1]
    if columns is not None:
        if isinstance(columns, str) or len(columns) not in (2, 3):
            raise WorkbenchError(
                f"columns names the source, the target and perhaps the weight, not {columns!r}."
            )
        found = [table.find({column_key(c)}) if isinstance(c, str) else c for c in columns]
        for column, position in zip(columns, found, strict=True):
            if position not in range(count):
                raise unknown_name(f"column of {path}", column, table.names or map(str, range(count)))
        return [position for position in found if position is not None]
    source, target, weight = (table.find(keys) for keys in (_SOURCES, _TARGETS, _WEIGHTS))
    if source is None or target is None:
        if count > 3 or (count == 3 and table.names is not None and weight is None):
            raise WorkbenchError(
                f"{path} has {count} columns, and no header says which are the source and the target. "
                "Name them, as in columns=(0, 1), or columns=(0, 1, 2) with a weight."
            )
        others = [position for position in range(count) if position != weight]
        source, target = others[:2] if len(others) > 1 else (0, 1)
        weight = next((position for position in range(count) if position not in (source, target)), None)
    return [source, target] if weight is None else [source, target, weight]


def _from_table(
    table: DelimitedTable, path: Path, columns: Sequence[str | int] | None, text_ids: bool
) -> Data:
    source, target, *weight = _positions(table, path, columns)
    if not len(table.frame):
        raise WorkbenchError(f"{path} has a header and no edges.")
    ends = [table.frame[source], table.frame[target]]
    if not all(end.dtype.kind == "i" for end in ends):
        ends = [_id_texts(end) for end in ends]
    ids = pd.concat(ends, ignore_index=True)
    if ids.dtype.kind != "i":
        ids = _checked_text_ids(table, ids, text_ids)
    numbers, node_ids = pd.factorize(ids, sort=True)
    graph = Data(edge_index=torch.from_numpy(numbers.reshape(2, -1)), num_nodes=len(node_ids))
    graph.node_ids = (
        torch.tensor(node_ids.to_numpy()) if ids.dtype.kind == "i" else [str(i) for i in node_ids]
    )
    if weight:
        graph.edge_weight = _as_weights(table.numbers(weight[0]), path)
    return graph


def _id_texts(column: pd.Series) -> pd.Series:
    """As text, with 3.0 and 3e0, as `numpy.savetxt` writes them, the same node as 3."""
    if column.dtype.kind == "f" and (column % 1 == 0).all():
        column = column.astype("int64")
    return column.astype(str).str.replace(r"^(-?\d+)\.0+$", r"\1", regex=True)


def _checked_text_ids(table: DelimitedTable, ids: pd.Series, text_ids: bool) -> pd.Series:
    """Whole numbers become numbers. A stray word or fraction among them is likelier damage than a node."""
    whole = ids.str.fullmatch(r"0|-?[1-9][0-9]*").to_numpy(bool)
    if whole.all():
        exact = pd.Series(list(map(int, ids)), dtype=object)
        return exact.astype("int64") if max(abs(exact.min()), exact.max()) < 2**63 else exact
    suspect = (ids == "").to_numpy(bool)
    if not text_ids:
        digits = ids.str.fullmatch(r"-?[0-9]+").to_numpy(bool)
        if (
            digits.mean() > 0.5
            or (digits.any() and ids[~digits].isin(_MISSING_IDS).all())
            or (not digits.all() and ids.map(is_number).all())
        ):
            suspect = ~digits
    if suspect.any():
        rows = len(ids) // 2
        place = min(np.flatnonzero(suspect).tolist(), key=lambda place: place % rows)
        if ids[place] == "":
            raise table.error(place % rows, "an edge lacks its source or its target")
        raise table.error(
            place % rows, f"{ids[place]!r} is not a whole number; if it is a node, pass text_ids=True"
        )
    return ids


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


def _read_matrix_market(path: Path, encoding: str) -> Data:
    with open_text(path, encoding) as file:
        content = file.read().strip().encode() + b"\n"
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
