"""The runs behind scripts/benchmarks/third_party_envs, which installs what they need.

Each is forked from a process that has imported torch and none of the envs.
"""

import json
import multiprocessing
import os
import shutil
import signal
import sys
import zipfile
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch._dynamo  # noqa: F401  # which each run's first optimiser would import again
from stable_baselines3.common.callbacks import BaseCallback

import rlframe
import rlframe.training.trainer

MODES = ("auto", "snapshot")
KILL_AT, CHECKPOINT_EVERY, SECONDS_FOR_A_RUN = 280, 120, 600
SMALL = f"""preset=none env.n=2 env.workers=0 total_timesteps=400 algo.policy_kwargs.net_arch=[16]
callbacks.checkpoint.every={CHECKPOINT_EVERY} callbacks.eval.every=200 callbacks.eval.episodes=2
+callbacks.kill._target_=third_party_envs.Kill"""
PPO = "algo=ppo algo.rollout_size=40 algo.batch_size=20 algo.n_epochs=2"
SAC = "algo=sac algo.learning_starts=100 algo.batch_size=16 buffer.size=1000"
SHORT = "env.kwargs.max_episode_steps=25"


@dataclass(frozen=True)
class Case:
    name: str
    packages: str
    needs: str
    """The overrides that any run on this env needs, unlike those that only keep this one small."""
    small: str


PANDA = "env.id=panda_gym:PandaPush-v3 buffer.her=true"
CASES = [
    Case(
        "dm_control",
        "dm_control shimmy mujoco",
        "env.id=shimmy:dm_control/cheetah-run-v0",
        f"{PPO} {SHORT}",
    ),
    Case("panda-gym, HER", "panda-gym pybullet", PANDA, f"{SAC} {SHORT}"),
    Case("panda-gym, HER, seeded", "panda-gym pybullet", f"{PANDA} env.seed_resets=true", f"{SAC} {SHORT}"),
    Case(
        "Fetch, HER",
        "gymnasium-robotics mujoco",
        "env.id=gymnasium_robotics:FetchPush-v4 buffer.her=true",
        f"{SAC} {SHORT}",
    ),
    Case(
        "MiniGrid",
        "minigrid",
        "env.id=minigrid:MiniGrid-DoorKey-5x5-v0 env.wrappers=[minigrid.wrappers.FlatObsWrapper]",
        f"{PPO} {SHORT}",
    ),
    Case("highway-env", "highway-env", "env.id=highway_env:highway-fast-v0", f"{PPO} {SHORT}"),
    Case("MinAtar", "minatar", "env.id=minatar.gym.BaseEnv env.kwargs.game=breakout", f"{PPO} {SHORT}"),
    Case("POPGym", "popgym", "env.id=popgym:popgym-RepeatPreviousEasy-v0", PPO),
]


class Kill(BaseCallback):
    def __init__(self) -> None:
        super().__init__()
        self.has_reset_early = False

    def _on_step(self) -> bool:
        if self.num_timesteps < KILL_AT - KILL_AT % CHECKPOINT_EVERY:
            self.has_reset_early |= bool(self.locals["dones"].any())
        elif self.num_timesteps >= KILL_AT and "KILL" in os.environ:
            assert self.has_reset_early, "no episode had ended before the checkpoint"
            os.kill(os.getpid(), signal.SIGKILL)
        return True


class CrashError(Exception):
    """A run ended otherwise than it should have."""


def train(overrides: list[str], folder: Path, *, kill: bool = False) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    log = folder / "output.txt"

    def run() -> None:
        with log.open("a") as file:  # by descriptor, since the simulators print from native code
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
        if kill:
            os.environ["KILL"] = "1"
        rlframe.train([*overrides, f"output_dir={folder}"])

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    process.join(SECONDS_FOR_A_RUN)
    code = process.exitcode
    process.kill()
    if code != (-signal.SIGKILL if kill else 0):
        print(log.read_text()[-3000:], file=sys.stderr)
        raise CrashError("HUNG" if code is None else f"CRASHED with exit code {code}")


def finish(overrides: list[str], folder: Path) -> tuple[bytes, dict[str, Any]]:
    """Returns the final weights and the status."""
    train(overrides, folder)
    (status,) = folder.rglob("status.json")
    with zipfile.ZipFile(status.parent / "final/model.zip") as model:
        return model.read("policy.pth"), json.loads(status.read_text())


def resume(overrides: list[str], folder: Path, expected: bytes) -> tuple[str, bool]:
    """Returns the table's cell, and whether it shows a fault."""
    try:
        train(overrides, folder, kill=True)
        weights, status = finish(overrides, folder)
    except CrashError as error:
        return str(error), True
    if not status["exact"]:
        outcome = "same weights, but not called exact" if weights == expected else "inexact"
        return f"{outcome}: {'; '.join(status['inexact_reasons'])}", False
    if weights != expected:
        return "FALSELY EXACT", True
    return f"exact, by {status['verified']['envs_by']}", False


def measure(case: Case, folder: Path) -> list[tuple[str, bool]]:
    overrides = f"{SMALL} {case.small} {case.needs}".split()
    shutil.rmtree(folder, ignore_errors=True)  # or a finished run would be found, and not repeated
    try:
        expected, _ = finish(overrides, folder / "undisturbed")
    except CrashError as error:
        return [(f"training {error}", True) for _ in MODES]
    return [resume([*overrides, f"env.restore={mode}"], folder / mode, expected) for mode in MODES]


def main(root: str, *wanted: str) -> None:
    cases = [case for case in CASES if not wanted or any(part in case.name for part in wanted)]
    if not cases:
        sys.exit(f"No row has such a name. There are: {'; '.join(case.name for case in CASES)}")
    os.environ["MUJOCO_GL"] = "disable"  # nothing is rendered, and dm_control would look for a display
    print("| Env | Versions | Overrides | `env.restore=auto` | `env.restore=snapshot` |\n" + "|---" * 5 + "|")
    has_failed = False
    for case in cases:
        cells, faults = zip(*measure(case, Path(root, case.name.replace(", ", "-")).resolve()), strict=True)
        versions = ", ".join(f"{name} {version(name)}" for name in case.packages.split())
        print(f"| {case.name} | {versions} | `{case.needs}` | {' | '.join(cells)} |", flush=True)
        has_failed |= any(faults)
    sys.exit(has_failed)


if __name__ == "__main__":
    main(*sys.argv[1:])
