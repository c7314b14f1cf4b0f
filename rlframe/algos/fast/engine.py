"""Standing in for a model's methods, for as long as the model stays one that the engine covers."""

import pkgutil
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch as th
from sb3_contrib import TQC, TRPO
from stable_baselines3 import SAC
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from rlframe.algos.fast.coverage import COVERED, is_plain, why_not_fast, why_not_its_parts
from rlframe.algos.fast.shadows import DistributionOnDemand, Shadow
from rlframe.algos.fast.watch import ModelWatch, NetworkWatch

if TYPE_CHECKING:
    from rlframe.algos.fast.algorithm import FastAlgorithm


def accelerate(model: BaseAlgorithm, threads: int = 1) -> "Engine":
    """Shadows the model's update and action selection with instance attributes, and adds nothing else."""
    reason = why_not_fast(model)
    if reason is not None:
        raise ValueError(f"The fast engine cannot run this model: {reason}")
    engine = (_OffPolicyEngine if isinstance(model, OffPolicyAlgorithm) else _OnPolicyEngine)(model, threads)
    engine.algorithm()
    for name in engine.shadows:
        setattr(model, name, getattr(engine, name))
    return engine


class Engine:
    """Holds no training state. Whether it or SB3 computes depends only on what the model is like now."""

    shadows: tuple[str, ...]

    def __init__(self, model: Any, threads: int) -> None:
        self.model, self.threads = model, threads
        self.on_fallback: Callable[[str], None] = lambda reason: None
        self._reason: str | None = None
        self._action_dist: Any = None
        self._watch: ModelWatch | None = None
        self._algorithm: FastAlgorithm | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model must not get addresses in the memory of the original."""
        return type(self), (None, self.threads), {"model": self.model}

    def algorithm(self) -> Any:
        """None if SB3's own method has to run."""
        if self._watch is None or self._watch.has_changed():
            self._watch, self._reason = None, why_not_its_parts(self.model)
            if self._reason:
                self.on_fallback(self._reason)
            else:
                kind = pkgutil.resolve_name(f"{__package__}.{COVERED[type(self.model)]}")
                self._algorithm = kind(self.model, self.threads, self._algorithm)
            policy = self.model.policy
            acting = (
                part for name, part in policy.named_children() if name in ("actor", "q_net", "quantile_net")
            )
            self._acting_watch = NetworkWatch(self.model, next(acting, policy))
            self._watch = ModelWatch(self.model)
        return None if self._reason else self._algorithm

    def _for_acting(self) -> Any:
        """The same, but quicker: a change to another network is left for the next update to notice."""
        if self._watch is None or self._acting_watch.has_changed():
            return self.algorithm()
        return None if self._reason else self._algorithm

    def _collect(self, *args: Any, **kwargs: Any) -> Any:
        """SB3's own loop, so that callbacks get its hooks and locals."""
        model, attributes = self.model, vars(self.model.policy)
        if not (self._reason or attributes["training"] or "set_training_mode" in attributes):
            # Skips one call, the loop's first statement, which takes as long as a small update.
            attributes["set_training_mode"] = lambda mode: attributes.pop("set_training_mode")
        try:
            return type(model).collect_rollouts(model, *args, **kwargs)
        finally:
            if self._action_dist:
                self._action_dist.distribution, self._action_dist = None, None

    def _offer_distribution(self, action_dist: Any, forward: Callable[[], Any]) -> None:
        self._action_dist, action_dist.distribution = action_dist, DistributionOnDemand(action_dist, forward)


class _OffPolicyEngine(Engine):
    shadows = ("train", "collect_rollouts", "_sample_action", "_store_transition")
    _has_just_trained = False

    def collect_rollouts(self, *args: Any, **kwargs: Any) -> Any:
        if not self._has_just_trained:  # so that a resumed run has noticed neither more nor less
            self.algorithm()
        self._has_just_trained = False
        return self._collect(*args, **kwargs)

    def train(self, *args: Any, **kwargs: Any) -> None:
        self._has_just_trained = True
        if algorithm := self.algorithm():
            algorithm.train(*args, **kwargs)
        else:
            type(self.model).train(self.model, *args, **kwargs)

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        model = self.model
        if model.num_timesteps >= learning_starts and (algorithm := self._for_acting()):
            if type(model) in (SAC, TQC):
                self._offer_distribution(
                    model.actor.action_dist, partial(model.predict, model._last_obs, deterministic=True)
                )
            return algorithm.sample_action(action_noise)
        return type(model)._sample_action(model, learning_starts, action_noise, n_envs)

    def _store_transition(
        self, buffer: Any, action: Any, new_obs: Any, reward: Any, dones: Any, infos: Any
    ) -> None:
        """Most steps end no episode and need no normalising, and are then six assignments."""
        model = self.model
        if model._vec_normalize_env or np.count_nonzero(dones) or not is_plain(buffer, "add"):
            return type(model)._store_transition(model, buffer, action, new_obs, reward, dones, infos)
        model._last_original_obs, model._last_obs, row = model._last_obs, new_obs, buffer.pos
        shape = buffer.observations.shape[1:]
        buffer.observations[row] = model._last_original_obs.reshape(shape)
        buffer.next_observations[row] = new_obs.reshape(shape)
        buffer.actions[row] = action.reshape(buffer.n_envs, -1)
        buffer.rewards[row], buffer.dones[row] = reward, 0
        if buffer.handle_timeout_termination:
            buffer.timeouts[row] = [info.get("TimeLimit.truncated", False) for info in infos]
        buffer.pos = (row + 1) % buffer.buffer_size
        buffer.full = buffer.full or not buffer.pos
        return None


class _OnPolicyEngine(Engine):
    shadows = ("train", "collect_rollouts")

    def train(self) -> None:
        algorithm = self.algorithm()
        if type(self.model) is TRPO and "predict_values" in vars(self.model.policy):  # its critic's loss
            self.on_fallback("a replaced predict_values method is not covered")
        elif algorithm:
            return algorithm.train()
        return type(self.model).train(self.model)

    def collect_rollouts(self, *args: Any, **kwargs: Any) -> bool:
        shadows = []
        if algorithm := self.algorithm():
            shadows = [
                Shadow(owner, method.__name__, method) for owner, method in algorithm.quicker_methods()
            ]
            shadows += [
                Shadow(self.model.policy, name, partial(self._act, name))
                for name in ("forward", "predict_values")
            ]
        for shadow in shadows:
            shadow.put()
        try:
            return self._collect(*args, **kwargs)
        finally:
            for shadow in shadows:
                shadow.remove()

    def _act(self, name: str, policy: Any, obs: Any, *args: Any, **kwargs: Any) -> Any:
        """Calls other than the loop's, such as a callback's for gradients, go to SB3."""
        is_special = (
            args or kwargs or th.is_grad_enabled() or th.jit.is_tracing() or policy is not self.model.policy
        )
        algorithm = None if is_special else self._for_acting()
        if not algorithm or (arrays := algorithm.as_step(obs)) is None:
            return getattr(type(policy), name)(policy, obs, *args, **kwargs)
        if name == "forward":
            self._offer_distribution(policy.action_dist, partial(policy.get_distribution, obs))
        return getattr(algorithm, name)(arrays)
