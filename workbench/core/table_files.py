"""Tables as CSV files that a spreadsheet opens safely and that load back with their types."""

import io
from pathlib import Path
from typing import Any

import pandas as pd

from workbench.core.errors import WorkbenchError
from workbench.core.files import sha256_of, write_atomically

# A spreadsheet runs text that starts like a formula, unless an apostrophe comes first.
_GUARDED_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")
_TYPE_OF_KIND = {"i": "int64", "u": "uint64", "f": "float64", "b": "bool"}
_NULLABLE = {"int64": "Int64", "uint64": "UInt64", "bool": "boolean", "float64": "float64"}


def _guard(value: Any) -> str:
    text = str(value)
    return f"'{text}" if text.startswith(_GUARDED_STARTS) else text


def _type_of(column: pd.Series) -> str:
    if column.dtype == object and len(column.dropna()):
        column = column.dropna().infer_objects()
    return _TYPE_OF_KIND.get(column.dtype.kind, "text")


def write_table(folder: Path, relative_path: str, frame: pd.DataFrame) -> dict[str, Any]:
    """Write `frame` and return its manifest entry."""
    names = [str(name) for name in frame.columns]
    if len(set(names)) < len(names) or not names:
        raise WorkbenchError(f"{relative_path} needs columns with distinct names, not {names}.")
    cells, columns = {}, []
    for name, (_, column) in zip(names, frame.items(), strict=True):
        columns.append({"name": name, "type": _type_of(column), "missing": bool(column.isna().any())})
        is_text = columns[-1]["type"] == "text"
        cells[_guard(name)] = column.astype(object).map(_guard, na_action="ignore") if is_text else column
    # With CRLF as the line end, the writer also quotes text that holds a lone CR.
    write_atomically(folder / relative_path, pd.DataFrame(cells).to_csv(index=False, lineterminator="\r\n"))
    return {"file": relative_path, "sha256": sha256_of(folder / relative_path), "columns": columns}


def read_table(folder: Path, entry: dict[str, Any]) -> pd.DataFrame:
    path = folder / entry["file"]
    if not path.resolve().is_relative_to(folder.resolve()):
        raise WorkbenchError(f"The manifest of {folder} names a file outside it: {entry['file']}.")
    try:
        if sha256_of(path) != entry["sha256"]:
            raise WorkbenchError(f"{path} is damaged or was edited: its hash is not the manifest's.")
        content = io.BytesIO(path.read_bytes())
    except OSError as error:
        raise WorkbenchError(f"Cannot read {path}: {error.strerror}.") from error
    columns = entry["columns"]
    frame = pd.read_csv(
        content,
        header=0,
        names=[column["name"] for column in columns],
        dtype={column["name"]: _dtype(column) for column in columns},
        keep_default_na=False,
        na_values={column["name"]: [""] for column in columns if column["missing"]},
        skip_blank_lines=False,
    )
    for column in columns:
        if column["type"] == "text":
            frame[column["name"]] = frame[column["name"]].str.removeprefix("'")
    return frame


def _dtype(column: dict[str, Any]) -> Any:
    if column["type"] == "text":
        return str
    return _NULLABLE[column["type"]] if column["missing"] else column["type"]
