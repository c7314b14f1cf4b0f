"""Which models the fast engine may run. Whatever is not known to be covered gets a reason."""

import re
from typing import Any

import torch as th
from gymnasium import spaces
from sb3_contrib import QRDQN, TQC, TRPO
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3
from stable_baselines3.common import buffers, distributions
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor
from torch import nn

COVERED: dict[type, str] = {
    SAC: "sac.FastSAC",
    TQC: "tqc.FastTQC",
    TD3: "td3.FastTD3",
    DDPG: "td3.FastTD3",
    DQN: "dqn.FastDQN",
    QRDQN: "qrdqn.FastQRDQN",
    PPO: "ppo.FastPPO",
    A2C: "a2c.FastA2C",
    TRPO: "trpo.FastTRPO",
}
"""By name, since importing one loads numba and its kernels."""

MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
BYPASSED_ON_POLICY = (
    "predict",
    "_predict",
    "evaluate_actions",
    "get_distribution",
    "extract_features",
    "_get_action_dist_from_latent",
)

_OF_SB3S_BUFFERS = vars(buffers)
_LETTERS = {nn.Linear: "L", nn.ReLU: "R", nn.Tanh: "T", nn.Hardtanh: "H"}
_UNCOVERED_OPTIONS = {
    th.optim.Adam: ("capturable", "differentiable"),
    th.optim.AdamW: ("capturable", "differentiable"),
    th.optim.RMSprop: ("capturable", "differentiable", "momentum", "centered", "maximize"),
    RMSpropTFLike: ("momentum", "centered"),
}
_DISTRIBUTIONS = (
    distributions.DiagGaussianDistribution,
    distributions.SquashedDiagGaussianDistribution,
    distributions.StateDependentNoiseDistribution,
    distributions.CategoricalDistribution,
    distributions.MultiCategoricalDistribution,
)


def why_not_fast(model: BaseAlgorithm) -> str | None:
    """None if the engine covers this freshly built model, else a short phrase that says why not."""
    if type(model) not in COVERED:
        kind = "the subclass " if isinstance(model, tuple(COVERED)) else ""
        return f"{kind}{type(model).__name__} is not covered"
    for name in ("train", "collect_rollouts", "_sample_action", "_store_transition"):
        if name in vars(model):
            return f"a replaced {name} method is not covered"
    return why_not_its_parts(model)


def why_not_its_parts(model: BaseAlgorithm) -> str | None:
    """The same for what a callback can change."""
    if model.device.type != "cpu":
        return f"the device {model.device.type} is not covered"
    checks = (_why_not_spaces, _why_not_modules, _why_not_wiring, _why_not_optimizers, _why_not_patched)
    return next(filter(None, (check(model) for check in checks)), None)


def is_stock(buffer: Any, *methods: str) -> bool:
    """Whether these methods are SB3's own, so that the engine may do the same more quickly."""
    for name in methods:  # noqa: SIM110, since a generator would double the cost
        if getattr(getattr(buffer, name), "__globals__", None) is not _OF_SB3S_BUFFERS:
            return False
    return True


def is_plain(buffer: Any, *methods: str) -> bool:
    return (
        type(buffer) is buffers.ReplayBuffer
        and not buffer.optimize_memory_usage
        and is_stock(buffer, *methods)
    )


def optimizers_of(model: BaseAlgorithm) -> list[th.optim.Optimizer]:
    values = (value for owner in (model, *model.policy.modules()) for value in vars(owner).values())
    return [value for value in values if isinstance(value, th.optim.Optimizer)]


def _why_not_spaces(model: BaseAlgorithm) -> str | None:
    whole = model.observation_space
    for space in whole.values() if isinstance(whole, spaces.Dict) else [whole]:
        if is_image_space(space):
            return "image observations are not covered"
        if not isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
            return f"{type(space).__name__} observations are not covered"
    if not isinstance(model.action_space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete):
        return f"{type(model.action_space).__name__} actions are not covered"
    return None


def _why_not_modules(model: BaseAlgorithm) -> str | None:
    policy = model.policy
    if type(policy) not in (model.policy_aliases["MlpPolicy"], model.policy_aliases["MultiInputPolicy"]):
        return f"the policy {type(policy).__name__} is not covered"
    for module in policy.modules():
        if isinstance(module, BaseFeaturesExtractor) and type(module) not in (
            FlattenExtractor,
            CombinedExtractor,
        ):
            return f"the feature extractor {type(module).__name__} is not covered"
    for name, module in policy.named_modules():
        kind = type(module)
        is_stock = kind.__module__.startswith(("stable_baselines3.", "sb3_contrib."))
        is_clip = kind is nn.Hardtanh and name == "actor.mu.1" and model.use_sde
        if not (
            is_stock
            or is_clip
            or kind in (nn.Sequential, nn.ModuleDict, nn.Flatten, nn.Linear, nn.ReLU, nn.Tanh)
        ):
            role = "activation" if kind is policy.activation_fn else "layer"
            return f"the {role} {kind.__name__} is not covered"
        if kind is nn.Linear and module.bias is None:
            return "a layer without a bias is not covered"
        if any(getattr(module, hooks) for hooks in MODULE_HOOKS):
            return "hooks on the networks are not covered"
    parameters = [parameter for _, parameter in policy.named_parameters(remove_duplicate=False)]
    if any(parameter.dtype != th.float32 or not parameter.is_cpu for parameter in parameters):
        return "weights other than float32 are not covered"
    return "shared weights are not covered" if len(set(parameters)) < len(parameters) else None


def _why_not_wiring(model: Any) -> str | None:
    policy = model.policy
    for name, module in policy.named_modules():
        if type(module) is nn.Sequential:
            is_hidden = name.endswith(("latent_pi", "policy_net", "extractor.value_net"))
            letters = "".join(_LETTERS.get(type(part), "?") for part in module)
            if not re.fullmatch("(L[RT]?)*" if is_hidden else "(L[RT]?)*L[TH]?", letters):
                return f"the order of the layers in {name} is not covered"
            if model.use_sde and not letters and "value_net" not in name:
                return "gSDE without a hidden layer is not covered"
        distribution = vars(module).get("action_dist")
        if distribution is not None and type(distribution) not in _DISTRIBUTIONS:
            return f"the distribution {type(distribution).__name__} is not covered"
        if distribution and model.use_sde != isinstance(
            distribution, distributions.StateDependentNoiseDistribution
        ):
            return "a change of use_sde is not covered"
        if any(
            q is not getattr(module, f"qf{i}", None) for i, q in enumerate(getattr(module, "q_networks", ()))
        ):
            return "a critic that is not in q_networks is not covered"
    if isinstance(model, TRPO) and model.use_sde:
        return "TRPO with gSDE is not covered"
    if isinstance(policy, ActorCriticPolicy) and policy.squash_output:
        return "squash_output is not covered"
    for name, part in vars(model).items():
        if name in policy._modules and part is not policy._modules[name]:
            return f"a {name} that is not the policy's is not covered"
    return None


def _why_not_optimizers(model: Any) -> str | None:
    for optimizer in optimizers_of(model):
        name, group = type(optimizer).__name__, optimizer.param_groups[0]
        if type(optimizer) not in _UNCOVERED_OPTIONS:
            return f"the optimiser {name} is not covered"
        if len(optimizer.param_groups) != 1:
            return "parameter groups are not covered"
        if option := next(filter(group.get, _UNCOVERED_OPTIONS[type(optimizer)]), None):
            return f"{name}'s {option} option is not covered"
        if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
            return "hooks on the optimiser are not covered"
        if "step" in vars(optimizer) and not hasattr(optimizer.step, "_wrapped_by_lr_sched"):
            return "a replaced step method is not covered"
        for parameter in group["params"]:
            if not parameter.requires_grad:
                return "frozen parameters are not covered"
            if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
                return "hooks on gradients are not covered"
    pairs = [
        (module.optimizer, [each for name, each in module.named_parameters() if "_target." not in name])
        for module in ([model.actor, model.critic] if hasattr(model, "actor") else [model.policy])
    ]
    if getattr(model, "ent_coef_optimizer", None):
        pairs.append((model.ent_coef_optimizer, [model.log_ent_coef]))
    for optimizer, trained in pairs:
        if not isinstance(optimizer, th.optim.Optimizer):
            return f"the optimiser {type(optimizer).__name__} is not covered"
        if sorted(map(id, optimizer.param_groups[0]["params"])) != sorted(map(id, trained)):
            return "an optimiser with other parameters than its network's is not covered"
    return None


def _why_not_patched(model: BaseAlgorithm) -> str | None:
    """The engine would bypass these methods."""
    replaced = [name for name in ("predict",) if name in vars(model)]
    replaced += [name for name in BYPASSED_ON_POLICY if name in vars(model.policy)]
    for module in list(model.policy.modules())[1:]:
        replaced += [name for name in vars(module) if callable(getattr(type(module), name, None))]
    return f"a replaced {replaced[0]} method is not covered" if replaced else None
