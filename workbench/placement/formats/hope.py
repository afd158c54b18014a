"""HOPE's profiles (Xia et al. 2022): operator and transfer times measured on phones, in microseconds."""

import math
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from workbench.core import provenance
from workbench.core.delimited import read_delimited
from workbench.core.errors import WorkbenchError
from workbench.core.text_files import read_text
from workbench.core.user_tables import Table, column_key
from workbench.placement.formats.json_files import naming
from workbench.placement.problem import Operator, Problem, Tensor, assemble

_THREADS = (1, 2, 4)
# The columns of the operators' times in HOPE's order, and the names that a header may give them.
_COST_COLUMNS = (
    {"name", "operator", "op", "opname", "layer"},
    *({f"cpu{n}", f"cpu{n}t", f"cpu{n}thread", f"cpu{n}threads"} for n in _THREADS),
    {"gpu"},
)
_MS_IN = {"ns": 1e-6, "us": 1e-3, "\N{GREEK SMALL LETTER MU}s": 1e-3, "ms": 1.0, "s": 1e3, "sec": 1e3}
_FILLERS = {"time", "latency", "cost", "mean", "avg", *_MS_IN}
# Shapes hold commas and tensor lists semicolons, which would mislead the delimited reader.
_TENSORS = r"(none|(?:\d+(?:,\d+)*@\w++;?)+)"
_OPERATOR_ROW = re.compile(rf"(\S+)\s+{_TENSORS}\s+{_TENSORS}(?:\s.*)?")
_TIME = r"(-?\d+(?:[.,]\d*)?(?:[eE][+-]?\d+)?)"
_TRANSFER_ROW = re.compile(rf'"?(\d+(?:,\d+)*)(?:",|"?[\s;|])\s*"?{_TIME}"?(?:[\s;|]+|,)"?{_TIME}"?[\s;|,]*')

_TRANSFER_SIGN = r'^"?\d+,|\d[\s;|]+[\d.,]+$'
_COMMENT = re.compile(r"%|//|#(?!N/A|[A-Z/0]+[!?])")  # and not a spreadsheet's error value

Shape = tuple[int, ...]


def read_problem(folder: Path, cpu_threads: int) -> Problem:
    if cpu_threads not in _THREADS:
        raise WorkbenchError(f"HOPE measured 1, 2 and 4 CPU threads, not {cpu_threads!r}.")
    above = Path(os.path.abspath(folder)).parent  # noqa: PTH100 - a link to the folder is not followed
    network, phone = above.name, folder.absolute().name
    latency_path = _one_file([folder], "layerwise-latency.csv", f"{phone}-{network}-")
    costs_ms = _costs_ms(latency_path, 1 + _THREADS.index(cpu_threads))
    transfer_ms = _transfer_model(_one_file([folder], "data-trans.csv", f"{network}-{phone}-"))
    graph_path = _one_file([folder, above], "info.txt", f"{network}-", sign=r"\d@\w+;?\s")

    operators, producer_of, reads = [], dict[str, str](), []
    for _, (name, inputs, outputs) in _rows(graph_path, _OPERATOR_ROW, "name inputs outputs", "@"):
        if name not in costs_ms:
            raise WorkbenchError(f"{latency_path} has no cost for operator {name!r}.")
        made = re.findall(r"([\d,]+)@(\w+)", outputs)
        kind = re.sub(r"_\d+$", "", name.rpartition("/")[2])  # the files name no types
        operators.append(Operator(name, costs_ms[name], kind, _shape(made[0][0]) if made else ()))
        producer_of |= {key: name for _, key in made}
        reads += [(key, name) for key in re.findall(r"@(\w+)", inputs)]
    readers: dict[str, list[str]] = {operator.name: [] for operator in operators}
    for name in costs_ms:
        if name not in readers:
            raise WorkbenchError(f"{graph_path} lacks operator {name!r}, which {latency_path.name} has.")
    for key, name in reads:
        if key in producer_of:  # else it is the network's input
            readers[producer_of[key]].append(name)
    tensors = []
    for operator in operators:
        upload_ms, download_ms = transfer_ms(operator.shape)
        tensors.append(Tensor(operator.name, readers[operator.name], [0, download_ms], [0, upload_ms]))
    with naming(folder):
        title, memory_bytes = "/".join(folder.absolute().parts[-2:]), {"cpu": math.inf, "gpu": math.inf}
        return assemble(title, "makespan", memory_bytes, ["measured"] * 2, operators, tensors)


def _one_file(folders: list[Path], ending: str, usual_start: str, sign: str = "") -> Path:
    """The file that is named most as HOPE names it, so that a backup or a copy beside it does no harm."""

    def distance(path: Path) -> tuple[bool, bool, int, bool, bool]:
        start, _, suffix = path.name.lower().rpartition(ending)
        is_other = start != usual_start.lower()
        is_stray = bool(sign) and is_other and not _holds(path, sign)  # such as cpuinfo.txt
        is_backup = suffix not in ("", ".gz", ".bz2", ".xz")
        return is_stray, is_backup, folders.index(path.parent), is_other, bool(suffix)

    files = [path for folder in folders for path in folder.glob("[!.~]*") if ending in path.name.lower()]
    distances = {path: distance(path) for path in sorted(files) if path.is_file()}
    found = [path for path in distances if distances[path] == min(distances.values())]
    if len(found) != 1:
        phones = ", ".join(sorted({path.parent.name for path in folders[0].glob(f"*/*{ending}*")}))
        hint = f" Name one of its phones: {phones}." if phones else ""
        raise WorkbenchError(
            f"{folders[-1]} should hold one file named *{ending}, as in HOPE's <network>/<phone> "
            f"folders, and holds {' and '.join(path.name for path in found) or 'none'}.{hint}"
        )
    return found[0]


def _holds(path: Path, sign: str) -> bool:
    try:
        return re.search(sign, read_text(path)) is not None
    except WorkbenchError:
        return False


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z\d])(?=[A-Z])", " ", text).casefold())


def _per_ms(header: str) -> float:
    """How many of the unit that a header names make a millisecond."""
    return 1 / next((_MS_IN[word] for word in reversed(_words(header)) if word in _MS_IN), 1e-3)


def _cost_columns(table: Table, wanted: list[int]) -> list[int]:
    """By name where the header gives one. The other columns keep HOPE's order."""
    bare = ["".join(word for word in _words(name) if word not in _FILLERS) for name in table.names or []]
    found = [next((i for i, key in enumerate(bare) if key in keys), None) for keys in _COST_COLUMNS]
    if found[-1] is None and len(gpus := [i for i, key in enumerate(bare) if "gpu" in key]) == 1:
        found[-1] = gpus[0]
    spare = table.spare(found, found.count(None))
    if len(spare) >= found.count(None):
        found = [spare.pop(0) if position is None else position for position in found]
    positions = [position for i in wanted if (position := found[i]) is not None]
    if len(positions) < len(wanted):
        raise WorkbenchError(f"{table.title} needs five columns: a name, three CPU times and a GPU time.")
    return positions


def _costs_ms(path: Path, cpu_column: int) -> dict[str, list[float]]:
    table = read_delimited(path, known_names=set().union(*_COST_COLUMNS))
    name_column, *columns = _cost_columns(table, [0, cpu_column, -1])
    names = table.text(name_column).tolist()
    for row in np.flatnonzero(table.frame[columns].eq("").any(axis=1))[:1]:
        raise table.error(int(row), f"operator {names[row]!r} lacks a cost")
    try:
        times = np.column_stack([table.numbers(column) for column in columns])
    except WorkbenchError as error:
        unreadable = table.frame[columns].astype(str).map(lambda s: not re.fullmatch(_TIME, s))
        culprits = [names[row] for row in np.flatnonzero(unreadable.any(axis=1))]
        raise WorkbenchError(f"{error} See operator {culprits[0]!r}." if culprits else str(error)) from None
    for row in np.flatnonzero(table.text(name_column).duplicated())[:1]:
        raise table.error(int(row), f"operator {names[row]!r} is listed twice")
    per_ms = [_per_ms("".join((table.names or [])[column : column + 1])) for column in columns]
    return dict(zip(names, (times / per_ms).tolist(), strict=True))


def _rows(path: Path, row: re.Pattern[str], layout: str, sign: str) -> Iterator[tuple[int, tuple[str, ...]]]:
    """Above the first row, a line without the `sign` of data is a title or a header."""
    started = False
    for number, line in enumerate(read_text(path).split("\n"), 1):
        text = line.strip().rstrip("\x1a")
        if not text.strip(",; \t") or _COMMENT.match(text):
            continue
        if match := row.fullmatch(text):
            started = True
            yield number, match.groups()
        elif started or re.search(sign, text):
            raise WorkbenchError(f"{path}, line {number}: expected `{layout}`, not {text!r:.80}.")
    if not started:
        raise WorkbenchError(f"{path} holds no row of `{layout}`.")
    provenance.note_file(path)


def _shape(text: str) -> Shape:
    return tuple(map(int, text.split(",")))


def _elements(shape: Shape) -> float:
    return math.prod(float(size) for size in shape if size)  # a zero marks an unused dimension


def _transfer_model(path: Path) -> Callable[[Shape], list[float]]:
    """Upload and download times. A shape that was not measured gets a least-squares line on its size."""
    measured_ms = {}
    text = read_text(path)
    directions = re.findall("cputogpu|gputocpu", column_key(text).replace("u2", "uto"))
    per_ms = _per_ms(" ".join(re.findall(r"(?im)^.*pu[\W_]*(?:to|2)[\W_]*[cg]pu.*$", text)[-1:]))
    order = -1 if directions[-2:] == ["gputocpu", "cputogpu"] else 1  # as a header may have it
    for number, (shape, *times) in _rows(path, _TRANSFER_ROW, "shape cpu_to_gpu gpu_to_cpu", _TRANSFER_SIGN):
        measured_ms[_shape(shape)] = [float(time.replace(",", ".")) / per_ms for time in times[::order]]
        if not all(0 <= time < math.inf for time in measured_ms[_shape(shape)]):
            raise WorkbenchError(
                f"{path}, line {number}: the transfer time of shape {shape} must be 0 or more."
            )
    sizes = np.array([[_elements(shape), 1] for shape in measured_ms])
    line = np.linalg.lstsq(sizes, np.array(list(measured_ms.values())), rcond=None)[0]
    return lambda shape: measured_ms.get(shape) or np.maximum([_elements(shape), 1] @ line, 0).tolist()
