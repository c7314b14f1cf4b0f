"""The training envs as one VecEnv. Calls go from `EnvPool` through the journal to `Hosts`."""

import copy
import itertools
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices, VecEnvObs, VecEnvStepReturn

from rlframe.envs.episodes import MONITOR_METHODS, EpisodeMetrics, EpisodeRecord
from rlframe.envs.factory import Recipe
from rlframe.envs.host import Description, code_of
from rlframe.envs.journal import Journal
from rlframe.envs.monitor_files import read_monitor_files, restore_monitor_files
from rlframe.envs.seeding import GeneratorWatch
from rlframe.envs.spaces import host_action_space, join, zero_based
from rlframe.envs.workers import AnyHost, InProcess, Worker, replies
from rlframe.errors import RunError, UsageError
from rlframe.runs import migrations
from rlframe.snapshot import blobs
from rlframe.snapshot.contents import Kind, kind_of
from rlframe.text import plural

# These methods do not change an env, so they skip the journal. HER calls compute_reward at each update.
_READ_ONLY_METHODS = ("compute_reward", "render", *MONITOR_METHODS)
_NEEDS_A_BATCH = (
    "compute_reward of a goal env must take a batch: HER gave it {} goals, and it {}.\n"
    "Compute over the last axis, as in -np.linalg.norm(achieved_goal - desired_goal, axis=-1)."
)
_MONITOR_ATTRIBUTES = dict(
    zip(("episode_returns", "episode_lengths", "episode_times", "total_steps"), MONITOR_METHODS, strict=True)
)
_MOST_OBJECTS_WATCHED = 10_000


class EnvsUnavailableError(UsageError, AttributeError):
    """`training_env.envs` cannot be given. It is an AttributeError too, so that `hasattr` works."""


class EnvPool(VecEnv):
    """Steps like SB3's DummyVecEnv over Monitor, whatever the number of workers."""

    def __init__(self, recipe: Recipe, n: int, workers: int, seed: int) -> None:
        self.recipe, self.workers = recipe, workers
        self.on_episode: Callable[[dict[str, Any]], None] = lambda episode: None
        self.metrics: EpisodeMetrics | None = None
        self.episodes = EpisodeRecord()
        self.hosts = Hosts(recipe, n, workers, seed)
        self.journal = Journal(self.hosts)
        try:
            self.description = own = self.hosts.build()
            # The spaces are copied, so that sampling random actions never moves an env's own generator.
            seen = zero_based(own.observation_space), host_action_space(own.action_space)
            super().__init__(n, *map(copy.deepcopy, seen))
        except BaseException:
            self.close()
            raise
        self.metadata = own.metadata

    @property
    def envs(self) -> list[gym.Env]:
        """The individual envs, for callbacks that were written for SB3's DummyVecEnv."""
        self.hosts.live_envs()
        return [_MonitoredEnv(self, index) for index in range(self.num_envs)]

    def reset(self) -> VecEnvObs:
        observations, self.reset_infos = self.journal.call("reset", self._seeds, self._options)
        self._reset_seeds()
        self._reset_options()
        if self.metrics:
            self.metrics.start_episodes()
        return observations

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = np.asarray(actions)

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos, reset_infos = self.journal.step(self._actions)
        if self.metrics:
            self.metrics.add(infos, dones)
        for index, reset_info in reset_infos.items():
            self.reset_infos[index] = reset_info
            if episode := infos[index].get("episode"):
                self.on_episode(episode)
                self.episodes.add(index, episode)
        return observations, rewards, dones, infos

    def close(self) -> None:
        self.hosts.close()

    def get_images(self) -> Sequence[np.ndarray | None]:
        return self.env_method("render")

    def has_attr(self, attr_name: str) -> bool:
        return all(self.hosts.ask_envs("has_attr", self._index_list(None), attr_name))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if attr_name in _MONITOR_ATTRIBUTES and not self.has_attr(attr_name):
            return self.env_method(_MONITOR_ATTRIBUTES[attr_name], indices=indices)
        return self.hosts.note_shared(self.hosts.ask_envs("get_attr", self._index_list(indices), attr_name))

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self.journal.call("set_attr", self._index_list(indices), attr_name, value)

    def env_method(
        self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any
    ) -> list[Any]:
        if method_name in MONITOR_METHODS and not self.has_attr(method_name):
            return [getattr(_MonitoredEnv(self, index), method_name)() for index in self._index_list(indices)]
        if method_name == "compute_reward" and len(args) == 3 and self._is_batch_of_goals(args[0]):
            return self._compute_rewards(self._index_list(indices), args, kwargs)
        if method_name in _READ_ONLY_METHODS:
            return self.hosts.ask_envs("env_method", self._index_list(indices), method_name, args, kwargs)
        return list(self.journal.call("env_method", self._index_list(indices), method_name, args, kwargs))

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        if wrapper_class is Monitor:  # SB3 asks in order to know whether infos report episodes
            return [True for _ in self._get_indices(indices)]
        return self.hosts.ask_envs("is_wrapped", self._index_list(indices), wrapper_class)

    def _is_batch_of_goals(self, goals: Any) -> bool:
        goal_space = getattr(self.observation_space, "spaces", {}).get("achieved_goal")
        return goal_space is not None and np.ndim(goals) > len(goal_space.shape)

    def _compute_rewards(self, indices: list[int], batch: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        """HER's call, which explains a `compute_reward` that was written for one goal at a time."""

        def ask(*args: Any) -> list[Any]:
            return self.hosts.ask_envs("env_method", indices, "compute_reward", args, kwargs)

        size = len(batch[0])
        try:
            answers = ask(*batch)
        except (ValueError, TypeError, IndexError) as error:
            ask(*(part[0] for part in batch))  # an error that one goal raises too keeps its traceback
            raise RunError(_NEEDS_A_BATCH.format(size, f"raised {error!r}")) from error
        if wrong := [np.size(rewards) for rewards in answers if np.size(rewards) != size]:
            raise RunError(_NEEDS_A_BATCH.format(size, f"returned {plural(wrong[0], 'reward')}"))
        return answers

    def _index_list(self, indices: VecEnvIndices) -> list[int]:
        return [int(index) % self.num_envs for index in self._get_indices(indices)]


class _MonitoredEnv(gym.Wrapper):
    """One env of a pool, with the methods of the Monitor that a callback expects around it in SB3."""

    _pool: EnvPool
    _index: int

    def __init__(self, pool: EnvPool, index: int) -> None:
        vars(self).update(_pool=pool, _index=index, _cached_spec=None)
        vars(self).update(_action_space=None, _observation_space=None, _metadata=None)

    @property
    def env(self) -> gym.Env:  # type: ignore[override]
        """The env is looked up each time, since a resume may rebuild the envs."""
        return self._pool.hosts.live_envs()[self._index]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._pool.get_attr(name, self._index)[0]

    def __setattr__(self, name: str, value: Any) -> None:
        self._pool.set_attr(name, value, self._index)

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        return self.env.set_wrapper_attr(name, value, force=force)

    def get_episode_rewards(self) -> list[float]:
        return self._pool.episodes.of_env(self._index, "r")

    def get_episode_lengths(self) -> list[int]:
        return self._pool.episodes.of_env(self._index, "l")

    def get_episode_times(self) -> list[float]:
        return self._pool.episodes.of_env(self._index, "t")

    def get_total_steps(self) -> int:
        return sum(self.get_episode_lengths()) + self._pool.hosts.running_scores()[self._index][1]


class Hosts:
    """All the hosts of a pool. Each call is split among them, and their replies are joined.

    Stored journals name `reset`, `step`, `set_attr`, `env_method`, `load`, `carry_over` and `load_format_1`,
    so those methods must keep their names and arguments.
    """

    def __init__(self, recipe: Recipe, n: int, workers: int, seed: int) -> None:
        self._recipe, self.num_envs, self._workers, self._seed = recipe, n, workers, seed
        bounds = [n * index // max(workers, 1) for index in range(max(workers, 1) + 1)]
        self._slices = [slice(*pair) for pair in itertools.pairwise(bounds)]
        self._hosts: list[AnyHost] = []
        self._watch: GeneratorWatch | None = None
        self._is_shared_with_callbacks = self._has_users_code = False
        self._given: dict[int, Any] = {}
        """Objects that a callback has handed to in-process envs, and may go on changing."""
        # Without workers, which start afresh, a rebuild must undo the envs' changes to classes and modules.
        self._code = None if workers else code_of(recipe)
        self.undo_building = self._code.remember() if self._code else lambda: None
        self._redo_callbacks: Callable[[], None] | None = None
        self._blobs: dict[str, bytes] = {}
        """The blobs of the last snapshot, which a worker need not send again."""
        self.vec_wrappers: list[VecEnv] = []
        """The wrappers around the pool. Snapshots hold the file of any VecMonitor among them."""

    def build(self) -> Description:
        for rows in self._slices:
            description = f"envs {rows.start} to {rows.stop - 1} of {self._recipe.spec.id}"
            self._hosts.append(
                Worker.spawn(self._recipe, description) if self._workers else InProcess(self._recipe)
            )
        indices = range(self.num_envs)
        return self._ask("build", [(indices[rows], self._seed + rows.start) for rows in self._slices])[0]

    def rebuild(self) -> None:
        """Replaces the envs with new ones, after a restore that failed."""
        with suppress(Exception):  # the failed attempt may have left an env that cannot even close
            self.close()
        self._hosts = []
        self.undo_building()
        self.build()

    def close(self) -> None:
        while self._hosts:
            self._hosts.pop().close()

    def reset(self, seeds: Sequence[int | None], options: Sequence[Any]) -> tuple[Any, list[dict]]:
        results = self._ask("reset", [(seeds[rows], options[rows]) for rows in self._slices])
        observations, infos = zip(*results, strict=True)
        return join(observations), _chain(infos)

    def step(self, actions: np.ndarray) -> tuple[Any, Any, Any, list[dict], dict[int, dict]]:
        if type(first := self._hosts[0]) is InProcess:
            return first.host.step(actions)
        if len(self._hosts) == 1:
            return first.ask("step", actions)
        results = self._ask("step", [(actions[rows],) for rows in self._slices])
        observations, rewards, dones, infos, resets = zip(*results, strict=True)
        reset_infos = {
            rows.start + row: info
            for rows, own in zip(self._slices, resets, strict=True)
            for row, info in own.items()
        }
        return join(observations), join(rewards), join(dones), _chain(infos), reset_infos

    def running_scores(self) -> list[tuple[float, int]]:
        return _chain(self._ask_all("running_scores"))

    def live_envs(self) -> list[gym.Env]:
        """The env objects themselves, for a callback. The journal does not see changes made through them."""
        if self._workers or (envs := self._hosts[0].ask("gym_envs")) is None:
            place = "run in workers" if self._workers else "are the rows of a vector env"
            other_fix = ", or set env.workers=0" if self._workers else ""
            raise EnvsUnavailableError(
                f"training_env.envs is not available, since the envs of {self._recipe.spec.id} {place}. Use "
                f"training_env.get_attr, set_attr and env_method{other_fix}."
            )
        self._is_shared_with_callbacks = True
        return list(envs)

    def set_attr(self, indices: list[int], name: str, value: Any) -> None:
        self.note_shared([value], is_given=True)
        self.ask_envs("set_attr", indices, name, value, record=True)

    def env_method(self, indices: list[int], name: str, args: Any, kwargs: dict[str, Any]) -> list[Any]:
        self.note_shared([*args, *kwargs.values()], is_given=True)
        return self.ask_envs("env_method", indices, name, args, kwargs, record=True)

    def ask_envs(self, method: str, indices: list[int], *args: Any, record: bool = False) -> list[Any]:
        """Sends `Host.call_envs` to the hosts of these envs. Returns an answer for each index, in order."""
        asked, order = [], []
        for host, rows in zip(self._hosts, self._slices, strict=True):
            if own := [index for index in indices if rows.start <= index < rows.stop]:
                host.send("call_envs", method, [index - rows.start for index in own], args, record)
                asked.append(host)
                order += own
        answers = dict(zip(order, _chain(replies(asked)), strict=True))
        return [answers[index] for index in indices]

    def note_shared(self, values: list[Any], is_given: bool = False) -> list[Any]:
        """Notes that a callback and an in-process env now both hold `values`, and returns the values.

        A callback can change a mutable one without a call, so a replay that differs is then not the env's
        fault. `is_given` says that the callback is handing the values to the env.
        """
        for value in () if self._workers else values:
            if kind_of(value) is not Kind.ATOM:
                self._is_shared_with_callbacks = True
                if is_given:
                    self._given[id(value)] = value
        if len(self._given) > _MOST_OBJECTS_WATCHED + 4 * self.num_envs:
            self.given_objects()
        return values

    def start(self) -> GeneratorWatch | None:
        """Takes the snapshots' baselines. Returns a watch if envs may use the learner's generators."""
        if self._redo_callbacks:  # after a rebuild: what callbacks set on the env's class as they started
            self._redo_callbacks()
        elif self._code:
            self._redo_callbacks = self._code.remember(only_atoms=True)
        self._has_users_code, uses_torch = self._ask_all("start")[0]
        self._watch = GeneratorWatch(uses_torch) if self._has_users_code and not self._workers else None
        return self._watch

    def snapshot(self) -> dict[str, Any]:
        """What has changed in the envs since `start`.

        The key "unsaved" lists what the snapshot is known to lack, and "draws" says whether the envs use the
        global random generators.
        """
        hosts = self._ask("snapshot", [(set(self._blobs),)] * len(self._hosts))
        for host in hosts:
            host["objects"]["blobs"] = blobs.filled_in(host["objects"]["blobs"], self._blobs)
        self._blobs = {name: blob for host in hosts for name, blob in host["objects"]["blobs"].items()}
        if not self._workers:  # the learner shares the generators, so the journal records them per call
            hosts[0]["generators"] = None
        draws = any(host["generators"] for host in hosts) or bool(self._watch and self._watch.has_seen_draws)
        shares_state = any(host["objects"]["shares_state"] for host in hosts)
        return {
            "hosts": hosts,
            "workers": self._workers,
            "unsaved": _chain(host["unsaved"] for host in hosts),
            "draws": draws,
            "is_stock": not self._has_users_code,
            "shares_state": shares_state,
            "is_shared": shares_state or self._is_shared_with_callbacks,
            "monitor_files": read_monitor_files(self.vec_wrappers),
        }

    def load(self, snapshot: dict[str, Any]) -> None:
        """Puts the envs into the snapshot's state."""
        self._load(snapshot, "load")

    def correct_after_replay(self, snapshot: dict[str, Any]) -> None:
        """After a replay up to `snapshot`, applies the changes that were made without a recorded call."""
        self._load(snapshot, "after_replay")

    def carry_over(self, snapshot: dict[str, Any]) -> None:
        """Loads what outlasts a reset, such as a curriculum's level, without stepping the envs."""
        self._load(snapshot, "carry_over")

    def unseeded_generators(self, snapshot: dict[str, Any]) -> list[str]:
        """The names of the envs' generators that started from another state in the snapshot's process."""
        return _chain(self._ask("unseeded_generators", [(hosts,) for hosts in self._sources(snapshot)]))

    def load_format_1(self, state: dict[str, Any]) -> None:
        self._ask("load_format_1", migrations.old_envs_by_host(state, self._slices, self._workers))

    def layers(self) -> dict[str, Any]:
        """The envs and wrappers that are in this process, by name."""
        return {} if self._workers else self._hosts[0].ask("layers")

    def given_objects(self) -> dict[tuple[str, str], Any]:
        """The objects that callbacks gave to envs and that envs still hold, by layer name and attribute."""
        layers = self.layers() if self._given else {}
        held = {
            (name, key): value
            for name, layer in layers.items()
            for key, value in vars(layer).items()
            if id(value) in self._given
        }
        self._given = {id(value): value for value in held.values()}
        return held

    def reattach_given_objects(self, objects: dict[tuple[str, str], Any]) -> None:
        """Gives the envs the objects that the restored callbacks hold, in place of a replay's copies."""
        layers = self.layers()
        for (name, key), value in objects.items():
            if name in layers:
                vars(layers[name])[key] = self._given[id(value)] = value

    def _load(self, snapshot: dict[str, Any], how: str) -> None:
        is_alike = snapshot["workers"] == self._workers
        self._is_shared_with_callbacks |= snapshot["is_shared"]
        requests = [
            (hosts, hosts[0]["generators"] if is_alike else None, how) for hosts in self._sources(snapshot)
        ]
        self._ask("load", requests)
        restore_monitor_files(self.vec_wrappers, snapshot.get("monitor_files", {}))

    def _sources(self, snapshot: dict[str, Any]) -> list[list[dict[str, Any]]]:
        """For each host, the saved hosts' snapshots that may hold its envs."""
        hosts = snapshot["hosts"]
        return [[host] for host in hosts] if len(hosts) == len(self._hosts) else [hosts] * len(self._hosts)

    def _ask(self, method: str, arguments: Iterable[tuple[Any, ...]]) -> list[Any]:
        for host, own in zip(self._hosts, arguments, strict=True):
            host.send(method, *own)
        return replies(self._hosts)

    def _ask_all(self, method: str) -> list[Any]:
        return self._ask(method, [()] * len(self._hosts))


def _chain(lists: Iterable[Iterable[Any]]) -> list[Any]:
    return list(itertools.chain.from_iterable(lists))
