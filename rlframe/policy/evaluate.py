"""Evaluating a policy: episodes side by side in separate envs, from the same start states each time."""

import logging
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from sb3_contrib import MaskablePPO
from sb3_contrib.common.maskable.utils import get_action_masks
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from rlframe.algos.generators import preserving_generators, seed_generators
from rlframe.config.schema import MAX_ENVS, EnvSettings, EvalSettings
from rlframe.config.targets import locate
from rlframe.envs.episodes import EpisodeMetrics, mean_of
from rlframe.envs.factory import make_recipe
from rlframe.envs.isolated import EpisodePool, IsolatedHosts, VectorEpisodePool
from rlframe.envs.rendering import first_frame
from rlframe.envs.seeding import preserving_globals
from rlframe.envs.vec_wrappers import wrap_frozen
from rlframe.snapshot import Baseline
from rlframe.snapshot.contents import CONTENT
from rlframe.snapshot.walk import OwnCode

log = logging.getLogger(__name__)

_BATCH = 20
_SUCCESS, _CUT = "successes", "episode"  # names that no key of env.metrics may have


@dataclass
class Scores:
    returns: list[float] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    successes: list[bool] = field(default_factory=list)
    """Empty unless the env reports `is_success`."""
    metrics: dict[str, list[float]] = field(default_factory=dict)
    are_all_cut: bool = False

    @property
    def mean_metrics(self) -> dict[str, float | None]:
        """None for one that no episode had a finite value of, since JSON has no other way to say that."""
        means = {name: mean_of(values) for name, values in self.metrics.items()}
        return {name: mean if np.isfinite(mean) else None for name, mean in means.items()}

    @property
    def mean_return(self) -> float:
        return float(np.mean(self.returns))

    @property
    def success_rate(self) -> float | None:
        return float(np.mean(self.successes)) if self.successes else None


class Evaluator:
    """Episode i starts from `seed + i`, in a new env. Make it before any env is built in this process."""

    def __init__(
        self,
        env: EnvSettings,
        settings: EvalSettings,
        seed: int,
        workers: int,
        max_envs: int | None = None,
        *,
        warn: bool = True,
    ) -> None:
        self._env, self._settings, self._seed = env, settings, seed
        self._warned_of_cut = not warn
        recipe = make_recipe(env, for_eval=True)
        # Gymnasium's checker would say the same again in each episode's process.
        recipe = replace(recipe, spec=replace(recipe.spec, disable_env_checker=True))
        # Asking for a worker for each env may mean that the simulator allows no more instances.
        usual = MAX_ENVS if recipe.is_vector else env.n if env.workers == env.n else _BATCH
        self._max_envs = max_envs or usual
        self._hosts = IsolatedHosts(recipe, f"an evaluation of {recipe.spec.id}", in_parallel=workers > 0)

    @cached_property
    def pool(self) -> EpisodePool:
        rows = min(self._settings.episodes, _BATCH)
        if not self._hosts.recipe.is_vector:
            return EpisodePool(self._hosts, rows)
        with suppress(Exception):  # a factory may need a multiple of its agents, and env.n is known to work
            if (
                pool := VectorEpisodePool(self._hosts, min(rows, self._max_envs))
            ).description.has_independent_rows:
                return pool
        return VectorEpisodePool(self._hosts, self._env.n)

    def try_env(self) -> str | None:
        """Raises for the mistakes that an env's first steps show. Returns why its scores may mislead."""
        if (
            not self._hosts.is_users or self._env.restore == "reset"
        ):  # hardware takes no step that it need not
            return None
        return self._hosts.try_out(self.pool.rows_a_host)

    def try_rendering(self) -> None:
        with preserving_globals(), closing(self.pool):
            self.pool.deal({0: self._seed})
            self.pool.reset()
            first_frame(self.pool)

    def evaluate(
        self,
        model: BaseAlgorithm,
        statistics: VecNormalize | None,
        each_step: Callable[[], None] = lambda: None,
        watch: Callable[[], None] | None = None,
    ) -> Scores:
        """`watch` is called at each step of the first episode, which is in the pool's first row."""
        episodes: list[dict[str, Any]] = []
        total, batch = self._settings.episodes, self.pool.num_envs
        self.metrics = EpisodeMetrics(self._env.metrics, batch)
        with preserving_generators(model), closing(self.pool):
            undo = self._remember_users_code(model)
            while (done := len(episodes)) < total:
                # An episode keeps its row and its batch's seed, however few are played at once.
                first_row = 0 if self._hosts.recipe.is_vector else done % batch
                rows = range(first_row, min(first_row + min(self._max_envs, total - done), batch))
                seed = self._seed + done - first_row
                self.pool.deal({row: seed + row for row in rows})
                seed_generators(model, seed)
                try:
                    episodes += self._play(
                        model,
                        wrap_frozen(self.pool, self._env, statistics),
                        rows,
                        each_step,
                        None if done else watch,
                    )
                finally:
                    undo()
        reports_success = any(episode[_SUCCESS] is not None for episode in episodes)
        return Scores(
            [float(episode["r"]) for episode in episodes],
            [int(episode["l"]) for episode in episodes],
            [bool(episode[_SUCCESS]) for episode in episodes if reports_success],
            {name: [episode[name] for episode in episodes] for name in self._env.metrics},
            all(_CUT in episode for episode in episodes),
        )

    def close(self) -> None:
        self._hosts.close()

    def _remember_users_code(self, model: BaseAlgorithm) -> Callable[[], None]:
        """Networks and vector wrappers run in this process, and a user's may keep statistics."""
        wrappers = [locate(wrapper["_target_"], "env.vec_wrappers") for wrapper in self._env.vec_wrappers]
        modules = list(model.policy.modules())
        if not any(OwnCode([part]).is_own(part) for part in (*wrappers, *modules)):
            return lambda: None
        skip = {id(weights): (CONTENT, "grad") for weights in model.policy.parameters()}
        skip |= {id(module): ("optimizer",) for module in modules}  # type: ignore[misc]
        roots = {f"part{index}": part for index, part in enumerate([*wrappers, *modules])}
        return Baseline(roots, {"model": model, "env": model.get_env()}, skip).remember()

    def _play(
        self,
        model: BaseAlgorithm,
        env: VecEnv,
        rows: range,
        each_step: Callable[[], None],
        watch: Callable[[], None] | None,
    ) -> list[dict]:
        """One episode from each row: taking the first to end would favour short ones."""
        if model.use_sde:  # safe in training too, which draws its noise anew at each collection
            explorer: Any = getattr(model, "actor", model.policy)
            explorer.reset_noise(env.num_envs)
        observations: Any = env.reset()
        state, starts = None, np.ones(env.num_envs, bool)
        episodes: dict[int, dict[str, Any]] = {}
        self.metrics.start_episodes()
        for _ in range(self._settings.max_steps):
            each_step()
            if watch and 0 not in episodes:
                watch()
            masks = {"action_masks": get_action_masks(env)} if isinstance(model, MaskablePPO) else {}
            actions, state = model.predict(observations, state, starts, self._settings.deterministic, **masks)
            observations, _, starts, infos = env.step(actions)
            if self._env.metrics:
                self.metrics.add(infos, starts)
            for row in np.flatnonzero(starts).tolist():
                if "episode" in infos[row]:
                    episodes.setdefault(row, infos[row]["episode"] | {_SUCCESS: infos[row].get("is_success")})
            if all(row in episodes for row in rows):
                break
        else:
            self._warn_of_cut()
            for row, (score, length) in self.pool.running_scores().items():
                episode = {"r": score, "l": length, _SUCCESS: infos[row].get("is_success"), _CUT: True}
                episodes.setdefault(row, episode | self.metrics.end_episode(row))
        return [episodes[row] for row in rows]

    def _warn_of_cut(self) -> None:
        if not self._warned_of_cut:
            log.warning(f"Evaluation cut an episode at callbacks.eval.max_steps={self._settings.max_steps}.")
        self._warned_of_cut = True
