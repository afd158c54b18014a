"""The folder in which a faster model is kept: graphs, one example as arrays, and a JSON manifest."""

import hashlib
import json
import os
import secrets
import shutil
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from workbench.core.errors import WorkbenchError
from workbench.core.files import user_path
from workbench.core.machine import has_vnni, machine_facts
from workbench.models.layout import PLAIN_VALUE, Arrays, Layout, arrays_in, without_classes

FORMAT = 1
TORCH, ONNX_RUNTIME, OPENVINO, PLACEMENT = "torch", "ONNX Runtime", "OpenVINO", "placement"
GRAPH, PIECES = "graph", "pieces.json"  # the graph's folder, and in it the list of a placed model's files
CHOSEN = "chosen"
_MANIFEST, _SAMPLE = "optimized.json", "sample.npz"


class Recipe(NamedTuple):
    """A way to run a model."""

    backend: str
    precision: str = "float32"
    steps: tuple[str, ...] = ()
    folder: str = ""  # that holds its graph

    def __str__(self) -> str:
        return (
            "original" if self == ORIGINAL else ", ".join([f"{self.backend} {self.precision}", *self.steps])
        )


ORIGINAL = Recipe(TORCH)


class Saved(NamedTuple):
    recipe: Recipe
    layout: Layout
    rows: list[dict[str, Any]]  # of the candidates, of which one is `CHOSEN`
    inputs: Arrays  # of an example
    outputs: list[np.ndarray]
    cpu: list[Any]  # on which those were computed
    weights: str = ""  # a hash of the original module's


def this_cpu() -> list[Any]:
    facts = machine_facts()
    return [facts["cpu_model"] or facts["cpu"], facts["vector_isa"], facts["architecture"], has_vnni()]


def weights_hash(module: Any) -> str:
    digest = xxhash.xxh3_128()
    for array in arrays_in(module.state_dict()):
        digest.update(np.ascontiguousarray(array).tobytes())
    return digest.hexdigest()


def empty_place(folder: str | Path) -> Path:
    target = user_path(folder).absolute()
    if os.path.lexists(target) and not (target.is_dir() and not any(target.iterdir())):
        raise WorkbenchError(f"{target} exists. Name a new or empty folder, so that nothing is overwritten.")
    return target


def write_saved(saved: Saved, folder: str | Path, write_graph: Callable[[Path], Any]) -> Path:
    """Whole or not at all. `write_graph` makes the folder that it is given, if the recipe has one."""
    target = empty_place(folder)
    partial = target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")
    constants: dict[str, Any] = {
        name: value if isinstance(value, PLAIN_VALUE | None) else {}
        for name, value in saved.layout.constants.items()
    }
    output = without_classes(saved.layout.output) if saved.recipe.folder else {}
    try:
        partial.mkdir(parents=True)
        if saved.recipe.folder:
            write_graph(partial / GRAPH)
        np.savez(partial / _SAMPLE, *(saved.inputs[path] for path in saved.layout.dtypes), *saved.outputs)
        files = (path for path in partial.rglob("*") if path.is_file())
        manifest = {
            "format": FORMAT,
            "recipe": saved.recipe._asdict(),
            "layout": asdict(replace(saved.layout, constants=constants, output=output)),
            "candidates": saved.rows,
            "cpu": saved.cpu,
            "weights": saved.weights,
            "files": {path.relative_to(partial).as_posix(): _hash(path) for path in files},
        }
        (partial / _MANIFEST).write_text(json.dumps(manifest, indent=1), encoding="utf-8")
        partial.replace(target)
    except OSError as error:
        raise WorkbenchError(f"Cannot write {target}: {error.strerror or error}.") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return target


def read_saved(root: Path) -> Saved:
    try:
        manifest = json.loads((root / _MANIFEST).read_bytes())
        if manifest["format"] > FORMAT:
            raise WorkbenchError(
                f"{root} has format {manifest['format']}, which needs a later mlsys-workbench."
            )
        recipe, layout = Recipe(**manifest["recipe"]), Layout(**manifest["layout"])
        for name, checksum in manifest["files"].items():
            if _hash(root / name) != checksum:
                raise WorkbenchError(f"{root / name} has changed since it was saved.")
        with np.load(root / _SAMPLE) as stored:
            arrays = [stored[name] for name in stored.files]
        inputs, outputs = dict(zip(layout.dtypes, arrays, strict=False)), arrays[len(layout.dtypes) :]
        recipe = recipe._replace(steps=tuple(recipe.steps))
        return Saved(
            recipe, layout, manifest["candidates"], inputs, outputs, manifest["cpu"], manifest["weights"]
        )
    except OSError as error:
        raise WorkbenchError(
            f"{root} is no saved result: cannot read {error.filename}: {error.strerror}."
        ) from error
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise WorkbenchError(f"{root / _MANIFEST} is damaged: {error!r}.") from error


def _hash(path: Path) -> str:
    """A check for damage. SHA-256 would be a good part of the time to load."""
    algorithm: Any = xxhash.xxh3_128
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()
