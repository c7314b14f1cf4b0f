"""What the envs' journal costs a run, and how long envs take to come back.

.venv/bin/python scripts/benchmarks/journal.py [cost | restore]

Needs the mujoco and atari extras.
"""

import io
import pickle
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing, redirect_stdout
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

import rlframe
from rlframe.checkpoint.digests import WeightDigests
from rlframe.config.schema import EnvSettings
from rlframe.envs.factory import make_recipe
from rlframe.envs.journal import Journal
from rlframe.envs.pool import EnvPool, Hosts
from rlframe.envs.restore import EnvRestorer
from rlframe.runs.provenance import processor
from rlframe.training.trainer import _Trainer

RUNS = {
    "PPO, CartPole, 1 env": "algo=ppo env=cartpole preset=none total_timesteps=40_000",
    "PPO, CartPole, 8 envs": "algo=ppo env=cartpole preset=none env.n=8 total_timesteps=100_000",
    "PPO, CartPole with np.random noise, 1 env": "algo=ppo env=cartpole preset=none total_timesteps=40_000 "
    f"env.wrappers=[{__name__}.Noisy]",
    "DQN, CartPole, 1 env": "algo=dqn env=cartpole preset=none total_timesteps=40_000",
    "SAC, Pendulum, 20 envs": "algo=sac env.n=20 total_timesteps=20_000",
    "PPO, LunarLander, 8 envs": "algo=ppo env=lunar_lander preset=none env.n=8 total_timesteps=60_000",
    "PPO, HalfCheetah, 20 envs": "algo=ppo env=half_cheetah preset=none env.n=20 total_timesteps=100_000",
}
POOLS = {
    "20 HalfCheetah": (EnvSettings(id="HalfCheetah-v5", n=20), 400_000),
    "20 Ant": (EnvSettings(id="Ant-v5", n=20), 100_000),
    "8 Enduro": (EnvSettings(id="ALE/Enduro-v5", n=8, atari=True), 60_000),
}
seconds: Counter[str] = Counter()


class Noisy(gym.RewardWrapper):
    def reward(self, reward: Any) -> Any:
        return reward + np.random.normal(scale=0.01)


def time_calls(owner: type, name: str, account: str) -> None:
    method = getattr(owner, name)

    def timed(*args: Any) -> Any:
        began = time.perf_counter()
        result = method(*args)
        seconds[account] += time.perf_counter() - began
        return result

    setattr(owner, name, timed)


def cost() -> None:
    """All that the journal adds around the envs' steps, with its snapshots, files and digests."""
    for name in ("step", "start", "state_dict"):
        time_calls(Journal, name, "journal")
    time_calls(WeightDigests, "at_boundary", "journal")
    time_calls(Hosts, "step", "envs")
    time_calls(_Trainer, "learn", "run")
    print("| Run | Share of the time | Bytes a transition |\n|---|--:|--:|")
    for name, overrides in RUNS.items():
        seconds.clear()
        with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
            run = rlframe.train(f"{overrides} env.workers=0 callbacks=[checkpoint] output_dir={folder}")
            size = sum(file.stat().st_size for file in run.glob("journal/*"))
            steps = max(int(path.name) for path in run.glob("checkpoints/*"))
        print(
            f"| {name} | {(seconds['journal'] - seconds['envs']) / seconds['run']:.1%} | {size / steps:.0f} |"
        )


def started(env: EnvSettings, folder: Path) -> EnvPool:
    pool = EnvPool(make_recipe(env), env.n, 0, seed=0)
    pool.seed(0)
    pool.reset()
    pool.journal.start(folder, "auto")
    return pool


def restore() -> None:
    """Under random actions, at 10 checkpoints that are spread over the run and miss the episodes' edges."""
    print("| Envs | Transitions | Slowest | Median | By | In a checkpoint |")
    print("|---|--:|--:|--:|---|--:|")
    for name, (env, total) in POOLS.items():
        times, methods, sizes = [], Counter(), []
        with tempfile.TemporaryDirectory() as scratch, closing(started(env, Path(scratch))) as pool:
            pool.action_space.seed(0)
            for _ in range(10):
                for _ in range(total // env.n // 10 - 101):
                    pool.step(np.array([pool.action_space.sample() for _ in range(env.n)]))
                saved = pickle.dumps(pool.journal.state_dict())
                with closing(started(env, Path(scratch))) as other:
                    began = time.perf_counter()
                    restorer = EnvRestorer(other.journal, env.id, "auto", Path(scratch), lambda: None)
                    restored = restorer.restore(pickle.loads(saved), Path(scratch), has_changed=False)
                    times.append(time.perf_counter() - began)
                assert not restored.problems, restored.problems
                methods[restored.method] += 1
                sizes.append(len(saved))
        by = ", ".join(f"{method} {count}" for method, count in methods.items())
        steps = 10 * env.n * (total // env.n // 10 - 101)
        durations = f"{max(times):.1f} s | {np.median(times):.1f} s"
        print(f"| {name} | {steps:,} | {durations} | {by} | {max(sizes) / 1e6:.1f} MB |")


if __name__ == "__main__":
    print(processor())
    for part in sys.argv[1:] or ["restore", "cost"]:
        {"cost": cost, "restore": restore}[part]()
