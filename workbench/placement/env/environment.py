"""`PlacementEnv` and its vectorised form."""

from typing import Any, ClassVar

import numpy as np

from workbench.core.checks import one_of, whole_number
from workbench.core.errors import WorkbenchError
from workbench.core.extras import require
from workbench.placement.env.episodes import Episodes
from workbench.placement.env.observations import Flat, Local
from workbench.placement.plan import Plan
from workbench.placement.problem import Problem
from workbench.placement.solving import checked_objective
from workbench.placement.task import Task

require("gymnasium", "placement")
from gymnasium import Env, spaces  # noqa: E402
from gymnasium.vector import AutoresetMode, VectorEnv  # noqa: E402
from gymnasium.vector.utils import batch_space  # noqa: E402

Info = dict[str, Any]
_AUTORESET = {"next step": AutoresetMode.NEXT_STEP, "same step": AutoresetMode.SAME_STEP}


def _observer(problem: Problem, objective: str | None, kind: str, contiguous: bool, count: int) -> Local:
    objective = checked_objective(problem, objective)
    task = Task(problem, objective, pipeline=objective == "throughput" and bool(contiguous))
    if one_of("observation", kind, ("flat", "pyg", "local")) == "pyg":
        from workbench.placement.env.pyg_observations import Pyg

        return Pyg(Episodes(task, count))
    return (Flat if kind == "flat" else Local)(Episodes(task, count))


class PlacementEnv(Env):
    """A Gymnasium environment in which each action gives the next operator a device.

    Co-located operators take one step between them. For the makespan they come in HEFT's order, and each goes
    into the earliest gap on its device. A step's reward is the cost that it adds, negated, in units of
    `unit_ms`, so an episode's rewards add up to `-cost_ms / unit_ms`. A masked action goes to the next device
    that is open. If none is open the episode ends, with a lower return than any plan has.

    Every `info` has `action_mask` and the next `operator`'s number. The last one also has `cost_ms`, and the
    arrays `device` and `order` that `evaluate` takes. docs/placement.md lists the observations' columns.

    Args:
        problem: from `load`, `profile` or `generate`.
        objective: sequential, makespan or throughput; by default the problem's own.
        observation: "flat" for a vector with the devices' state and then every operator's row; "pyg" for the
            same as PyG data with `state`, `x` and `edge_index`; or "local" for the state alone.
        contiguous: for throughput, whether to mask the actions that would send data back to an earlier stage.

    Example:
        >>> from workbench import placement
        >>> env = placement.PlacementEnv(placement.generate(operators=12))
        >>> observation, info = env.reset()
        >>> rewards = [env.step(1)[1] for _ in range(12)]
        >>> round(env.plan().cost_ms, 1), round(-sum(rewards) * env.unit_ms, 1)
        (17.7, 17.7)
    """

    metadata: ClassVar[dict[str, Any]] = {"render_modes": []}  # type: ignore[misc]

    def __init__(
        self,
        problem: Problem,
        objective: str | None = None,
        *,
        observation: str = "flat",
        contiguous: bool = True,
    ) -> None:
        self._observer = _observer(problem, objective, observation, contiguous, 1)
        self._episodes = self._observer.episodes
        self.problem, self.unit_ms = problem, self._episodes.course.unit_ms
        self.observation_space = self._observer.spaces()[0]
        self.action_space = spaces.Discrete(len(problem.devices))

    @staticmethod
    def vector(
        problem: Problem,
        num_envs: int,
        objective: str | None = None,
        *,
        observation: str = "flat",
        contiguous: bool = True,
        autoreset: str = "next step",
    ) -> "VectorPlacementEnv":
        """A `gymnasium.vector.VectorEnv` that steps `num_envs` episodes in one compiled call.

        An episode that ends starts again on the "next step", or within the "same step" as Stable-Baselines3
        expects. Its `cost_ms`, `device` and `order` are then in `info["final_info"]`.
        """
        mode = _AUTORESET[one_of("autoreset", autoreset, _AUTORESET)]
        count = whole_number("num_envs", num_envs, 1)
        return VectorPlacementEnv(_observer(problem, objective, observation, contiguous, count), mode)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        """Start with no operator placed. Nothing here is random."""
        super().reset(seed=seed)
        self._episodes.restart(np.arange(1))
        return self._observer.of_each()[0], self._info()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Info]:
        """Place the current operator on the device of that number."""
        if self._episodes.over[0]:
            raise WorkbenchError("No episode is under way; call reset first.")
        reward, info = float(self._episodes.advance(action)[0]), self._info()
        if is_over := bool(self._episodes.over[0]):
            (device,), (order,) = self._episodes.placements(np.arange(1))
            info |= {"cost_ms": float(self._episodes.now.cost_ms[0]), "device": device, "order": order}
        return self._observer.of_each()[0], reward, is_over, False, info

    def action_masks(self) -> np.ndarray:
        """Whether each device can take the current operator, as sb3-contrib's MaskablePPO asks."""
        return self._episodes.now.mask[0].copy()

    def plan(self) -> Plan:
        """The plan of the episode that has just ended."""
        return self._episodes.plan(0)

    def _info(self) -> Info:
        return {"action_mask": self.action_masks(), "operator": int(self._episodes.current[0])}


class VectorPlacementEnv(VectorEnv):
    """From `PlacementEnv.vector`. As Gymnasium has it, `info["_key"]` says which rows of `key` hold."""

    def __init__(self, observer: Local, mode: AutoresetMode) -> None:
        self._observer, self._episodes = observer, observer.episodes
        self.problem, self.unit_ms = self._episodes.task.problem, self._episodes.course.unit_ms
        self.num_envs, self.metadata = len(self._episodes.over), {"autoreset_mode": mode, "render_modes": []}
        self.single_observation_space, self.observation_space = observer.spaces()
        self.single_action_space = spaces.Discrete(len(self.problem.devices))
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self._started = False

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        super().reset(seed=seed)
        chosen = np.asarray((options or {}).get("reset_mask", np.ones(self.num_envs, bool)))
        if chosen.shape != (self.num_envs,) or chosen.dtype != bool:
            raise WorkbenchError(f"reset_mask must be an array of {self.num_envs} booleans.")
        self._episodes.restart(np.flatnonzero(chosen | (not self._started)))
        self._started = True
        return self._observer.of_all(), self._info()

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, Info]:
        if not self._started:
            raise WorkbenchError("No episode is under way; call reset first.")
        episodes, info = self._episodes, {}
        ended_before = np.flatnonzero(episodes.over)
        rewards = episodes.advance(actions)
        if len(ended_before):
            episodes.restart(ended_before)
        ended = episodes.over.copy()
        if ended.any():
            info = self._results(ended)
            if self.metadata["autoreset_mode"] == AutoresetMode.SAME_STEP:
                last, each = np.full(self.num_envs, None), self._observer.of_each()
                for row in np.flatnonzero(ended):
                    last[row] = each[row]
                info = _marked({"final_info": info, "final_obs": last}, ended)
                episodes.restart(np.flatnonzero(ended))
        return self._observer.of_all(), rewards, ended, np.zeros_like(ended), info | self._info()

    def action_masks(self) -> np.ndarray:
        return self._episodes.now.mask.copy()

    def _info(self) -> Info:
        found = {"action_mask": self.action_masks(), "operator": self._episodes.current}
        return _marked(found, np.ones(self.num_envs, bool))

    def _results(self, ended: np.ndarray) -> Info:
        device, order = np.zeros((2, self.num_envs, len(self.problem.operators)), np.int64)
        device[ended], order[ended] = self._episodes.placements(np.flatnonzero(ended))
        cost_ms = np.where(ended, self._episodes.now.cost_ms, 0)
        return _marked({"cost_ms": cost_ms, "device": device, "order": order}, ended)


def _marked(info: Info, rows: np.ndarray) -> Info:
    return info | {f"_{key}": rows.copy() for key in info}
