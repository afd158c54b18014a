"""HSDAG with our changes: cost features, sampled parsing, a state, and credit by block."""

import copy
import os
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from workbench.core.checks import number
from workbench.core.errors import WorkbenchError
from workbench.core.progress import progress
from workbench.placement import graphs
from workbench.placement.generator import variant_of
from workbench.placement.learning import features as node_features
from workbench.placement.learning.episodes import Environment
from workbench.placement.learning.networks import Graph, floats, training
from workbench.placement.learning.policy import Policy, Recipe
from workbench.placement.problem import Problem
from workbench.placement.search.scoring import Scorer
from workbench.placement.search.simple import SAMPLES
from workbench.placement.task import Found, Task

_BATCH = 48
_ENTROPY = 0.15  # at the start; it falls to 0
_APPLIED_SAMPLES = 100
_TRAIN_PROBLEMS, _TRAIN_BATCH = 6, 16  # in each step of `train`
_TRAIN_ENTROPY = 0.03
_TRAIN_RATE = 2e-3
_VARIANTS = 200  # of the training problems


def hsdag(
    task: Task,
    *,
    policy: Policy | str | Path | None = None,
    fine_tune: bool = False,
    features: Collection[str] = node_features.FEATURES,
    learning_rate: float = 3e-3,
    chains: bool = False,
    parsing: bool = True,
    state: bool = True,
    credit: bool = True,
) -> Found:
    """Train a policy on this problem, or draw from a trained one. The answer is the best placement sampled.

    Args:
        policy: from `train`, or the file it was saved in. It brings its own features and switches.
        fine_tune: whether to go on training (a copy of) that policy.
        chains: whether to merge chains first, as the paper does. That rules out some good plans.
        parsing: whether a node may join the group of its best-scoring parent.
        state: whether a node sees how late each device would finish it.
        credit: whether a choice answers for the time of nearby blocks, and not for the whole latency.
    """
    problem, learns = task.problem, policy is None or fine_tune
    scorer = Scorer(task, SAMPLES if learns else _APPLIED_SAMPLES)
    learning_rate, rng = number("learning_rate", learning_rate), np.random.default_rng(task.seed)
    with training(task.seed):
        if policy is None:
            environment, types = Environment(scorer, chains, credit), sorted(set(problem.types))
            x = environment.features(names := node_features.checked(features), types)
            switches = bool(chains), bool(parsing), bool(state)
            policy = Policy(Recipe(len(problem.devices), task.objective, types, names, x.shape[1], *switches))
        else:
            policy = _fit_for(policy, task)
            environment = Environment(scorer, policy.recipe.chains, credit)
            x = environment.features(tuple(policy.recipe.features), list(policy.recipe.types))
        x_NF, graph = floats(x), Graph.of(environment.coarse.count, environment.coarse.edges)
        optimizer = torch.optim.Adam(policy.parameters(), learning_rate, fused=True)
        while count := scorer.batch(min(_BATCH, max(4, scorer.budget // 25)) if learns else scorer.budget):
            with torch.set_grad_enabled(learns):
                bias, gain, keep = policy(x_NF, graph)
                loss = environment.rollout_loss(
                    bias, gain, keep, count, rng, _ENTROPY * (1 - scorer.progress)
                )
            if learns:
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
    return scorer.found()


def _fit_for(policy: Policy | str | Path, task: Task) -> Policy:
    if not isinstance(policy, Policy | str | os.PathLike):
        raise WorkbenchError(
            f"policy must come from train, or be its file; this is a {type(policy).__name__}."
        )
    policy = copy.deepcopy(policy) if isinstance(policy, Policy) else Policy.load(policy)
    if (policy.recipe.devices, policy.recipe.objective) != (len(task.problem.devices), task.objective):
        raise WorkbenchError(
            f"The policy was trained for {policy.recipe.objective} on {policy.recipe.devices} devices, "
            f"and this is {task.objective} on {len(task.problem.devices)}."
        )
    return policy


def train_policy(problems: Sequence[Problem], objective: str, steps: int, seed: int) -> Policy:
    rng, names = np.random.default_rng(seed), node_features.FEATURES
    types = sorted({kind for problem in problems for kind in problem.types})
    with training(seed):
        pool: list[tuple[Environment, np.ndarray]] = []
        for i in range(max(len(problems), min(_VARIANTS, steps))):
            problem = problems[i % len(problems)]
            task = Task(variant_of(problem, rng) if i >= len(problems) else problem, objective)
            environment = Environment(
                Scorer(replace(task, pipeline=objective == "throughput"), 1), chains=False
            )
            pool.append((environment, environment.features(names, types)))
        inputs = pool[0][1].shape[1]
        policy = Policy(Recipe(len(problems[0].devices), objective, types, names, inputs, False, True, True))
        optimizer = torch.optim.Adam(policy.parameters(), _TRAIN_RATE, fused=True)
        for step in progress(range(steps), "training a policy"):
            environments, xs = zip(
                *(pool[i] for i in rng.integers(len(pool), size=_TRAIN_PROBLEMS)), strict=True
            )
            parts = [(environment.coarse.count, environment.coarse.edges) for environment in environments]
            nodes, edges = [count for count, _ in parts], [len(edges) for _, edges in parts]
            bias, gain, keep = policy(floats(np.vstack(xs)), Graph.of(sum(nodes), graphs.side_by_side(parts)))
            optimizer.param_groups[0]["lr"] = _TRAIN_RATE * min(1, 2 * (1 - step / steps))
            optimizer.zero_grad()
            outputs = zip(environments, bias.split(nodes), gain.split(nodes), keep.split(edges), strict=True)
            losses = [
                environment.rollout_loss(b, g, k, _TRAIN_BATCH, rng, _TRAIN_ENTROPY)
                for environment, b, g, k in outputs
            ]
            torch.stack(losses).sum().backward()
            optimizer.step()
    return policy
