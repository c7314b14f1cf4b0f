"""Scoring a policy: episodes side by side in separate envs, from the same start states each time."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from sb3_contrib import MaskablePPO
from sb3_contrib.common.maskable.utils import get_action_masks
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from rlframe.algos.generators import preserving_generators, seed_generators
from rlframe.config.schema import EnvSettings, EvalSettings
from rlframe.envs.factory import make_recipe
from rlframe.envs.pool import EnvPool
from rlframe.envs.seeding import preserving_globals
from rlframe.envs.vec_wrappers import wrap_frozen

log = logging.getLogger(__name__)

_MAX_ENVS = 20


@dataclass
class Scores:
    returns: list[float] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    successes: list[bool] = field(default_factory=list)
    """Empty unless the env reports `is_success`."""

    @property
    def mean_return(self) -> float:
        return float(np.mean(self.returns))

    @property
    def success_rate(self) -> float | None:
        return float(np.mean(self.successes)) if self.successes else None


class Scorer:
    """Episode i starts from `seed + i`."""

    def __init__(
        self, env: EnvSettings, settings: EvalSettings, seed: int, workers: int, max_envs: int | None = None
    ) -> None:
        self._env, self._settings, self._seed = env, settings, seed
        self._warned_of_cut = False
        # Asking for a worker for each env says that the simulator needs a process to itself.
        count = min(settings.episodes, max_envs or (workers if env.workers == env.n else _MAX_ENVS))
        with preserving_globals():
            self.pool = EnvPool(
                make_recipe(env, for_eval=True), count, min(workers, count), seed, for_eval=True
            )

    def score(
        self,
        model: BaseAlgorithm,
        statistics: VecNormalize | None,
        each_step: Callable[[], None] = lambda: None,
    ) -> Scores:
        episodes: list[dict[str, Any]] = []
        with preserving_generators(model):
            while (done := len(episodes)) < self._settings.episodes:
                self.pool.rewind(self._seed + done)
                seed_generators(model, self._seed + done)
                env = wrap_frozen(self.pool, self._env, statistics)
                episodes += self._play(
                    model, env, min(env.num_envs, self._settings.episodes - done), each_step
                )
        reports_success = any(episode["success"] is not None for episode in episodes)
        return Scores(
            [float(episode["r"]) for episode in episodes],
            [int(episode["l"]) for episode in episodes],
            [bool(episode["success"]) for episode in episodes if reports_success],
        )

    def close(self) -> None:
        self.pool.close()

    def _play(
        self, model: BaseAlgorithm, env: VecEnv, count: int, each_step: Callable[[], None]
    ) -> list[dict]:
        """One episode from each of `count` envs: taking the first to end would favour short ones."""
        if model.use_sde:  # safe in training too, which draws its noise anew at each collection
            explorer: Any = getattr(model, "actor", model.policy)
            explorer.reset_noise(env.num_envs)
        observations: Any = env.reset()
        state, starts = None, np.ones(env.num_envs, bool)
        episodes: dict[int, dict[str, Any]] = {}
        for _ in range(self._settings.max_steps):
            each_step()
            masks = {"action_masks": get_action_masks(env)} if isinstance(model, MaskablePPO) else {}
            actions, state = model.predict(observations, state, starts, self._settings.deterministic, **masks)
            observations, _, starts, infos = env.step(actions)
            for index in np.flatnonzero(starts[:count]).tolist():
                if "episode" in infos[index]:
                    episodes.setdefault(
                        index, infos[index]["episode"] | {"success": infos[index].get("is_success")}
                    )
            if len(episodes) == count:
                break
        else:
            self._warn_of_cut()
            for index, (score, length) in enumerate(self.pool.running_scores()[:count]):
                episodes.setdefault(index, {"r": score, "l": length, "success": None})
        return [episodes[index] for index in range(count)]

    def _warn_of_cut(self) -> None:
        if not self._warned_of_cut:
            log.warning(f"Evaluation cut an episode at callbacks.eval.max_steps={self._settings.max_steps}.")
        self._warned_of_cut = True
