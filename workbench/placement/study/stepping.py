"""How fast `PlacementEnv` steps."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from workbench.core.timing import compare
from workbench.placement import Problem
from workbench.placement.study.machines import machines, problem_on
from workbench.placement.study.setup import Setup, check_setup

OURS = "vector, flat"
_ENVIRONMENTS, _SLOW_ENVIRONMENTS = 256, 8


def _episodes(env: Any, actions: np.ndarray) -> None:
    env.reset()
    for row in actions:
        env.step(row)


def _speeds(problem: Problem, name: str) -> pd.DataFrame:
    from gymnasium.vector import SyncVectorEnv

    from workbench.placement import PlacementEnv

    envs: dict[str, Any] = {
        "Gymnasium's loop over single ones": SyncVectorEnv(
            [partial(PlacementEnv, problem)] * _SLOW_ENVIRONMENTS
        ),
        "vector, pyg": PlacementEnv.vector(problem, _ENVIRONMENTS, observation="pyg"),
        OURS: PlacementEnv.vector(problem, _ENVIRONMENTS),
        "vector, local": PlacementEnv.vector(problem, _ENVIRONMENTS, observation="local"),
    }
    steps, rng = len(problem.operators), np.random.default_rng(0)
    calls: dict[str, Callable[[], None]] = {
        form: partial(_episodes, env, rng.integers(2, size=(steps, env.num_envs)))
        for form, env in envs.items()
    }
    times, counts = compare(calls, check=False, rounds=7), np.array([env.num_envs for env in envs.values()])
    rates = {"steps_per_s": times.median_ms, "low": times.high_ms, "high": times.low_ms}
    table = pd.DataFrame({"problem": name, "operators": steps, "form": list(envs), "environments": counts})
    return table.assign(
        **{key: (1e3 * steps * counts / ms).round() for key, ms in rates.items()}, kind="measured"
    )


def environment_speed(setup: Setup) -> pd.DataFrame:
    """Steps a second over whole episodes of random actions, on one core, with 95% intervals."""
    check_setup(setup)
    phone, network = next(iter(setup.phones.values())), next(iter(setup.networks.values()))
    problems = {phone.name: phone}
    if setup.scale.name == "paper":
        problems[f"{network.name}, OpenVINO's graph"] = problem_on(
            network.graph, machines().loc[0], network.name
        )
    return pd.concat([_speeds(problem, name) for name, problem in problems.items()], ignore_index=True)
