"""Tables as CSV files that a spreadsheet opens safely and that load back with their types."""

import io
from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import Any

import pandas as pd

from workbench.core.errors import WorkbenchError
from workbench.core.files import sha256_of, write_atomically

# A spreadsheet runs text that starts like a formula, unless an apostrophe comes first.
_GUARDED_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")
_TYPE_OF_KIND = {"i": "int64", "u": "uint64", "f": "float64", "b": "bool"}
_NULLABLE = {"int64": "Int64", "uint64": "UInt64", "bool": "boolean"}


def with_labels_as_columns(frame: pd.DataFrame) -> pd.DataFrame:
    """A copy with one row of column names, and its index as the first columns unless that only counts rows.

    The index that filtering or sorting leaves behind is kept too: nothing tells it from sizes or node ids.
    """
    names = [_joined(name) for name in frame.columns]
    flat = frame.reset_index(drop=True).set_axis(pd.Index(names, dtype=None if names else object), axis=1)
    if _counts_rows(frame.index):
        return flat
    for level, given in reversed(list(enumerate(frame.index.names))):
        labels = pd.Series(frame.index.get_level_values(level))
        unnamed = "index" if frame.index.nlevels == 1 and "index" not in flat else f"level_{level}"
        name = unnamed if given is None else _joined(given)
        if name in flat and labels.equals(flat[name]):  # as after set_index(drop=False)
            continue
        while str(name) in map(str, flat.columns):
            name = f"{name}_index"
        flat.insert(0, name, labels)
    return flat


def _joined(name: Any) -> Any:
    return "_".join(str(part) for part in name if str(part)) if isinstance(name, tuple) else name


def _counts_rows(index: pd.Index) -> bool:
    """Whether it is unnamed and goes 0, 1, 2, ..., perhaps starting over as after `pd.concat`."""
    if any(name is not None for name in index.names):
        return False
    if len(index) == 0 or index.inferred_type != "integer" or index.hasnans:
        return len(index) == 0
    numbers = index.to_numpy()
    return bool(numbers[0] == 0 and ((numbers[1:] == 0) | (numbers[1:] == numbers[:-1] + 1)).all())


def _guard(value: Any) -> str:
    text = str(value.tolist() if getattr(value, "ndim", 0) else value)  # NumPy would leave out the middle
    return f"'{text}" if text.startswith(_GUARDED_STARTS) else text


def _stored(column: pd.Series) -> tuple[pd.Series, dict[str, Any]]:
    """A column's cells as they are written, and what is needed to read them back."""
    facts: dict[str, Any] = {"missing": bool(column.isna().any())}
    if isinstance(column.dtype, pd.CategoricalDtype):
        categories, codes = pd.Series(column.cat.categories), column.cat.codes.to_numpy()
        listed, kind = _stored(categories)
        if kind["type"] != "text":
            listed = listed.astype(object)
        facts.update(categories=listed.tolist(), ordered=bool(column.cat.ordered))
        return listed.reindex(codes).set_axis(column.index), {**kind, **facts}
    present = column.dropna()
    dtype = present.infer_objects().dtype if len(present) else column.dtype
    if dtype.kind in _TYPE_OF_KIND:
        return column, {"type": _TYPE_OF_KIND[dtype.kind], **facts}
    if dtype.kind in "mM" or isinstance(dtype, pd.PeriodDtype):
        facts["dtype"] = str(dtype)
    elif pd.api.types.infer_dtype(present) == "date":
        facts["dtype"] = "date"
    return column.astype(object).map(_guard, na_action="ignore"), {"type": "text", **facts}


def write_table(folder: Path, relative_path: str, frame: pd.DataFrame) -> dict[str, Any]:
    """Write `frame` and return its manifest entry."""
    content, columns = csv_of(frame, relative_path)
    write_atomically(folder / relative_path, content)
    return {"file": relative_path, "sha256": sha256_of(folder / relative_path), "columns": columns}


def csv_of(frame: pd.DataFrame, what: str) -> tuple[bytes, list[dict[str, Any]]]:
    """The file's content, and what is needed to read each column back."""
    names = [str(name) for name in frame.columns]
    if len(set(names)) < len(names) or not names:
        raise WorkbenchError(f"{what} needs columns with distinct names, not {names}.")
    cells, columns = {}, []
    for name, (_, column) in zip(names, frame.items(), strict=True):
        cells[_guard(name)], facts = _stored(column)
        columns.append({"name": name, **facts})
    # With CRLF as the line end, the writer also quotes text that holds a lone CR.
    text = pd.DataFrame(cells).to_csv(index=False, lineterminator="\r\n")
    return text.encode(errors="backslashreplace"), columns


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
        values = _restored(frame[column["name"]], column)
        if "categories" in column:
            categories = _restored(pd.Series(column["categories"], dtype=_dtype(column)), column)
            values = values.astype(pd.CategoricalDtype(categories.drop_duplicates(), column["ordered"]))
        frame[column["name"]] = values
    return frame


def _restored(cells: pd.Series, column: dict[str, Any]) -> pd.Series:
    if column["type"] != "text":
        return cells.astype("float64") if column["type"] == "float64" else cells
    texts, dtype = cells.str.removeprefix("'"), column.get("dtype")
    with suppress(TypeError, ValueError, KeyError, OverflowError):  # such as a time zone that is unknown here
        if dtype == "date":
            return texts.map(date.fromisoformat, na_action="ignore")
        if dtype and dtype.startswith("datetime64[") and "," in dtype:
            return pd.to_datetime(texts, format="ISO8601", utc=True).astype(dtype)
        if dtype:
            return texts.astype(object).astype(dtype)
    return texts


def _dtype(column: dict[str, Any]) -> Any:
    if column["type"] == "text":
        return str
    if column["type"] == "float64":
        return object  # the parser of older pandas can be off in the last digit
    return _NULLABLE[column["type"]] if column["missing"] else column["type"]
