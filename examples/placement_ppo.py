"""Stable-Baselines3's PPO on `PlacementEnv`, as a method of your own in the placement study.

workbench run placement -p rivals examples/placement_ppo.py:ppo
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from workbench import placement


class Scored(VecEnv):
    """Gymnasium's vector environment as Stable-Baselines3 wants one. Each episode counts as a sample."""

    def __init__(self, env: Any, score: Callable[..., np.ndarray]) -> None:
        self.env, self.score = env, score
        super().__init__(env.num_envs, env.single_observation_space, env.single_action_space)

    def reset(self) -> np.ndarray:
        return self.env.reset()[0]

    def step_async(self, actions: np.ndarray) -> None:
        self.actions = actions

    def step_wait(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[dict]]:
        observations, rewards, ended, _, info = self.env.step(self.actions)
        if ended.any():
            self.score(info["final_info"]["device"][ended], info["final_info"]["order"][ended])
        return observations, rewards, ended, [{}] * self.num_envs

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        return [getattr(self.env, attr_name)] * self.num_envs

    close = set_attr = env_method = env_is_wrapped = lambda *_, **__: None  # PPO needs none of them


def ppo(
    problem: placement.Problem,
    seed: int,
    samples: int,
    contiguous: bool,
    score: Callable,
    time_limit_s: float,
) -> None:
    """It learns until the samples or the time are spent. `score` then ends it with the best episode."""
    count = min(256, max(4, samples // 16))
    env = placement.PlacementEnv.vector(
        problem, count, observation="local", contiguous=contiguous, autoreset="same step"
    )
    agent = PPO(
        "MlpPolicy",
        VecNormalize(Scored(env, score), norm_obs=False, gamma=0.95),
        learning_rate=3e-3,
        n_steps=32,
        batch_size=8 * count,
        n_epochs=2,
        gamma=0.95,
        ent_coef=0.04,
        seed=seed,
        device="cpu",
    )
    agent.learn(2**62)
