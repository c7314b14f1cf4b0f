"""Which models the fast engine may run. Whatever is not known to be covered gets a reason."""

import torch as th
from gymnasium import spaces
from stable_baselines3 import DDPG, DQN, PPO, SAC, TD3
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, FlattenExtractor
from torch import nn

from rlframe.algos.fast.adam import why_not_flat
from rlframe.algos.fast.kernels import ACTIVATIONS

COVERED_ALGORITHMS = (SAC, TD3, DDPG, DQN, PPO)
_MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def why_not_fast(model: BaseAlgorithm) -> str | None:
    """None if the engine covers this freshly built model, else a short phrase that says why not."""
    if type(model) not in COVERED_ALGORITHMS:
        kind = "the subclass " if isinstance(model, COVERED_ALGORITHMS) else ""
        return f"{kind}{type(model).__name__} is not covered"
    if model.device.type != "cpu":
        return f"the device {model.device.type} is not covered"
    if model.use_sde:
        return "gSDE is not covered"
    if type(model.policy) is not model.policy_aliases["MlpPolicy"]:
        return _why_not_spaces(model) or f"the policy {type(model.policy).__name__} is not covered"
    return (
        _why_not_spaces(model)
        or _why_not_networks(model.policy)
        or _why_not_optimisers(model)
        or _why_not_patched(model)
    )


def _why_not_spaces(model: BaseAlgorithm) -> str | None:
    if is_image_space(model.observation_space):
        return "image observations are not covered"
    for role, space in (("observations", model.observation_space), ("actions", model.action_space)):
        if not isinstance(space, spaces.Box | spaces.Discrete):
            return f"{type(space).__name__} {role} are not covered"
    return None


def _why_not_networks(policy: BasePolicy) -> str | None:
    for module in policy.modules():
        if isinstance(module, BaseFeaturesExtractor) and type(module) is not FlattenExtractor:
            return f"the feature extractor {type(module).__name__} is not covered"
    activation: type = policy.activation_fn  # type: ignore[assignment]
    if activation not in ACTIVATIONS:
        return f"the activation {getattr(activation, '__name__', 'given')} is not covered"
    for module in policy.modules():
        kind = type(module)
        is_stock = kind.__module__.startswith("stable_baselines3.")
        if not is_stock and kind not in (nn.Sequential, nn.Flatten, nn.Linear, nn.Tanh, activation):
            return f"the layer {kind.__name__} is not covered"
        if any(getattr(module, hooks) for hooks in _MODULE_HOOKS):
            return "hooks on the networks are not covered"
    if any(parameter.dtype != th.float32 for parameter in policy.parameters()):
        return "weights other than float32 are not covered"
    return None


def _why_not_optimisers(model: BaseAlgorithm) -> str | None:
    untrained = {each for name, each in model.policy.named_parameters() if "_target." not in name}
    for owner in (model, *model.policy.modules()):
        for value in vars(owner).values():
            if isinstance(value, th.optim.Optimizer):
                if reason := why_not_flat(value):
                    return reason
                untrained -= set(value.param_groups[0]["params"])
    return "parameters outside the optimiser are not covered" if untrained else None


def _why_not_patched(model: BaseAlgorithm) -> str | None:
    """The engine would bypass these methods."""
    replaced: list[str] = [name for name in ("train", "predict", "_sample_action") if name in vars(model)]
    if isinstance(model, PPO) and "collect_rollouts" in vars(model):
        replaced.append("collect_rollouts")
    if any("forward" in vars(module) for module in model.policy.modules()):
        replaced.append("forward")
    return f"a replaced {replaced[0]} method is not covered" if replaced else None
