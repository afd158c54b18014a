"""What tables of edges share: Parquet files and node ids."""

import os
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd

from workbench.core import provenance, text_files
from workbench.core.errors import WorkbenchError, first_line
from workbench.core.extras import require
from workbench.core.user_tables import Table

NOT_WHOLE = "is not a whole number; if it is a node, pass text_ids=True"
_NO_ENTRY = ("", r"\N", "#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!")
_MISSING_IDS = ("NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "None", "-")
_WHOLE = r"0|-?[1-9][0-9]*"
_FLOAT = r"-?[0-9]+(\.[0-9]*)?([eE][+-]?[0-9]{1,2})?"


def is_parquet(path: Path) -> bool:
    with suppress(OSError):
        if path.suffix.lower() == ".parquet" and path.is_dir():
            return True
        if path.is_file():  # and no pipe, which would block
            with path.open("rb") as file:
                return file.read(5) in (b"PAR1\x15", b"PAR1\x19")
    return False


def read_parquet(path: Path) -> Table:
    """A file, or a folder of parts as Spark writes. An index that has a name is a column."""
    parquet, arrow = require("pyarrow.parquet", "parquet"), require("pyarrow", "parquet")
    try:
        list(os.walk(path))  # pyarrow lists a folder unseen, and a sweep must notice a new part
        dataset = parquet.ParquetDataset(path.absolute())
        groups = [
            part.metadata.row_group(i)
            for part in dataset.fragments
            for i in range(part.metadata.num_row_groups)
        ]
        size_bytes = sum(
            max(group.total_byte_size, 8 * group.num_rows * group.num_columns) for group in groups
        )
        if size_bytes > text_files.MAX_TEXT_BYTES:
            raise WorkbenchError(
                f"{path} unpacks to over {text_files.MAX_TEXT_BYTES / 2**30:g} GiB, the limit."
            )
        frame = dataset.read().to_pandas()
    except (OSError, ValueError, arrow.ArrowException) as error:
        raise WorkbenchError(f"Cannot read {path} as Parquet: {first_line(error)}") from error
    for file in dataset.files:
        provenance.note_file(Path(file))
    is_data = any(frame.index.names) or frame.index.dtype.kind in "mM"
    frame = frame.reset_index(drop=not is_data or frame.index.name in frame, allow_duplicates=True)
    return Table(frame, str(path), list(frame.columns))


def node_ids(table: Table, columns: Sequence[int], text_ids: bool, sort: bool) -> tuple[np.ndarray, pd.Index]:
    """Every source and then every target, as a place among the distinct ids; and those ids.

    Ids that are all whole numbers, in whatever notation, become integers. Others stay as they were written.
    """
    ends = [_end(table, column, role) for column, role in zip(columns, ("source", "target"), strict=True)]
    if all(end.dtype.kind == "i" for end in ends):
        return pd.factorize(pd.concat(ends, ignore_index=True).astype(np.int64), sort=sort)
    places, written = pd.factorize(pd.concat([end.astype(str) for end in ends], ignore_index=True))
    ids = _without_float_notation(table, places, written, text_ids)
    if not "".join(ids.tolist()).isascii():  # macOS writes an accent as a character of its own
        composed = ids.str.normalize("NFC")
        ids = ids.where(~composed.duplicated(keep=False), composed)
    is_missing = ids.isin(_MISSING_IDS)
    if not text_ids and 0 < is_missing.sum() < len(ids) and ids[~is_missing].str.fullmatch("-?[0-9]+").all():
        raise id_error(table, places, is_missing, ids, NOT_WHOLE)
    if ids.str.fullmatch(_WHOLE).all() and ids.str.len().max() < 100:
        ids = pd.Index(list(map(int, ids)), dtype=object)
        ids = ids.astype(np.int64) if max(map(abs, ids)) < 2**63 else ids
    merged, ids = pd.factorize(ids, sort=sort)
    return merged[places], ids.astype(str) if ids.dtype == object else ids


def id_error(
    table: Table, places: np.ndarray, is_bad: np.ndarray, ids: pd.Index, cause: str
) -> WorkbenchError:
    """About the first row that holds one of the ids marked in `is_bad`."""
    ends = places.reshape(2, -1).T.ravel()
    first = int(is_bad[ends].argmax())
    return table.error(first // 2, f"{ids[ends[first]]!r:.80} {cause}")


def _end(table: Table, column: int, role: str) -> pd.Series:
    ids = table.frame[column]
    if isinstance(ids.dtype, pd.CategoricalDtype) and not ids.hasnans:
        ids = ids.astype(ids.cat.categories.dtype)
    if ids.dtype == object and (nested := ids.map(pd.api.types.is_list_like)).any():
        raise table.error(int(nested.to_numpy().argmax()), f"the {role} is a list, not an id")
    require_filled(table, column, role)
    if ids.dtype == object and len(ids) and isinstance(ids.iloc[0], bytes):
        return ids.str.decode("utf-8", "backslashreplace")
    if ids.dtype.kind == "f":
        inexact = (ids.abs() >= (2**53 if ids.dtype.itemsize >= 8 else 2**24)).to_numpy(bool)
        if inexact.any():
            row = int(inexact.argmax())
            raise table.error(
                row, f"the id {ids.iloc[row]} is a float too large to be exact; use integers or text"
            )
        return table.text(column)
    return ids


def require_filled(table: Table, column: int, role: str) -> None:
    values = table.frame[column]
    missing = values.isna() if values.dtype.kind != "O" else values.isna() | values.isin(_NO_ENTRY)
    if missing.any():
        raise table.error(int(missing.to_numpy().argmax()), f"the {role} is missing")


def _without_float_notation(table: Table, places: np.ndarray, written: pd.Index, text_ids: bool) -> pd.Index:
    """7.0 and 7e+00 are the node 7, as pandas and R write it. Beside an id such as 7.1, they are not."""
    is_float = written.str.fullmatch(_FLOAT) & ~written.str.fullmatch(r"-?[0-9]+")
    if not written.str.fullmatch(_FLOAT).all():
        is_float &= written.str.fullmatch(rf"({_WHOLE})\.[0-9]+")  # among words, 1e5 is a word
    floats = list(written[is_float])
    values = list(map(Decimal, floats))
    if not floats or any(value != value.to_integral_value() for value in values):
        return written
    plain = np.array(written, object)
    plain[is_float] = [str(int(value)) for value in values]
    ids = pd.Index(plain, dtype=str)
    is_doubtful = np.zeros(len(ids), bool)
    # 1.0 beside 1.00, 1e3 beside 1000, and a long id that a spreadsheet has cut short
    is_doubtful[is_float] = ids[is_float].duplicated(keep=False)
    is_doubtful |= is_float & written.str.contains(r"^[^.]*[eE][0-9]") & ids.duplicated(keep=False)
    is_doubtful |= written.str.fullmatch(r"[0-9]\.[0-9]{5}[eE]\+(0[6-9]|[1-9][0-9])")
    is_doubtful |= written.str.fullmatch(r"[0-9](\.[0-9]{1,4})?E\+[1-9][0-9]")
    is_doubtful[is_float] |= np.array([abs(value) >= 2**53 for value in values])
    if is_doubtful.any() and not text_ids:
        cause = (
            "may be a name, or a number that was rewritten or rounded; if it is a name, pass text_ids=True"
        )
        raise id_error(table, places, is_doubtful, written, cause)
    return written if is_doubtful.any() else ids
