"""Timing training runs in short turns, so that a machine whose speed drifts treats them all alike.

Each contender is a process that trains for a window of transitions when told to, and then waits.
"""

import io
import multiprocessing
import os
import tempfile
import time
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any
from unittest import mock

import psutil

_ENDLESS = 10**7
_KEYS = {
    "DropoutCritics": "algo.policy",
    "Encoder": "algo.policy_kwargs.features_extractor_class",
    "SmoothActor": "algo._target_",
}
_connection: Connection


@dataclass(frozen=True)
class Task:
    algo: str
    env_id: str
    n_envs: int
    window: int
    """Transitions in a turn: a whole number of collections."""
    arguments: dict[str, Any] = field(default_factory=dict)
    """SB3's own, which every contender takes."""
    net_arch: list[int] | None = None
    own: str | None = None
    """A class in own_methods.py. SBX has its own DroQ, and stock SB3 trains without the extra loss."""


class Contender:
    """`name` is sb3, sbx, rltools, or rlframe with an engine: rlframe-fast, rlframe-sb3."""

    def __init__(self, name: str, cpus: set[int]) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(name, cpus, theirs), daemon=True)
        self._process.start()
        theirs.close()

    def begin(self, task: Task) -> None:
        """Builds the model, and takes an untimed turn for the warm-up and any compilation."""
        self._connection.send(task)
        self._connection.recv()

    def turn(self) -> tuple[float, int]:
        """Its seconds, and the process's resident bytes afterwards."""
        self._connection.send(True)
        return self._connection.recv()

    def end(self) -> None:
        self._connection.send(False)
        self._connection.recv()


class _Turns:
    """Called before each collection. Once a window is complete, it reports and waits for the next turn."""

    def __init__(self, window: int) -> None:
        self._window, self._start = window, time.perf_counter()
        self._until: int | None = None

    def may_go_on(self, model: Any) -> bool:
        if self._until is None:
            self._until = getattr(model, "learning_starts", 0) + self._window
        if model.num_timesteps < self._until:
            return True
        _connection.send((time.perf_counter() - self._start, psutil.Process().memory_info().rss))
        go_on = _connection.recv()
        self._start, self._until = time.perf_counter(), self._until + self._window
        return go_on


def _serve(name: str, cpus: set[int], connection: Connection) -> None:
    global _connection
    _connection = connection
    os.sched_setaffinity(0, cpus)  # before any library counts the cores
    while True:
        try:
            task = connection.recv()
        except EOFError:
            return
        if name.startswith("rlframe"):
            _train_rlframe(task, name.removeprefix("rlframe-"), len(cpus))
        elif name == "rltools":
            _train_rltools(task)
        else:
            _train_bare(task, name, len(cpus))
        connection.send(None)


def _train_rlframe(task: Task, engine: str, threads: int) -> None:
    """Takes turns at the run's boundary, since a callback would make the run collect in SB3's loop."""
    import rlframe
    from rlframe.algos.base import Algorithm, StopLearning

    turns, at_boundary = _Turns(task.window), Algorithm.at_boundary

    def take_turns(model: Algorithm) -> None:
        if not turns.may_go_on(model):
            raise StopLearning
        at_boundary(model)

    overrides = [f"algo={task.algo}", f"env.id={task.env_id}", f"env.n={task.n_envs}", "preset=none"]
    overrides += [f"algo.{key}={value}" for key, value in task.arguments.items()]
    overrides += [f"algo.policy_kwargs.net_arch={task.net_arch or 'null'}", f"total_timesteps={_ENDLESS}"]
    overrides += [f"engine={engine}", f"threads={threads}", "device=cpu", "callbacks=[checkpoint]"]
    if task.own:
        overrides.append(f"{_KEYS[task.own]}=own_methods.{task.own}")
    with (
        tempfile.TemporaryDirectory() as folder,
        redirect_stdout(io.StringIO()),
        mock.patch.object(Algorithm, "at_boundary", take_turns),
    ):
        rlframe.train([*overrides, f"output_dir={folder}"])


def _train_bare(task: Task, name: str, threads: int) -> None:
    import importlib

    import torch
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.env_util import make_vec_env

    turns = _Turns(task.window)

    class TurnTaker(BaseCallback):
        """Costs SB3 nothing, since it takes the place of the empty callback that SB3 calls otherwise."""

        def _on_rollout_start(self) -> None:
            self.go_on = turns.may_go_on(self.model)

        def _on_step(self) -> bool:
            return self.go_on

    torch.set_num_threads(threads)
    algorithm = getattr(
        importlib.import_module({"sb3": "stable_baselines3", "sbx": "sbx"}[name]), task.algo.upper()
    )
    policy, policy_kwargs = "MlpPolicy", {"net_arch": task.net_arch} if task.net_arch else {}
    if task.own == "DropoutCritics" and name == "sbx":
        policy_kwargs |= {"layer_norm": True, "dropout_rate": 0.01}
    elif task.own == "DropoutCritics":
        policy = importlib.import_module("own_methods").DropoutCritics
    elif task.own == "Encoder":
        policy_kwargs["features_extractor_class"] = importlib.import_module("own_methods").Encoder
    env = make_vec_env(task.env_id, task.n_envs)
    model = algorithm(policy, env, seed=0, device="cpu", policy_kwargs=policy_kwargs, **task.arguments)
    model.learn(_ENDLESS, TurnTaker())


def _train_rltools(task: Task) -> None:
    """Its defaults are SAC with one env, [64,64] and batches of 100."""
    import gymnasium as gym
    from rltools import SAC

    def make() -> gym.Env:
        return gym.wrappers.RescaleAction(gym.make(task.env_id), -1.0, 1.0)

    state = SAC(make, enable_evaluation=False, STEP_LIMIT=100_000).State(0)
    for _ in range(100):  # its warm-up
        state.step()
    go_on = True
    while go_on:
        start = time.perf_counter()
        for _ in range(task.window):
            state.step()
        _connection.send((time.perf_counter() - start, 0))
        go_on = _connection.recv()
