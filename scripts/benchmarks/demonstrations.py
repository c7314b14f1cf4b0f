"""Records a scripted expert in MountainCarContinuous, and trains SAC with 20 envs from its transitions.

python scripts/benchmarks/demonstrations.py [more overrides]
"""

import sys
from pathlib import Path

import gymnasium as gym
import numpy as np

import rlframe

ENV_ID = "MountainCarContinuous-v0"
SETTINGS = [
    "algo=sac",
    f"env.id={ENV_ID}",
    "preset=none",
    "env.n=20",
    "env.normalize=true",
    "env.norm_reward=false",
    "total_timesteps=60_000",
    "algo.policy_kwargs.net_arch=[64,64]",
    "algo.replay_ratio=0.25",
    "algo.learning_rate=1e-3",
    "algo.learning_starts=1000",
    "algo.tau=0.02",
    "buffer=fraction",
    "callbacks=[checkpoint]",
]


def expert(observation: np.ndarray, noise: np.random.Generator) -> np.ndarray:
    """Pushes the way that the car is rolling. The noise lets the critic see what other actions are worth."""
    return np.clip(np.sign(observation[1]) + noise.normal(0, 0.5, 1), -1, 1).astype(np.float32)


def record(path: Path, episodes: int = 40) -> rlframe.Transitions:
    env, noise, transitions = gym.make(ENV_ID), np.random.default_rng(0), rlframe.Transitions()
    for seed in range(episodes):
        observation, _ = env.reset(seed=seed)
        terminated = truncated = False
        while not (terminated or truncated):
            action = expert(observation, noise)
            next_observation, reward, terminated, truncated, _ = env.step(action)
            transitions.add(observation, action, reward, next_observation, terminated, truncated)
            observation = next_observation
    transitions.save(path)
    return transitions


if __name__ == "__main__":
    file = Path("outputs/mountain_car_expert.npz")
    print(f"Recorded {len(record(file)):,} transitions in {file}")
    rlframe.train([*SETTINGS, f"buffer.prefill={file}", *sys.argv[1:]])
