"""Plans that really run on this machine: the study's networks, and the user's own model."""

import os
import warnings
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile

import numpy as np
import pandas as pd

from workbench.core import provenance
from workbench.core.agreement import relative_error
from workbench.core.checks import of_type
from workbench.core.errors import WorkbenchError
from workbench.core.files import input_path
from workbench.core.progress import progress
from workbench.core.timing import compare, geomean
from workbench.core.user_code import load_model
from workbench.placement import Plan, Problem, deploy, evaluate, load, profile, solve
from workbench.placement.names import as_arrays
from workbench.placement.runtime.cuts import split_at
from workbench.placement.runtime.deployment import against
from workbench.placement.runtime.running import Runner
from workbench.placement.study.networks import MINIATURE, Network
from workbench.placement.study.rows import BEST_SINGLE
from workbench.placement.study.setup import Outcome, Setup, check_setup
from workbench.placement.study.tables import published_value

CHOSEN, HOPEFUL = "auto", "auto, by transfers only"
_PARTS = (2, 8, 20)


class Deployments(NamedTuple):
    times: pd.DataFrame
    agreement: pd.DataFrame


def _plans(problem: Problem, hopeful: Problem) -> dict[str, Plan]:
    """None of the splits is one that `profile` timed, unless `auto` chose it."""
    whole = np.isfinite(problem.cost_ms).all(axis=0)
    plans = {
        name: solve(problem, "single", device=name) for name in np.array(problem.devices)[whole].tolist()
    }
    plans[CHOSEN] = solve(problem)
    count, turns = len(problem.operators), np.arange(len(problem.devices))
    for parts in _PARTS:
        plans[f"{parts} parts"] = evaluate(
            problem, split_at(problem, count * np.arange(1, parts) // parts, turns)
        )
    return plans | {HOPEFUL: evaluate(problem, solve(hopeful))}


def _deploy_network(network: Network, rounds: int) -> Deployments:
    """All plans of a network take turns in one comparison, through the runner that `deploy` uses."""
    hopeful, problem = (
        profile(network.model, network.inputs, probes=0),
        profile(network.model, network.inputs),
    )
    plans, backends = _plans(problem, hopeful), list(problem.source.backends.values())
    whole = [name for name in plans if name in problem.devices]
    feeds = dict(zip(network.model.inputs, network.inputs, strict=True))
    first_like, runners = {}, {}  # equal plans are timed once, so that noise cannot set them apart
    for name, plan in plans.items():
        first_like[name] = next(other for other in plans if plans[other].device_of == plan.device_of)
        device, order = as_arrays(problem, plan.device_of, plan.order)
        if first_like[name] == name and order is not None:
            runners[name] = Runner(network.model, backends, device, order, plan.objective == "makespan")
    calls = {name: partial(runners[first], feeds) for name, first in first_like.items()}
    times = compare({name: calls[name] for name in runners}, rounds=rounds, rtol=1e-3).set_index("name")
    times = against(
        times.loc[list(first_like.values())].set_axis(list(plans)), times.median_ms[whole].idxmin()
    )
    times = (
        times.rename_axis("plan").reset_index().drop(columns=["calls_per_round", "first_call_ms", "error"])
    )
    times.insert(0, "network", network.name)
    times.insert(2, "segments", [len(runners[first].segments) for first in first_like.values()])
    times.insert(3, "transfers_only_ms", [evaluate(hopeful, plan).cost_ms for plan in plans.values()])
    times.insert(4, "predicted_ms", [plan.cost_ms for plan in plans.values()])
    ratios = times.predicted_ms / times.median_ms
    times.insert(8, "error_pct", 100 * (ratios - 1))
    times.insert(9, "error_less_drift_pct", 100 * (ratios / geomean(ratios[times.plan.isin(whole)]) - 1))

    def flat(outputs: list[np.ndarray]) -> np.ndarray:
        return np.concatenate([output.ravel() for output in outputs]).astype(float)

    rows, expected = [], calls[whole[0]]()
    for name in list(plans)[1:]:
        outputs = calls[name]()
        ours, theirs = flat(outputs), flat(expected)
        cosine = ours @ theirs / np.linalg.norm(ours) / np.linalg.norm(theirs)
        rows.append(
            (network.name, name, whole[0], 1 - cosine, relative_error(outputs, expected), network.weights)
        )
    agreement = pd.DataFrame(
        rows, columns=["network", "plan", "against", "one_minus_cosine", "error", "weights"]
    )
    published = 1 - published_value("agreement", "cosine", network.name)
    return Deployments(times, agreement.assign(published_one_minus_cosine=published, kind="measured"))


def deploy_networks(setup: Setup) -> Deployments:
    """Predicted beside measured time: for each back end alone, for `auto`'s plan and for fixed splits.

    `transfers_only_ms` is the prediction of a profile with `probes=0`, and the last plan is `auto`'s on that
    profile. `error_less_drift_pct` divides out the whole models' error, by which the machine's own speed has
    changed since the profile. Speed-ups are over the back end that proved fastest.
    """
    check_setup(setup)
    names = progress(setup.scale.deployed, "deploying")
    each = [_deploy_network(setup.networks[name], setup.scale.rounds) for name in names]
    return Deployments(*(pd.concat(frames, ignore_index=True) for frames in zip(*each, strict=True)))


class Own(NamedTuple):
    problem: Problem
    model: Any  # None for a problem that was loaded


def own_problem(model: str = "", inputs: str = "", problem: str = "") -> Own:
    """What the notebook's parameters name; by default a miniature Inception, whose name says "stand-in"."""
    for name, value in (("model", model or ""), ("inputs", inputs or "")):
        of_type(name, value, str | os.PathLike, "text that names a file")
    model = os.fspath(model or "")
    if model and problem:
        raise WorkbenchError("Set model or problem, not both.")
    if bool(inputs) != model.lower().endswith(".onnx"):
        raise WorkbenchError(
            "An ONNX model needs inputs, an .npz file with an array for each; nothing else does."
        )
    if problem:
        return Own(load(problem), None)
    if inputs:
        return Own(profile(model, _arrays(input_path(inputs))), model)
    if model:
        module, example = load_model(model)
        return Own(profile(module, example), module)
    from workbench.models.inception import miniature

    module, example = miniature(), np.random.default_rng(0).standard_normal((1, 3, 64, 64), np.float32)
    return Own(replace(profile(module, example), name=f"{MINIATURE} (a stand-in)"), module)


def _arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        with np.load(path, allow_pickle=False) as file:
            arrays = dict(file)
    except (OSError, ValueError, TypeError, EOFError, BadZipFile) as error:
        raise WorkbenchError(f"Cannot read {path} as an .npz file of arrays: {error}") from None
    provenance.note_file(path)
    return arrays


def own_plans(own: Own, seed: int = 0, setup: Setup | None = None) -> tuple[Plan, pd.DataFrame, str]:
    """`auto`'s plan; its times beside the alternatives, measured if there is a model; and the verdict.

    For a problem that was loaded, the alternatives include the rivals of `setup`.
    """
    of_type("own", own, Own, "what own_problem returns")
    of_type("setup", setup, Setup | None, "what prepare returns")
    plan = solve(own.problem, seed=seed)
    if own.model is not None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The plan is slower")  # the verdict says so
            deployed = deploy(own.model, plan)
        assert deployed.timings is not None
        return plan, deployed.timings.drop(columns=["calls_per_round", "first_call_ms"]), repr(deployed)
    plans = {CHOSEN: plan, "heft": solve(own.problem, "heft")}
    with suppress(WorkbenchError):  # it fits no one device
        plans[BEST_SINGLE] = solve(own.problem, "single")
    outcomes = {name: Outcome.of(each) for name, each in plans.items()}
    outcomes |= setup.solve_rivals(own.problem, seed, setup.scale.samples) if setup else {}
    rows = [(name, each.cost_ms, each.bound_ms, "simulated", each.status) for name, each in outcomes.items()]
    return plan, pd.DataFrame(rows, columns=["name", "cost_ms", "bound_ms", "kind", "status"]), repr(plan)
