"""The engine as a model calls it. Each method says whether it has done the work, or torch has to."""

import pkgutil
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch as th
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.utils import obs_as_tensor

from rlframe.algos import TRPO
from rlframe.algos.base import Algorithm
from rlframe.algos.fast.coverage import (
    COVERED,
    action_dist_of,
    covered_class,
    why_not_current_model,
    why_not_fast,
)
from rlframe.algos.fast.watch import ModelWatch, NetworkWatch

if TYPE_CHECKING:
    from rlframe.algos.fast.algorithm import FastAlgorithm


def accelerate(model: Algorithm, threads: int = 1) -> "Engine":
    """Gives the model a `fast_engine`, which its own methods then call."""
    reason = why_not_fast(model)
    if reason is not None:
        raise ValueError(f"The fast engine cannot run this model: {reason}")
    model.fast_engine = engine = (_OffPolicyEngine if model.off_policy else _OnPolicyEngine)(model, threads)
    engine.refresh()
    return engine


class Engine:
    """Makes a model's updates and actions with compiled code, on the memory of the model's own tensors.

    It holds no training state, so torch can take over at any moment. That happens while a callback has
    changed the model into one that the compiled code does not cover.
    """

    def __init__(self, model: Any, threads: int) -> None:
        self.model, self.threads = model, threads
        self.on_fallback: Callable[[str], None] = lambda reason: None
        self._reason: str | None = None
        self._action_dist: Any = None
        self._watch: ModelWatch | None = None
        self._acting_watch: NetworkWatch
        self._algorithm: FastAlgorithm | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model must not get addresses in the memory of the original."""
        return type(self), (None, self.threads), {"model": self.model}

    def refresh(self) -> Any:
        """Returns the compiled algorithm, rebuilt if the model has changed, or None if it is not covered."""
        if self._watch is None or self._watch.has_changed():
            self._watch, self._reason = None, why_not_current_model(self.model)
            if self._reason:
                self.on_fallback(self._reason)
            else:
                kind = pkgutil.resolve_name(f"{__package__}.{COVERED[covered_class(self.model)]}")
                self._algorithm = kind(self.model, self.threads, self._algorithm)
            policy = self.model.policy
            acting = (
                part for name, part in policy.named_children() if name in ("actor", "q_net", "quantile_net")
            )
            self._acting_watch = NetworkWatch(self.model, next(acting, policy))
            self._watch = ModelWatch(self.model)
        return None if self._reason else self._algorithm

    def _algorithm_for_acting(self) -> Any:
        """As `refresh`, but it looks for changes in the acting network only, which is quicker."""
        if self._watch is None or self._acting_watch.has_changed():
            return self.refresh()
        return None if self._reason else self._algorithm

    def train(self, *args: Any) -> bool:
        """Takes the arguments of the model's `train`. Returns False if torch has to make the updates."""
        if algorithm := self.refresh():
            algorithm.train(*args)
        return algorithm is not None

    def sample_action(self, action_noise: ActionNoise | None) -> tuple[np.ndarray, np.ndarray] | None:
        raise NotImplementedError

    def collect(self, collect_rollouts: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Runs SB3's own loop, so that callbacks get its hooks and locals."""
        attributes = vars(self.model.policy)

        def skip_once(mode: bool) -> None:
            del attributes["set_training_mode"]

        # SB3's loop begins with set_training_mode(False), which takes as long as a small update. The
        # engine's updates never leave that mode, so the call can be skipped.
        if not (self._reason or attributes["training"] or "set_training_mode" in attributes):
            attributes["set_training_mode"] = skip_once
        try:
            return collect_rollouts(*args, **kwargs)
        finally:
            if attributes.get("set_training_mode") is skip_once:
                del attributes["set_training_mode"]
            if self._action_dist:
                self._action_dist.distribution, self._action_dist = None, None

    def _offer_distribution(self, action_dist: Any, forward: Callable[[], Any]) -> None:
        self._action_dist, action_dist.distribution = action_dist, DistributionOnDemand(action_dist, forward)


class _OffPolicyEngine(Engine):
    _has_just_trained = _is_in_sb3s_loop = False

    def collect(self, collect_rollouts: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # `train` has usually just looked for changes. Otherwise look now, as the new engine of a resumed run
        # would, so that both runs fall back to torch at the same step.
        if not self._has_just_trained:
            self.refresh()
        self._has_just_trained, self._is_in_sb3s_loop = False, True
        try:
            return super().collect(collect_rollouts, *args, **kwargs)
        finally:
            self._is_in_sb3s_loop = False

    def train(self, *args: Any) -> bool:
        self._has_just_trained = True
        return super().train(*args)

    def sample_action(self, action_noise: ActionNoise | None) -> tuple[np.ndarray, np.ndarray] | None:
        """The actions for the envs and for the buffer, or None if torch has to choose them."""
        model = self.model
        if not (algorithm := self._algorithm_for_acting()):
            return None
        if self._is_in_sb3s_loop and (action_dist := action_dist_of(model)):
            self._offer_distribution(action_dist, partial(model.predict, model._last_obs, deterministic=True))
        return algorithm.sample_action(action_noise)


class _OnPolicyEngine(Engine):
    def train(self, *args: Any) -> bool:
        if isinstance(self.model, TRPO) and "predict_values" in vars(self.model.policy):  # its critic's loss
            self.on_fallback("a replaced predict_values method is not covered")
            return False
        return super().train(*args)

    def collect(self, collect_rollouts: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """SB3's loop calls the policy itself, so that gets quicker methods meanwhile."""
        names = ("forward", "predict_values") if self.refresh() else ()
        methods = [TemporaryMethod(self.model.policy, name, partial(self._act, name)) for name in names]
        for method in methods:
            method.put()
        try:
            return super().collect(collect_rollouts, *args, **kwargs)
        finally:
            for method in methods:
                method.remove()

    def _act(self, name: str, policy: Any, obs: Any, *args: Any, **kwargs: Any) -> Any:
        """Calls other than the loop's, such as a callback's for gradients, go to SB3."""
        is_special = (
            args or kwargs or th.is_grad_enabled() or th.jit.is_tracing() or policy is not self.model.policy
        )
        from rlframe.algos.fast.batches import as_arrays  # only now, since it loads numba

        algorithm = None if is_special else self._algorithm_for_acting()
        if not (algorithm and algorithm.has_a_row_for_each_env(arrays := as_arrays(obs))):
            return getattr(type(policy), name)(policy, obs, *args, **kwargs)
        if name == "predict_values":
            return th.from_numpy(algorithm.predict_values(arrays))
        self._offer_distribution(policy.action_dist, partial(policy.get_distribution, obs))
        return tuple(map(th.from_numpy, algorithm.forward(arrays)))

    def forward(self, obs: Any) -> tuple[np.ndarray, ...]:
        """The actions, values and log-probabilities for the env's observations."""
        if (algorithm := self._algorithm_for_acting()) and algorithm.has_a_row_for_each_env(obs):
            return algorithm.forward(obs)
        with th.no_grad():
            outputs = self.model.policy(obs_as_tensor(obs, self.model.device))
        return tuple(each.numpy(force=True) for each in outputs)

    def predict_values(self, obs: Any) -> np.ndarray:
        if (algorithm := self._algorithm_for_acting()) and algorithm.has_a_row_for_each_env(obs):
            return algorithm.predict_values(obs)
        with th.no_grad():
            return self.model.policy.predict_values(obs_as_tensor(obs, self.model.device)).numpy(force=True)


class TemporaryMethod:
    """An instance attribute that replaces a method during a rollout. Copies and pickles get SB3's method."""

    def __init__(self, owner: Any, name: str, method: Callable[..., Any]) -> None:
        self._owner, self._name, self._method = owner, name, method

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._method(self._owner, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._owner, self._name)

    def put(self) -> None:
        """Installs the method, unless the user has already patched it on this instance."""
        vars(self._owner).setdefault(self._name, self)

    def remove(self) -> None:
        if vars(self._owner).get(self._name) is self:
            del vars(self._owner)[self._name]


class DistributionOnDemand:
    """Computes `action_dist.distribution`, which the engine does not need, only if a callback reads it."""

    def __init__(self, action_dist: Any, forward: Callable[[], Any]) -> None:
        """`forward` is SB3's pass that sets the real one."""
        self._action_dist, self._forward = action_dist, forward

    def _real(self) -> Any:
        with th.no_grad():
            self._forward()
        return self._action_dist.distribution

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._real(), name)

    def __getitem__(self, index: int) -> Any:
        return self._real()[index]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()
