"""A training run on disk: one file, replaced atomically, of tensors and plain values alone."""

import codecs
import os
import platform
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import serialization

from workbench.core.errors import WorkbenchError
from workbench.core.provenance import hash_of
from workbench.snip.fingerprints import code_hash, description
from workbench.snip.plans import Plan
from workbench.snip.products import Recipe
from workbench.snip.replicas import Replicas
from workbench.snip.sandbox import random_state, set_random_state

FORMAT = 1
_KIND = "workbench.snip.train"
History = list[tuple[Any, ...]]


def plain_values(value: Any) -> Any:
    if isinstance(value, Plan):
        return hash_of(value.to_json())
    if isinstance(value, Recipe):
        return asdict(value)
    if isinstance(value, dict):
        return {key: plain_values(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain_values(item) for item in value]
    if callable(value):
        return description(value)
    return value.item() if hasattr(value, "item") else value


def _shapes(state: dict[str, Any]) -> dict[str, Any]:
    return {name: getattr(value, "shape", None) for name, value in state.items()}


def save_checkpoint(
    path: Path, parts: dict[str, Any], settings: dict[str, Any], history: History, replicas: Replicas
) -> None:
    """A file has every rank's losses and random state. Of the ranks that name one file, the first writes."""
    place = f"{platform.node()}:{path.absolute()}"
    first, *others = replicas.gathered({"history": history, "random": random_state()})
    is_writer = replicas.gathered(place).index(place) == replicas.rank
    of_ranks = first | ({"ranks": others} if others else {})
    replicas.from_each(lambda: _write(path, parts, settings, of_ranks, replicas.rank) if is_writer else None)


def _write(
    path: Path, parts: dict[str, Any], settings: dict[str, Any], of_ranks: dict[str, Any], rank: int
) -> None:
    states = {name: part.state_dict() for name, part in parts.items() if part is not None}
    stored = {"settings": plain_values(settings), **of_ranks, "states": states}
    if callable(settings["policy"]):
        stored["policy_hash"] = code_hash(settings["policy"])
    # One name for the partial file, so that killed runs leave no more than one behind for each writer.
    partial = path.with_name(f".{path.name}.partial{rank or ''}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                torch.save({"kind": _KIND, "format": FORMAT, **stored}, file)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except (OSError, RuntimeError) as error:
        raise WorkbenchError(f"Cannot write {path}: {getattr(error, 'strerror', None) or error}.") from error


def load_checkpoint(
    path: Path, parts: dict[str, Any], settings: dict[str, Any], steps: int, replicas: Replicas
) -> History:
    """Restore `parts` and the random state, if the file exists. Another run's changes nothing."""
    history: History = []

    def restore() -> int:
        history.extend(_restore(path, parts, settings, steps, replicas))
        return len(history)

    if len(set(done := replicas.from_each(restore))) > 1:
        raise WorkbenchError(f"The ranks' checkpoints are at steps {done}. Copy one of them to every rank.")
    return history


def _restore(
    path: Path, parts: dict[str, Any], settings: dict[str, Any], steps: int, replicas: Replicas
) -> History:
    try:
        if not path.exists():
            return []
        with _numpy_scalars_allowed():
            stored = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged file raises nearly anything
        raise WorkbenchError(f"Cannot read the checkpoint {path}: {str(error)[:200]}") from error
    if not isinstance(stored, dict) or stored.get("kind") != _KIND:
        raise WorkbenchError(f"{path} is not a checkpoint of snip.train.")
    if stored.get("format") != FORMAT:
        raise WorkbenchError(f"{path} has format {stored.get('format')!r}; this release reads {FORMAT}.")
    if missing := sorted({"settings", "history", "random", "states"} - stored.keys()):
        raise WorkbenchError(f"The checkpoint {path} is damaged: it has no {missing[0]!r}.")
    states, present = stored["states"], {name: part for name, part in parts.items() if part is not None}
    if difference := _difference(stored, present, plain_values(settings)):
        raise WorkbenchError(f"{path} is from a run with {difference}. Name another file to start anew.")
    of_ranks = [stored, *stored.get("ranks", ())]
    if len(of_ranks) not in (1, replicas.count):
        raise WorkbenchError(
            f"{path} is from a run on {len(of_ranks)} ranks, and this one has {replicas.count}."
        )
    if (done := len(stored["history"])) > steps:
        raise WorkbenchError(f"{path} is already at step {done}, past the {steps} that were asked for.")
    if "policy_hash" in stored and stored["policy_hash"] != code_hash(settings["policy"]):
        warnings.warn(
            f"The policy's code or values have changed since {path} was saved; later plans may differ.",
            stacklevel=6,
        )
    for name, part in present.items():
        part.load_state_dict(states[name])
    own = of_ranks[replicas.rank % len(of_ranks)]
    set_random_state(own["random"])
    return own["history"]


@contextmanager
def _numpy_scalars_allowed() -> Iterator[None]:
    """A schedule written with NumPy leaves its float64 in the optimizer's learning rate."""
    before = list(serialization.get_safe_globals())  # torch 2.4 has no `safe_globals` block
    parts: list[Any] = [np.float64(0).__reduce__()[0], np.dtype, type(np.dtype(np.float64)), codecs.encode]
    serialization.add_safe_globals(parts)
    try:
        yield
    finally:
        serialization.clear_safe_globals()
        serialization.add_safe_globals(before)


def _difference(stored: dict[str, Any], parts: dict[str, Any], settings: dict[str, Any]) -> str:
    states, earlier = stored["states"], stored["settings"]
    if _shapes(states["model"]) != _shapes(parts["model"].state_dict()):
        return "another model"
    if states.keys() != parts.keys():
        return "a scheduler" if "scheduler" in states else "no scheduler"
    groups = (
        state.get("param_groups", ()) for state in (states["optimizer"], parts["optimizer"].state_dict())
    )
    if len({tuple(len(group["params"]) for group in side) for side in groups}) > 1:
        return "other parameter groups in its optimizer"
    return ", ".join(f"{name}={value!r}" for name, value in earlier.items() if settings.get(name) != value)
