"""The fast engine as a model uses it: its updates and its choice of actions, compiled by `rlframe.engine`."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.distributions import Distribution

from rlframe.algos.batches import example_observations
from rlframe.algos.collecting.choice import is_stock
from rlframe.algos.masks import best_legal_actions
from rlframe.algos.patches import GLOBAL_MODULE_HOOKS, is_library_code
from rlframe.algos.updates import GradientUpdates
from rlframe.engine.compiled import Compiled, Compiler, Record
from rlframe.engine.context import current_trace
from rlframe.engine.threads import Team

# SB3's distributions keep the tensors of their latest pass in these attributes, and set them before each use.
_OF_LATEST_PASS = (
    "distribution",
    "gaussian_actions",
    "_latent_sde",
    "weights_dist",
    "exploration_mat",
    "exploration_matrices",
)
_COUNTERS = ("_n_updates", "num_timesteps", "_current_progress_remaining", "_fixed_clip_ranges")
_STOCK_PACKAGES = ("rlframe.", "stable_baselines3.", "sb3_contrib.")
_ACTING = ("_predict", "forward", "predict_values")


def why_not_fast(model: Any) -> str | None:
    """None if the engine can serve this freshly built model, else a short phrase that says why not."""
    if not isinstance(model, GradientUpdates):
        return f"{type(model).__name__} makes no gradient updates"
    if model.device.type != "cpu":
        return "the fast engine runs on the CPU only"
    if any(isinstance(each, th.nn.modules.conv._ConvNd | th.nn.RNNBase) for each in model.policy.modules()):
        return "convolutions and LSTMs run in torch"
    return model.why_sb3_trains()


class Engine:
    """Holds no training state, apart from `state_dict`, so torch can take over at any call."""

    def __init__(self, model: Any, threads: int = 1) -> None:
        self.model, self.threads = model, threads
        self.on_fallback: Callable[[str], None] = lambda reason: None
        self.on_doubt: Callable[[str], None] = lambda reason: None
        """Told why a resumed run may no longer be exact."""
        self._compiler = Compiler(Team(threads), on_fallback=self._report, on_doubt=self._doubt)
        self._compiler.knowledge.is_scratch = self._is_scratch
        self._functions: dict[str, Compiled] = {}
        self._temporaries: list[TemporaryMethod] = []
        self._offers_distribution = False

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model must not get addresses in the memory of the original."""
        return type(self), (None, self.threads), {"model": self.model}

    def state_dict(self) -> dict[str, Any]:
        return {name: asdict(record) for name, record in self._compiler.records.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._compiler.records = {name: Record(**values) for name, values in state.items()}
        self._functions.clear()

    def function(self, name: str) -> Compiled:
        """The compiled form of a method of the model, or of one of the policy's in `_ACTING`."""
        if name not in self._functions:
            self._compiler.knowledge.expect_changes(vars(self.model), *_COUNTERS)
            acting = (self._predict_in_torch, self._forward_in_torch, self._predict_values_in_torch)
            method: Any = dict(zip(_ACTING, acting, strict=True)).get(name) or partial(self._update, name)
            self._functions[name] = Compiled(self._compiler, name, method, with_gradients=name not in _ACTING)
        return self._functions[name]

    def _update(self, name: str, *args: Any) -> dict[str, Any]:
        """Setting a policy's mode takes as long as a small update, so `train` may have left it to this."""
        model, trace = self.model, current_trace.get()
        if model._owes_training_mode:
            model.policy.set_training_mode(True)
            model._owes_training_mode = trace is not None
        if not (trace and model._owes_training_mode):
            return getattr(model, name)(*args) or {}
        modes = [each.training for each in model.policy.modules()]
        results = getattr(model, name)(*args) or {}
        line = trace.reads.users_line_naming("eval", "train", "set_training_mode")
        if line and modes != [each.training for each in model.policy.modules()]:
            trace.reads.refuse(f"{line} leaves a network in another mode. Set the mode back")
        return results

    def _is_scratch(self, holder: Any, name: Any) -> bool:
        if name == "training":  # compiled code leaves the mode as it is, if its trace began by setting it
            sets_mode = self.model._owes_training_mode if th.is_grad_enabled() else self.model.off_policy
            return sets_mode and any(holder is each for each in self.model.policy.modules())
        return isinstance(holder, Distribution) and name in _OF_LATEST_PASS

    def _doubt(self, name: str, reason: str) -> None:
        self.on_doubt(f"the fast engine gave way to torch soon after the resume, since {reason}")

    def _report(self, name: str, reason: str) -> None:
        self.on_fallback(f"{'actions' if name in _ACTING else 'updates'} run in torch, since {reason}")

    def has_only_stock_parts(self) -> bool:
        """Whether the model is built from parts that are known to compile whole."""
        model = self.model
        given = [each for each in model.policy_kwargs.values() if callable(each)]
        is_ours = all(type(each).__module__.startswith(_STOCK_PACKAGES) for each in (model, model.policy))
        return (
            is_ours
            and not model.uses_action_masks
            and all(each in (th.nn.ReLU, th.nn.Tanh, th.optim.RMSprop) for each in given)
        )

    def describe(self) -> tuple[list[str], list[str]]:
        """Traces an update and an action on made-up data. Returns what compiles, and why the rest cannot."""
        model, compiled, in_torch = self.model, [], []
        observations = example_observations(model.observation_space, model.n_envs)
        calls = {
            "updates": model.example_update(),
            "actions": ("_predict" if model.off_policy else "forward", observations),
        }
        if model.on_policy and model.uses_action_masks:
            calls["actions"] = "MaskablePPO has its own loop of collection"
        for what, call in calls.items():
            if isinstance(call, str):
                in_torch.append(f"{what} run in torch, since {call}")
                continue
            if not call:
                compiled.append("the calls of call_compiled")
                continue
            model._owes_training_mode = True
            try:
                reason, apart = self.function(call[0]).preview(*call[1:])
            finally:
                del model._owes_training_mode
            if reason:
                in_torch.append(f"{what} run in torch, since {reason}")
            else:
                compiled.append(what + (f" (apart from {', '.join(apart)})" if apart else ""))
        return compiled, in_torch

    # Choosing actions from a replay-based policy

    def sample_action(self, sample_action: Callable[..., Any], starts: int, noise: Any, n_envs: int) -> Any:
        """Stands for SB3's `sample_action`, and calls that wherever it or `predict` has more to do."""
        model, policy = self.model, self.model.policy
        if not is_stock(policy, "predict", "obs_to_tensor", "scale_action", "unscale_action"):
            return sample_action(starts, noise, n_envs)
        if policy.squash_output and is_stock(model, "predict") and is_library_code(sample_action):
            actions = self._explore()
            if noise is not None:
                actions = np.clip(actions + noise(), -1, 1)
            return policy.unscale_action(actions), actions
        vars(policy)["predict"] = self._predict
        try:
            return sample_action(starts, noise, n_envs)
        finally:
            vars(policy).pop("predict", None)

    def _explore(self) -> np.ndarray:
        observations, policy = self.model._last_obs, self.model.policy
        actions = self.function("_predict")(observations)["actions"]
        if self._offers_distribution:
            self._offer_distribution(getattr(policy, "actor", None), observations, "_predict")
        return actions.reshape(-1, *policy.action_space.shape)

    def _predict(
        self, observation: Any, state: Any = None, episode_start: Any = None, deterministic: bool = False
    ) -> Any:
        """Stands for the policy's `predict`."""
        policy = self.model.policy
        if observation is not self.model._last_obs or deterministic:  # a user's own call
            return type(policy).predict(policy, observation, state, episode_start, deterministic)
        vars(policy).pop("predict", None)
        actions, space = self._explore(), policy.action_space
        if isinstance(space, spaces.Box):
            is_squashed = policy.squash_output
            actions = policy.unscale_action(actions) if is_squashed else actions.clip(space.low, space.high)
        return actions, state

    def _predict_in_torch(self, observations: Any, masks: Any = None) -> dict[str, th.Tensor]:
        self.model.policy.set_training_mode(False)
        if masks is not None:
            return {"actions": best_legal_actions(self.model, observations, masks, deterministic=False)}
        return {"actions": self.model.policy._predict(observations, deterministic=False)}

    # Choosing actions for a rollout

    def forward(self, observations: Any) -> tuple[np.ndarray, ...]:
        """The actions, values and log-probabilities for a batch of arrays."""
        if self._has_hooks():  # which only calling the policy runs
            with th.no_grad():
                return tuple(each.numpy() for each in self.model.policy(_as_tensors(observations)))
        return tuple(self.function("forward")(observations).values())

    def predict_values(self, observations: Any) -> np.ndarray:
        return self.function("predict_values")(observations)["values"]

    def _has_hooks(self) -> bool:
        policy = self.model.policy
        return bool(policy._forward_hooks or policy._forward_pre_hooks or any(GLOBAL_MODULE_HOOKS))

    def _forward_in_torch(self, observations: Any) -> dict[int, th.Tensor]:
        return dict(enumerate(type(self.model.policy).forward(self.model.policy, observations)))

    def _predict_values_in_torch(self, observations: Any) -> dict[str, th.Tensor]:
        return {"values": type(self.model.policy).predict_values(self.model.policy, observations)}

    # SB3's loop of collection, for the user's code that needs it

    def collect(self, collect_rollouts: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Runs SB3's loop, with the policy's actions from the same compiled code as in rlframe's own."""
        policy, methods = self.model.policy, dict[str, Any]()
        if self.model.on_policy:
            methods = {name: partial(self._act, name) for name in ("forward", "predict_values")}
        elif not policy.training and is_stock(self.model, "train"):
            methods = {"set_training_mode": _skip_once}  # that call takes as long as a small update
        self._temporaries = [TemporaryMethod(policy, name, method) for name, method in methods.items()]
        for each in self._temporaries:
            each.put()
        self._offers_distribution = True
        try:
            return collect_rollouts(*args, **kwargs)
        finally:
            self._offers_distribution = False
            for each in self._temporaries:
                each.remove()
            for owner in (policy, policy._modules.get("actor")):
                action_dist: Any = getattr(owner, "__dict__", {}).get("action_dist")
                if type(getattr(action_dist, "distribution", None)) is DistributionOnDemand:
                    action_dist.distribution = None

    def _act(self, name: str, policy: Any, obs: Any, *args: Any, **kwargs: Any) -> Any:
        """Calls other than the loop's, such as a callback's for gradients, go to torch."""
        is_special = (
            args or kwargs or th.is_grad_enabled() or th.jit.is_tracing() or policy is not self.model.policy
        )
        if is_special or (name == "forward" and self._has_hooks()):
            return getattr(type(policy), name)(policy, obs, *args, **kwargs)
        hidden = [each for each in self._temporaries if each.remove()]  # the trace must see the policy's own
        try:
            results = [th.from_numpy(each) for each in self.function(name)(obs).values()]
        finally:
            for each in hidden:
                each.put()
        if name == "predict_values":
            return results[0]
        self._offer_distribution(policy, obs, "get_distribution")
        return tuple(results)

    def _offer_distribution(self, owner: Any, observations: Any, method: str) -> None:
        action_dist = getattr(owner, "__dict__", {}).get("action_dist")
        if isinstance(action_dist, Distribution):
            on_demand: Any = DistributionOnDemand(action_dist, getattr(owner, method), observations)
            action_dist.distribution = on_demand


def _skip_once(policy: Any, mode: bool) -> None:
    del vars(policy)["set_training_mode"]


class TemporaryMethod:
    """Replaces an instance's method, unless the user has. Copies and pickles get the class's method."""

    def __init__(self, owner: Any, name: str, method: Callable[..., Any]) -> None:
        self._owner, self._name, self._method = owner, name, method

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._method(self._owner, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._owner, self._name)

    def put(self) -> None:
        vars(self._owner).setdefault(self._name, self)

    def remove(self) -> bool:
        if is_there := vars(self._owner).get(self._name) is self:
            del vars(self._owner)[self._name]
        return is_there


class DistributionOnDemand:
    """Computes `action_dist.distribution`, which compiled code does not set, only if a callback reads it."""

    def __init__(self, action_dist: Any, method: Callable[[Any], Any], observations: Any) -> None:
        self._action_dist, self._method, self._observations = action_dist, method, observations

    def _real(self) -> Any:
        with th.no_grad(), th.random.fork_rng(devices=[]):
            self._method(_as_tensors(self._observations))
        return self._action_dist.distribution

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._real(), name)

    def __getitem__(self, index: int) -> Any:
        return self._real()[index]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def _as_tensors(observations: Any) -> Any:
    if isinstance(observations, dict):
        return {key: th.as_tensor(part) for key, part in observations.items()}
    return th.as_tensor(observations)
