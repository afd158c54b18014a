"""`load`: a problem from a folder, a file or the catalogue."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from workbench.core import catalogue
from workbench.core.errors import WorkbenchError, unknown_name
from workbench.core.files import input_path
from workbench.placement import plan
from workbench.placement.formats import hope, json_files, native, partitioning
from workbench.placement.problem import Problem


def load(path: str | Path | Mapping[str, Any], cpu_threads: int = 2) -> Problem:
    """Read a placement problem: operators with their costs on each device, and the tensors between them.

    To measure such a problem from a model, use `profile`.

    Args:
        path: a HOPE `<network>/<phone>` folder, a dnn-partitioning file, or our own JSON as a file or a dict
            (docs/placement.md describes it). A path that does not exist may name an entry of the catalogue,
            such as `hope/inception-v3/redmi` or
            `dnn-partitioning/throughput-inputs/LayerGraphs/bert24_inference.json`.
        cpu_threads: which of HOPE's CPU timings to take: 1, 2 or 4.

    Returns:
        The `Problem`, with its times in milliseconds.

    Example:
        >>> from workbench import placement
        >>> problem = placement.load({
        ...     "devices": [{"name": "cpu"}, {"name": "gpu", "link_gb_per_s": 10}],
        ...     "operators": [
        ...         {"name": "decode", "cost_ms": {"cpu": 1, "gpu": None}},
        ...         {"name": "conv", "cost_ms": {"cpu": 8, "gpu": 2}},
        ...     ],
        ...     "tensors": [{"from": "decode", "to": "conv", "bytes": 1e7}],
        ... })
        >>> placement.solve(problem, "heft").device_of
        {'decode': 'cpu', 'conv': 'gpu'}
    """
    if isinstance(path, Mapping):
        return _from_content(dict(path), Path("problem"))
    if not isinstance(path, str | os.PathLike):
        raise WorkbenchError(f"load takes a path, not a {type(path).__name__}. For a model, use profile.")
    path = input_path(path)
    if path.parts[:1] in (("hope",), ("dnn-partitioning",)) and not os.path.lexists(path):
        path = from_catalogue(path)
    if os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises on a name that is too long
        return hope.read_problem(path, cpu_threads)
    if path.suffix == ".onnx":
        raise WorkbenchError(f"{path} is a model, which has no costs yet; use profile.")
    content = json_files.read(path)
    with json_files.naming(path):
        return _from_content(content, path)


def from_catalogue(name: Path) -> Path:
    """Where the catalogue's file or phone folder of that name lies."""
    dataset = catalogue.dataset_named(name.parts[0])
    listed = [Path(file.path).relative_to("placement") for file in dataset.files]
    for i, file in enumerate(listed):
        if name == file or (name == file.parent and file.suffix == ".csv"):
            found = catalogue.fetch(dataset.name)[i]
            return found if name == file else found.parent
    problems = (f if f.suffix == ".json" else f.parent for f in listed if f.suffix != ".txt")
    raise unknown_name("problem", name.as_posix(), sorted({path.as_posix() for path in problems}))


def _from_content(content: Any, path: Path) -> Problem:
    if isinstance(content, dict) and content.get("format") == plan.FORMAT:
        raise WorkbenchError("This is a plan; read it with Plan.load.")
    if isinstance(content, dict) and "operators" not in content and {"nodes", "maxFPGAs"} & content.keys():
        objective = "makespan" if "latency-inputs" in path.absolute().parts else "throughput"
        return partitioning.read_problem(content, path.stem, objective)
    return native.read_problem(content, path.stem)
