"""Trials play random actions in a throwaway env, to learn how it behaves before a run depends on it.

The functions that take a `Host` run through `Host.apply`, usually in another process. They must not need
torch.
"""

import copy
import math
import os
import signal
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, Literal, NamedTuple, cast

import numpy as np
from gymnasium import spaces

from rlframe.envs.factory import Recipe
from rlframe.envs.host import Host
from rlframe.envs.journal import digest
from rlframe.envs.seeding import preserving_globals, seed_globals
from rlframe.envs.spaces import host_action_space, join, row_of, select_rows, zero_based
from rlframe.envs.validation import EnvError
from rlframe.envs.vector.base import RESET_STEP
from rlframe.envs.workers import IsolatedHosts, Worker
from rlframe.envs.wrappers import SeedEveryReset
from rlframe.errors import RunError
from rlframe.snapshot.contents import STATE, Kind
from rlframe.snapshot.tracking import ObjectWalk
from rlframe.text import plural

_COMPARED_STEPS = 1_000  # of each episode that `find_next_task` compares
_SAMPLE_EPISODES, _SAMPLE_STEPS, _SAMPLE_SECONDS = 100, 50, 10.0  # the limits of `random_episodes`
_CHECK_EPISODES, _CHECK_STEPS, _CHECK_SECONDS = 3, 3_000, 2.0  # the limits of `check_api`


class Episode(NamedTuple):
    """A summary of an episode of random actions. The first four fields are digests."""

    start: int
    observations: int
    scores: int
    infos: int
    steps: int
    end: Literal["terminated", "truncated", "refused"] | None
    """None if the episode was still going on, and "refused" if a step raised."""


class RandomPlayer:
    """Plays the same sequence of random actions in each episode, and summarises the first row's replies."""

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
        start, observed, scores, infos_digest, steps, _ = self.episode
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
            info.pop("episode", None)  # a Monitor adds the time, which never repeats
        score = ended["r"] if ended else self._host.running_scores()[0][0]
        # After the last step, `observations` belong to the next episode.
        observed = digest(infos[0].get("terminal_observation") if ended else observations, observed)
        self.episode = Episode(
            start, observed, digest(score, scores), digest(infos, infos_digest), steps + 1, None
        )
        if ended:
            is_truncated = infos[0].get("TimeLimit.truncated")
            self.episode = self.episode._replace(end="truncated" if is_truncated else "terminated")

    def finish(self, steps: int, seconds: float = math.inf) -> Episode:
        """Steps until the episode ends or reaches one of these limits."""
        deadline = time.monotonic() + seconds
        while not self.episode.end and self.episode.steps < steps and time.monotonic() < deadline:
            self.step()
        return self.episode

    @contextmanager
    def _timed(self) -> Iterator[None]:
        """Lets SIGALRM end this process after `env.step_timeout`, even inside native code."""
        if seconds := self._host.recipe.step_timeout:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.setitimer(signal.ITIMER_REAL, seconds)
        try:
            yield
        finally:
            if seconds:
                signal.setitimer(signal.ITIMER_REAL, 0)


class EnvGenerators:
    """Every random generator that an env can draw from, to tell their effect from that of other state."""

    def __init__(self, host: Host) -> None:
        tracked = ObjectWalk(host.layers(), {}, {}).tracked.values()
        self._generators = [each for each in tracked if each and each.kind is Kind.GENERATOR]

    @contextmanager
    def preserved(self) -> Iterator[None]:
        states = [generator.read()[STATE] for generator in self._generators]
        with preserving_globals():
            yield
        for generator, state in zip(self._generators, states, strict=True):
            generator.write(STATE, state)


def random_actions(host: Host, seed: int = 0) -> Iterator[np.ndarray]:
    """Yields batches of random actions, which respect the env's action masks if it has any."""
    space, rows = copy.deepcopy(host_action_space(host.env_description.action_space)), range(host.rows)
    space.seed(seed)
    is_masked = isinstance(space, spaces.Discrete) and host.call_envs("has_attr", [0], ("action_masks",))[0]
    while True:
        masks = (
            host.call_envs("env_method", rows, ("action_masks", (), {})) if is_masked else [None] * len(rows)
        )
        yield np.array([space.sample(None if mask is None else np.array(mask, np.int8)) for mask in masks])


def build_and_play(host: Host, rows: int, steps: int | None) -> Episode | None:
    """Builds the env and plays a few steps, to raise any EnvError early. With `steps=None`, only builds."""
    with warnings.catch_warnings(action="ignore"):
        host.build(range(rows), 0)
        if steps is None:
            return None
        player = RandomPlayer(host)
        player.reset(0)
        return player.finish(steps)


def play_episodes(
    host: Host, rows: int, plan: Sequence[Sequence[int | None]], steps: int
) -> list[Episode | None]:
    """Plays one episode for each entry of `plan`, after resetting with each seed in that entry.

    An episode is None if a reset raised.
    """
    episodes: list[Episode | None] = []
    with warnings.catch_warnings(action="ignore"):
        host.build(range(rows), 0)
        player = RandomPlayer(host)
        for seeds in plan:
            try:
                for seed in seeds:
                    player.reset(seed)
                episodes.append(player.finish(steps))
            except Exception:  # such as a Monitor that allows no early reset
                episodes.append(None)
    return episodes


def play_unseeded(host: Host, rows: int, resets: int, play_first: bool) -> Episode | None:
    """Plays an episode from a reset without a seed, always with the same random numbers.

    Before it come a seeded reset, an episode if `play_first`, and `resets` resets without a seed. Returns
    None if a reset raised, or if a vector env hides its envs and so their generators.
    """
    with warnings.catch_warnings(action="ignore"), suppress(Exception):
        host.build(range(rows), 0)
        if host.gym_envs():
            player = RandomPlayer(host)
            player.reset(0)
            with EnvGenerators(host).preserved():
                if play_first:
                    player.finish(_COMPARED_STEPS)
                for _ in range(resets):
                    player.reset(None)
            player.reset(None)
            return player.finish(_COMPARED_STEPS)
    return None


# What evaluation needs to know


class NextTask(Enum):
    """What moves an env on to a different task.

    Each evaluation episode has a new env. If the seed does not decide the task, as when each reset takes the
    next row of a dataset, all those envs would play the same first task.
    """

    SEED = auto()
    RESET = auto()
    UNSEEDED_RESET = auto()
    """Only a reset without a seed does. A reset with a seed goes back to the first task."""
    EPISODE = auto()
    """Only playing an episode does, so evaluation plays its episodes one after another in one env."""
    UNSEEDED_EPISODE = auto()
    """As for EPISODE, but a reset with a seed goes back to the first task."""


def find_next_task(hosts: IsolatedHosts, rows: int, episodes: int) -> NextTask:
    """Compares an env's first episode with later ones, up to `episodes`, for the same seed and actions."""

    def play(*plan: Sequence[int | None]) -> list[Episode | None]:
        with hosts.trial(play_episodes, rows, plan, _COMPARED_STEPS) as played:
            return list(played)

    def unseeded_after(resets: int, play_first: bool = False) -> Episode | None:
        with hosts.trial(play_unseeded, rows, resets, play_first) as episode:
            return cast(Episode | None, episode)

    skips = sorted({1, min(2, episodes - 1), episodes - 1})
    # A later episode follows the env's own reset at the end of the one before, which also counts as a skip.
    first, *later, other_seed, unseeded = play([0], [0], [0, 0], [0] * episodes, [1], [0, None])
    if first is None:
        return NextTask.SEED
    if any(episode not in (None, first) for episode in later):
        if any(play([0] * (count + 1))[0] not in (None, first) for count in skips):
            return NextTask.RESET
        if any(_differ(first, episode) for episode in later) and not hosts.recipe.is_vector:
            return NextTask.EPISODE
    if not _differ(first, other_seed) and _differ(first, unseeded) and not hosts.recipe.is_vector:
        return NextTask.UNSEEDED_RESET
    # The seed may set only the noise, so compare episodes that draw the same random numbers.
    if reference := unseeded_after(0):
        if any(_differ(reference, unseeded_after(count)) for count in skips if count):
            return NextTask.UNSEEDED_RESET
        if not hosts.recipe.is_vector and _differ(reference, unseeded_after(0, play_first=True)):
            return NextTask.UNSEEDED_EPISODE
    return NextTask.SEED


def find_own_limit(hosts: IsolatedHosts, rows: int, longer_than: int, most_steps: int) -> int | None:
    """The length of an episode of random actions, if it ends at an undeclared time limit."""
    with hosts.trial(play_episodes, rows, [[0]], most_steps) as (episode,):
        if episode and (episode.end == "truncated" or (episode.end and episode.steps > longer_than)):
            return int(episode.steps)
    return None


def _differ(first: Episode, other: Episode | None) -> bool:
    """Whether two episodes differ in their observations or rewards."""
    return other is not None and (first.observations, first.scores) != (other.observations, other.scores)


# Samples of observations


def random_episodes(recipe: Recipe, n: int) -> list[Any]:
    """Plays short episodes of random actions in a new process, and returns each one's observations.

    `n` is `env.n`, which only a vector env is built with.
    """
    rows = range(n if recipe.is_vector else 1)
    episodes: list[Any] = []
    with closing(Worker.spawn(recipe, recipe.spec.id, {})) as worker:
        actions = host_action_space(worker.ask("build", rows, 0).action_space)
        actions.seed(0)
        deadline = time.monotonic() + _SAMPLE_SECONDS
        while len(episodes) < _SAMPLE_EPISODES and time.monotonic() < deadline:
            seeds = [len(episodes) * len(rows) + row for row in rows]
            observed = [worker.ask("reset", seeds, [None] * len(rows))[0]]
            for _ in range(_SAMPLE_STEPS):
                observations, _, dones, *_ = worker.ask("step", np.array([actions.sample() for _ in rows]))
                if dones[0]:
                    break
                observed.append(observations)
            episodes.append(join([select_rows(each, slice(1)) for each in observed]))
    return episodes


# The `check` command


@dataclass(frozen=True)
class Verdict:
    """One line of the report that `check` prints."""

    outcome: Literal["ok", "note", "FAIL"]
    finding: str
    fix: str | None = None


@dataclass(frozen=True)
class Trial:
    """The result of `check_api`, with the counts for one env."""

    verdict: Verdict
    steps: int = 0
    episodes: int = 0
    seconds: float = 0.0


def check_api(recipe: Recipe, n: int) -> Trial:
    """Tests that the env follows Gymnasium's API. `n` is `env.n`, which only a vector env is built with."""
    try:
        return _in_new_process(recipe, _try_api, n)
    except EnvError as mistake:
        return Trial(Verdict("FAIL", mistake.finding, mistake.fix))
    except RunError as error:
        finding, _, fix = str(error).partition("\n")
        return Trial(Verdict("FAIL", finding, fix or None))


def check_repeats(recipe: Recipe, n: int, steps: int) -> Verdict:
    """Tests that the env gives the same replies in new processes, and finds the cause if it does not."""
    own_seed = os.environ.get("PYTHONHASHSEED", "random")
    hash_seeds = ["1", "2", "3"] if own_seed == "random" else [own_seed]

    def replies(recipe: Recipe, hash_seed: str = hash_seeds[0]) -> list[int]:
        return list(_in_new_process(recipe, _digests_of_replies, n, steps, PYTHONHASHSEED=hash_seed))

    if (first := replies(recipe)) != (second := replies(recipe)):
        seeded = replace(recipe, wrappers=[SeedEveryReset, *recipe.wrappers])
        if first[0] == second[0] and not recipe.is_vector and replies(seeded) == replies(seeded):
            finding = "it takes fresh entropy at each reset that has no seed"
            return Verdict("FAIL", finding, "Set env.seed_resets=true.")
        when = "its first observation differs" if first[0] != second[0] else "its steps differ"
        return Verdict(
            "FAIL",
            f"{when} between two processes, for one seed",
            "Call super().reset(seed=seed) in reset, and draw every random number from self.np_random, not "
            "from an unseeded generator or the clock. For hardware, set env.restore=reset.",
        )
    if any(replies(recipe, other) != first for other in hash_seeds[1:]):
        return Verdict(
            "FAIL",
            "it depends on hash order, which differs between processes",
            "Sort each set before iterating over it, or export PYTHONHASHSEED=0 wherever you start rlframe.",
        )
    return Verdict("ok", f"new processes give the same replies to {plural(len(first), 'call')}")


def _in_new_process(recipe: Recipe, function: Callable[..., Any], *args: Any, **variables: str) -> Any:
    with closing(Worker.spawn(recipe, recipe.spec.id, variables)) as worker:
        return worker.ask("apply", function, *args)


def _start(host: Host, n: int) -> Any:
    """Builds the env, and returns its first observations."""
    rows = range(n if host.recipe.is_vector else 1)
    host.build(rows, 0)
    return host.reset(rows, [None] * len(rows))[0]


def _digests_of_replies(host: Host, n: int, steps: int) -> list[int]:
    digests = [digest(_start(host, n))]
    for step, action in zip(range(steps), random_actions(host), strict=False):
        *reply, infos, _ = host.step(action)
        digests.append(digest([reply, [info.get("terminal_observation") for info in infos]]))
        if step == steps // 2:
            digests.append(digest(host.reset([None] * len(infos), [None] * len(infos))[0]))
    return digests


def _try_api(host: Host, n: int) -> Trial:
    """Plays a few episodes, and counts the first row's steps and episodes."""
    observations = _start(host, n)
    space = zero_based(host.env_description.observation_space)
    began, steps, episodes, note = time.perf_counter(), 0, 0, None
    for action in random_actions(host):
        if not note and not _is_within(row_of(observations, 0), space):
            note = Verdict("note", "an observation lies outside observation_space", "Widen its bounds.")
        if (
            steps >= _CHECK_STEPS
            or episodes >= _CHECK_EPISODES
            or time.perf_counter() - began > _CHECK_SECONDS
        ):
            break
        observations, _, dones, infos, _ = host.step(action)
        steps, episodes = steps + 1, episodes + bool(dones[0] and RESET_STEP not in infos[0])
    seconds = (time.perf_counter() - began) / host.rows
    if not episodes:
        fix = "If it should have, set env.kwargs.max_episode_steps."
        note = Verdict("note", f"no episode ended in {plural(steps, 'step')}", fix)
    verdict = note or Verdict("ok", f"{plural(steps, 'step')} and {plural(episodes, 'episode')} were sound")
    return Trial(verdict, steps, episodes, seconds)


def _is_within(observation: Any, space: spaces.Space) -> bool:
    if isinstance(space, spaces.Dict):
        return all(_is_within(observation[key], space[key]) for key in space)
    if space.shape is None:
        return True
    return bool(space.contains(np.asarray(observation, space.dtype).reshape(space.shape)))
