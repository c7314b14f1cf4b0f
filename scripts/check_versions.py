"""Uses each of rlframe's dependencies once, in the current folder. `scripts/check-versions` runs it."""

import importlib
import subprocess
import sys
from pathlib import Path

import rlframe

SHORT = ["preset=none", "total_timesteps=300", "callbacks.eval.episodes=1", "callbacks.eval.max_steps=20"]
OFF_POLICY = ["algo.learning_starts=250", "algo.batch_size=16", "buffer.size=1000"]
PPO = ["algo=ppo", "algo.rollout_size=64", "algo.batch_size=32", "algo.n_epochs=1"]


def command(*arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-m", "rlframe", *arguments], check=True)


def main() -> None:
    for module in ("h5py", "pyarrow", "minari"):  # one built for another NumPy fails on import
        importlib.import_module(module)
    sac = rlframe.train([*SHORT, "algo=sac", "env=pendulum", *OFF_POLICY])
    rlframe.train([*SHORT, "algo=sac", "env=pendulum", *OFF_POLICY, "total_timesteps=400"])  # a restore
    rlframe.train([*SHORT, *PPO, "env.id=Hopper-v5", "engine=sb3", "wandb.project=x", "wandb.mode=offline"])
    rlframe.train([*SHORT, *PPO, "env.id=LunarLander-v3", "env.n=2", "env.workers=2"])
    rlframe.train([*SHORT, "algo=dqn", "env.id=ALE/Pong-v5", "env.vector=true", "env.n=2", *OFF_POLICY])
    tuning = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=2", "algo.gamma=interval(0.9,0.99)"]
    command("-m", *SHORT, *PPO, "env=cartpole", *tuning, "output_dir=tuning")
    command("eval", sac, "--video", "pendulum.mp4")
    command("export", sac, "--out", "policy.onnx")
    command("report", "outputs", "--out", "report")


if __name__ == "__main__":
    main()
