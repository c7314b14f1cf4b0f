"""A million Atari transitions as compressed frames, beside SB3's buffer and sb3-extra-buffers.

.venv/bin/pip install --no-deps sb3-extra-buffers zstd    # optional
.venv/bin/python scripts/benchmarks/frames.py [buffers | training] [GAME ...]

Needs Linux and the atari extra. A game is played at random for 5,000 steps, and that recording is added over
and over. Frames are shared only between neighbouring steps, so the repeats save nothing.
"""

import ctypes
import io
import itertools
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback

import rlframe
from rlframe.algos.build import algorithm_class
from rlframe.buffers import storage
from rlframe.buffers.rows import bytes_in_use, codecs_for, row_arrays, storing_frames
from rlframe.config.compose import compose_job
from rlframe.envs.factory import make_recipe
from rlframe.envs.pool import EnvPool
from rlframe.envs.vec_wrappers import wrap_for_training
from rlframe.runs.provenance import processor

GAMES = ("Pong", "Breakout", "MsPacman")
RECORDED, CAPACITY, RIVALS_CAPACITY, BETWEEN_CHECKPOINTS = 5_000, 1_000_000, 10_000, 10_000


def record(game: str) -> tuple[Any, list[tuple]]:
    settings = compose_job(["algo=dqn", f"env.id=ALE/{game}-v5"]).settings
    with closing(
        wrap_for_training(
            EnvPool(make_recipe(settings.env), 1, 0, seed=0), settings, algorithm_class(settings)
        )
    ) as env:
        env.seed(0)
        steps, observations, generator = [], env.reset(), np.random.default_rng(0)
        for _ in range(RECORDED):
            actions = generator.integers(env.action_space.n, size=1)
            following, rewards, dones, infos = env.step(actions)
            following = np.ascontiguousarray(following)
            last = infos[0]["terminal_observation"][None] if dones[0] else following
            steps.append((observations, last, actions, rewards, dones, [{}]))
            observations = following
    return env, steps


def resident() -> int:
    ctypes.CDLL(None).malloc_trim(0)
    return psutil.Process().memory_info().rss


def timed(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def add(buffer: ReplayBuffer, steps: Iterator[tuple], count: int) -> None:
    for step in itertools.islice(steps, count):
        buffer.add(*step)


def speeds(buffer: ReplayBuffer, steps: Iterator[tuple]) -> str:
    """Over one whole recording."""
    adding = statistics.median(timed(lambda: add(buffer, steps, RECORDED // 5)) for _ in range(5))
    sampling = statistics.median(timed(lambda: buffer.sample(32)) for _ in range(200))
    return f"add {5e6 * adding / RECORDED:.0f} µs, sample {1e3 * sampling:.1f} ms"


def of_frames(env: Any) -> ReplayBuffer:
    with storing_frames(codecs_for(env, 0), lambda _: True):
        return ReplayBuffer(CAPACITY, env.observation_space, env.action_space, "cpu")


def compare_buffers(game: str) -> None:
    env, recording = record(game)
    steps, before = itertools.cycle(recording), resident()
    buffer = of_frames(env)
    add(buffer, steps, CAPACITY // 10)
    print(f"{game}\n  frames at 100k     {speeds(buffer, steps)}")
    add(buffer, steps, CAPACITY - buffer.size())
    memory = f"{(resident() - before) / 1e9:.2f} GB of memory (logged as {bytes_in_use(buffer) / 1e9:.2f})"
    print(f"  frames at 1M       {speeds(buffer, steps)}, {memory}")
    with tempfile.TemporaryDirectory() as name:
        folder, end = Path(name), CAPACITY + buffer.pos
        first = storage.write_rows(folder, row_arrays(buffer), end, None)
        disk = sum(file.stat().st_size for file in folder.iterdir())
        add(buffer, steps, BETWEEN_CHECKPOINTS)
        index = storage.write_rows(folder, row_arrays(buffer), end + BETWEEN_CHECKPOINTS, first)
        written = sum(file.stat().st_size for file in folder.iterdir()) - disk + len(str(index.to_json()))

        def resume() -> None:
            assert all(storage.is_intact(folder, segment) for segment in index.segments)
            files = ((each, io.BytesIO((folder / each.file).read_bytes())) for each in index.segments)
            storage.read_rows(row_arrays(of_frames(env)), index, files, index.start, at=0)

        print(
            f"    disk {disk / 1e9:.2f} GB, checkpoint {written / 1e6:.1f} MB, resume {timed(resume):.1f} s"
        )
    for name, rival in rivals(env):
        add(buffer := rival(), steps, RIVALS_CAPACITY)
        images = [buffer.observations, buffer.next_observations]
        size = sum(sum(map(len, each.flat)) if each.dtype == object else each.nbytes for each in images)
        print(f"  {name:<18} {speeds(buffer, steps)}, {size / RIVALS_CAPACITY / 1e3:.2f} GB for 1M")


def rivals(env: Any) -> Iterator[tuple[str, Callable[[], ReplayBuffer]]]:
    arguments = RIVALS_CAPACITY, env.observation_space, env.action_space, "cpu"
    yield "SB3", lambda: ReplayBuffer(*arguments)
    if find_spec("sb3_extra_buffers"):
        from sb3_extra_buffers.compressed import CompressedReplayBuffer, find_buffer_dtypes

        own = find_buffer_dtypes(env.observation_space.shape, np.uint8, "zstd1")
        yield (
            "sb3-extra-buffers",
            lambda: CompressedReplayBuffer(*arguments, dtypes=own, compression_method="zstd1"),
        )


class TakingTurns(BaseCallback):
    """Gives one DQN run a plain copy of its buffer, and lets it train on each in turn."""

    def _on_training_start(self) -> None:
        model = self.model
        self.buffers = [
            model.replay_buffer,
            ReplayBuffer(model.buffer_size, model.observation_space, model.action_space),
        ]
        self.collect, model.collect_rollouts = model.collect_rollouts, self.collect_for_one
        self.turn, self.began = 0, time.perf_counter()

    def collect_for_one(self, *args: Any, replay_buffer: Any, **kwargs: Any) -> Any:
        if self.model.num_timesteps > self.model.learning_starts + 100:
            turns[self.turn].append(time.perf_counter() - self.began)
        self.turn, self.began = 1 - self.turn, time.perf_counter()
        self.model.replay_buffer = self.buffers[self.turn]
        return self.collect(*args, replay_buffer=self.model.replay_buffer, **kwargs)

    def _on_step(self) -> bool:
        return True


turns: list[list[float]] = [[], []]


def compare_training(game: str) -> None:
    """A turn is four steps and one update on one thread."""
    overrides = (
        f"algo=dqn env.id=ALE/{game}-v5 threads=1 algo.learning_starts=1500 total_timesteps=2400 callbacks=[]"
    )
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        rlframe.train(f"{overrides} +callbacks.turns._target_={__name__}.TakingTurns output_dir={folder}")
    frames, plain = map(statistics.median, turns)
    print(
        f"{game}: {1e3 * frames:.1f} ms on frames, {1e3 * plain:.1f} ms on SB3's, {frames / plain - 1:+.1%}"
    )


if __name__ == "__main__":
    print(processor())
    parts = {"buffers": compare_buffers, "training": compare_training}
    games = [word for word in sys.argv[1:] if word not in parts] or GAMES
    for part, game in itertools.product([word for word in sys.argv[1:] if word in parts] or parts, games):
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            pool.submit(parts[part], game).result()
