"""Playing random actions in a spare env, to learn how it behaves before a run depends on it.

The functions that take a host are meant for `Host.apply`, in a process that is thrown away afterwards.
"""

import copy
import math
import signal
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Literal, NamedTuple

import numpy as np
from gymnasium import spaces

from rlframe.envs.batches import zero_based
from rlframe.envs.host import Host
from rlframe.envs.journal import digest
from rlframe.envs.mistakes import EnvError
from rlframe.envs.seeding import preserving_globals, seed_globals
from rlframe.snapshot.contents import STATE, Kind
from rlframe.snapshot.walk import Walk

Neighbour = Literal["absent", "idle", "first", "interleaved"]
"""What a second copy in the same process does while an env plays its episode."""


class Episode(NamedTuple):
    """What an env replied to random actions. The first four fields are digests."""

    start: int
    observations: int
    scores: int
    infos: int
    steps: int
    end: Literal["terminated", "truncated", "refused"] | None
    """None if the episode was still going on, and "refused" if a step raised."""


class Player:
    """Plays the same random actions in each episode of a host's first env."""

    def __init__(self, host: Host, action_seed: int = 0) -> None:
        self._host, self._rows, self._action_seed = host, range(host.rows), action_seed

    def reset(self, seed: int | None) -> None:
        if seed is not None:
            seed_globals(seed)
        seeds = [None if seed is None else seed + row for row in self._rows]
        with self._timed():
            observations, infos = self._host.reset(seeds, [None] * len(seeds))
        self.episode = Episode(digest(observations), digest(observations), 0, digest(infos), 0, None)
        self._actions = random_actions(self._host, self._action_seed)

    def step(self) -> None:
        start, seen, scores, told, steps, _ = self.episode
        try:
            with self._timed():
                observations, _, _, infos, _ = self._host.step(next(self._actions))
        except EnvError:
            raise
        except Exception:  # an env may refuse a random action, and training meets any other error itself
            self.episode = self.episode._replace(end="refused")
            return
        ended = infos[0].pop("episode", None)
        for info in infos[1:]:
            info.pop("episode", None)  # a Monitor's holds the time
        score = ended["r"] if ended else self._host.running_scores()[0][0]
        # After the last step, `observations` belong to the next episode.
        seen = digest(infos[0].get("terminal_observation") if ended else observations, seen)
        self.episode = Episode(start, seen, digest(score, scores), digest(infos, told), steps + 1, None)
        if ended:
            is_truncated = infos[0].get("TimeLimit.truncated")
            self.episode = self.episode._replace(end="truncated" if is_truncated else "terminated")

    def finish(self, steps: int, seconds: float = math.inf) -> Episode:
        deadline = time.monotonic() + seconds
        while not self.episode.end and self.episode.steps < steps and time.monotonic() < deadline:
            self.step()
        return self.episode

    @contextmanager
    def _timed(self) -> Iterator[None]:
        """SIGALRM ends this process after env.step_timeout, even inside native code."""
        if seconds := self._host.recipe.step_timeout:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.setitimer(signal.ITIMER_REAL, seconds)
        try:
            yield
        finally:
            if seconds:
                signal.setitimer(signal.ITIMER_REAL, 0)


def random_actions(host: Host, seed: int = 0) -> Iterator[np.ndarray]:
    """For each row, and legal if the env has action masks."""
    space, rows = copy.deepcopy(zero_based(host.env_description.action_space)), range(host.rows)
    space.seed(seed)
    is_masked = isinstance(space, spaces.Discrete) and host.has_attr([0], "action_masks")[0]
    while True:
        masks = host.env_method(rows, "action_masks", (), {}) if is_masked else [None] * len(rows)
        yield np.array([space.sample(None if mask is None else np.array(mask, np.int8)) for mask in masks])


def build_and_play(host: Host, rows: int, steps: int | None) -> Episode | None:
    """Raises for the mistakes that an env's first steps show. With no `steps`, it only builds the env."""
    with warnings.catch_warnings(action="ignore"):
        host.build(range(rows), 0)
        if steps is None:
            return None
        player = Player(host)
        player.reset(0)
        return player.finish(steps)


def play_episodes(
    host: Host, rows: int, plan: Sequence[Sequence[int | None]], steps: int
) -> list[Episode | None]:
    """For each entry of `plan`, resets with each of its seeds and then plays. None where a reset raised."""
    episodes: list[Episode | None] = []
    with warnings.catch_warnings(action="ignore"):
        host.build(range(rows), 0)
        player = Player(host)
        for seeds in plan:
            try:
                for seed in seeds:
                    player.reset(seed)
                episodes.append(player.finish(steps))
            except Exception:  # such as a Monitor that allows no early reset
                episodes.append(None)
    return episodes


def play_beside_a_copy(host: Host, neighbour: Neighbour, steps: int, seconds: float = math.inf) -> Episode:
    """The first episode of an env that has a second copy in its process."""
    with warnings.catch_warnings(action="ignore"), closing(Host(host.recipe)) as other_host:
        host.build(range(1), 0)
        player, generators = Player(host), _Generators(host)
        if neighbour == "absent":
            player.reset(0)
            return player.finish(steps, seconds)
        with generators.preserved():
            other_host.build(range(1), 1)
            other = Player(other_host, action_seed=1)
            if neighbour == "first":
                other.reset(1)
                other.finish(steps)
        player.reset(0)
        if neighbour != "interleaved":
            return player.finish(steps)
        generators = _Generators(host)  # the reset may have made more
        with generators.preserved():
            other.reset(1)
        while not player.episode.end and player.episode.steps < steps:
            if not other.episode.end:
                with generators.preserved():
                    other.step()
            player.step()
        return player.episode


class _Generators:
    """All that an env can draw from. Copies that share only a random generator do each other no harm."""

    def __init__(self, host: Host) -> None:
        tracked = Walk(host.layers(), {}, {}).tracked.values()
        self._generators = [each for each in tracked if each and each.kind is Kind.GENERATOR]

    @contextmanager
    def preserved(self) -> Iterator[None]:
        states = [generator.read()[STATE] for generator in self._generators]
        with preserving_globals():
            yield
        for generator, state in zip(self._generators, states, strict=True):
            generator.write(STATE, state)
