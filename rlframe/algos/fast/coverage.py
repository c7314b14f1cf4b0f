"""Which models the fast engine may run. Anything that is not known to be covered gets a reason."""

import re
import sys
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common import buffers, distributions
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import get_action_dim, get_flattened_obs_dim, is_image_space
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor
from torch import nn

from rlframe.algos import A2C, DQN, PPO, QRDQN, SAC, TD3, TQC, TRPO
from rlframe.algos.base import Algorithm
from rlframe.algos.patches import (
    GLOBAL_MODULE_HOOKS,
    GLOBAL_OPTIMIZER_HOOKS,
    MODULE_HOOKS,
    functions_called_by,
    is_library_code,
    method_names,
    replaced_on_instance,
)
from rlframe.algos.updates import taken_names, update_methods

COVERED: dict[type, str] = {
    SAC: "sac.FastSAC",
    TQC: "tqc.FastTQC",
    TD3: "td3.FastTD3",
    DQN: "dqn.FastDQN",
    QRDQN: "qrdqn.FastQRDQN",
    PPO: "ppo.FastPPO",
    A2C: "a2c.FastA2C",
    TRPO: "trpo.FastTRPO",
}
"""The fast class for each algorithm. They are given by name, since importing one loads numba's kernels."""

BYPASSED_ON_POLICY = (
    "predict",
    "_predict",
    "evaluate_actions",
    "get_distribution",
    "extract_features",
    "_get_action_dist_from_latent",
    "obs_to_tensor",
    "scale_action",
    "unscale_action",
    "set_training_mode",
)

_CALLED_BY_ENGINE = ("_scheduled_optimizers", "is_target_update_due")

_BYPASSED_IN_TORCH = [
    *(
        (kind, name)
        for kind in (th.distributions.Normal, th.distributions.Categorical)
        for name in ("sample", "rsample", "log_prob", "entropy")
    ),
    (nn.Module, "__call__"),
    (nn.utils, "clip_grad_norm_"),
    (nn.functional, "mse_loss"),
    (nn.functional, "smooth_l1_loss"),
]

_OF_SB3S_BUFFERS = vars(buffers)
_LAYERS = (nn.Sequential, nn.Linear, nn.ReLU, nn.Tanh)
_FLATTENERS = (FlattenExtractor, CombinedExtractor, nn.ModuleDict, nn.Flatten)
UNCOVERED_OPTIONS = {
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


def covered_class(model: Algorithm) -> Any:
    """The model's class or base that has a compiled counterpart, or None."""
    return next((base for base in type(model).__mro__ if base in COVERED), None)


def why_not_fast(model: Algorithm) -> str | None:
    """None if the engine covers this freshly built model, else a short phrase that says why not."""
    if covered_class(model) is None:
        return f"{type(model).__name__} is not covered"
    named_class: Any = getattr(model, "_users_class", type(model))
    if not is_library_code(named_class.train):  # a user's train may read `.grad`, which the engine omits
        return "an overridden train runs in torch"
    return why_not_current_model(model) or _why_not_numba()


def _why_not_numba() -> str | None:
    import numba  # only now, since it is slow to import

    return "NUMBA_DISABLE_JIT is set" if numba.config.DISABLE_JIT else None  # type: ignore[attr-defined]


def why_not_current_model(model: Algorithm) -> str | None:
    """The part of `why_not_fast` that a callback can change."""
    if model.device.type != "cpu":
        return f"the device {model.device.type} is not covered"
    checks = (
        _why_not_update,
        _why_not_spaces,
        _why_not_modules,
        _why_not_distribution,
        _why_not_layout,
        _why_not_optimizers,
        _why_not_patched,
    )
    return next(filter(None, (check(model) for check in checks)), None)


def is_stock(buffer: Any, *methods: str) -> bool:
    """Whether these methods are SB3's own, so that the engine may do the same more quickly."""
    for name in methods:  # noqa: SIM110, since a generator would double the cost
        if getattr(getattr(buffer, name), "__globals__", None) is not _OF_SB3S_BUFFERS:
            return False
    return True


def is_plain(buffer: Any, *methods: str) -> bool:
    """Whether this is SB3's basic replay buffer, whose arrays the engine may read and write directly."""
    return (
        type(buffer) is buffers.ReplayBuffer
        and not buffer.optimize_memory_usage
        and is_stock(buffer, *methods)
    )


def optimizer_owners(model: Any) -> list[Any]:
    return [model.actor, model.critic] if isinstance(model, SAC | TQC | TD3) else [model.policy]


def optimizers_of(model: Any) -> list[Any]:
    """Those that the algorithm steps."""
    of_entropy = model.ent_coef_optimizer if isinstance(model, SAC | TQC) else None
    return [owner.optimizer for owner in optimizer_owners(model)] + ([of_entropy] if of_entropy else [])


def action_dist_of(model: Any) -> Any:
    return getattr(optimizer_owners(model)[0], "action_dist", None)


def _why_not_update(model: Any) -> str | None:
    if taken := taken_names(model):
        return f"{type(model).__name__}.{taken[0]} is no override, so SB3's own train runs"
    overridden = [name for name in bypassed_on_model(model) if not is_library_code(getattr(model, name))]
    if model.off_policy and not is_library_code(model.predict):  # which chooses the actions of training too
        overridden.append("predict")
    return f"an overridden {overridden[0]} runs in torch" if overridden else None


def _why_not_spaces(model: Algorithm) -> str | None:
    whole = model.observation_space
    for space in whole.values() if isinstance(whole, spaces.Dict) else [whole]:
        if is_image_space(space):
            return "image observations are not covered"
        if not isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
            return f"{type(space).__name__} observations are not covered"
    if not isinstance(model.action_space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete):
        return f"{type(model.action_space).__name__} actions are not covered"
    return None


def _why_not_modules(model: Algorithm) -> str | None:
    policy = model.policy
    if type(policy) not in (model.policy_aliases["MlpPolicy"], model.policy_aliases["MultiInputPolicy"]):
        return f"the policy {type(policy).__name__} is not covered"
    for name, module in policy.named_modules():
        kind = type(module)
        is_sb3s = kind.__module__.startswith(("stable_baselines3.", "sb3_contrib."))
        is_clip = kind is nn.Hardtanh and name == "actor.mu.1" and model.use_sde
        if "features_extractor" in name:
            if kind not in _FLATTENERS:
                return f"the feature extractor {kind.__name__} is not covered"
        elif not (is_sb3s or is_clip or kind in _LAYERS):
            role = "activation" if kind is policy.activation_fn else "layer"
            return f"the {role} {kind.__name__} is not covered"
        if kind is nn.Linear and module.bias is None:
            return "a layer without a bias is not covered"
        if any(GLOBAL_MODULE_HOOKS) or any(getattr(module, hooks) for hooks in MODULE_HOOKS):
            return "hooks on the networks are not covered"
    parameters = [parameter for _, parameter in policy.named_parameters(remove_duplicate=False)]
    if any(parameter.dtype != th.float32 or not parameter.is_cpu for parameter in parameters):
        return "weights other than float32 are not covered"
    if any(parameter.is_shared() for parameter in parameters):
        return "weights that another process can see are not covered"
    return "shared weights are not covered" if len(set(parameters)) < len(parameters) else None


def _why_not_distribution(model: Any) -> str | None:
    if (distribution := action_dist_of(model)) is None:
        return None
    if type(distribution) not in _DISTRIBUTIONS:
        return f"the distribution {type(distribution).__name__} is not covered"
    if model.use_sde != isinstance(distribution, distributions.StateDependentNoiseDistribution):
        return "a change of use_sde is not covered"
    if isinstance(model, TRPO) and model.use_sde:
        return "TRPO with gSDE is not covered"
    if isinstance(model.policy, ActorCriticPolicy) and model.policy.squash_output:
        return "squash_output is not covered"
    return None


def _why_not_optimizers(model: Any) -> str | None:
    for optimizer in optimizers_of(model):
        name = type(optimizer).__name__
        if type(optimizer) not in UNCOVERED_OPTIONS:
            return f"the optimiser {name} is not covered"
        group = optimizer.param_groups[0]
        if len(optimizer.param_groups) != 1:
            return "parameter groups are not covered"
        if option := next(filter(group.get, UNCOVERED_OPTIONS[type(optimizer)]), None):
            return f"{name}'s {option} option is not covered"
        if any(
            [
                *GLOBAL_OPTIMIZER_HOOKS,
                optimizer._optimizer_step_pre_hooks,
                optimizer._optimizer_step_post_hooks,
            ]
        ):
            return "hooks on the optimiser are not covered"
        if "step" in vars(optimizer) and not hasattr(optimizer.step, "_wrapped_by_lr_sched"):
            return "a replaced step method is not covered"
        if "zero_grad" in vars(optimizer):
            return "a replaced zero_grad method is not covered"
        for parameter in group["params"]:
            if not parameter.requires_grad:
                return "frozen parameters are not covered"
            if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
                return "hooks on gradients are not covered"
    pairs = [
        (module.optimizer, [each for name, each in module.named_parameters() if "_target." not in name])
        for module in optimizer_owners(model)
    ]
    if isinstance(model, SAC | TQC) and model.ent_coef_optimizer:
        pairs.append((model.ent_coef_optimizer, [model.log_ent_coef]))
    for optimizer, trained in pairs:
        if sorted(map(id, optimizer.param_groups[0]["params"])) != sorted(map(id, trained)):
            return "an optimiser with other parameters than its network's is not covered"
    return None


def _why_not_patched(model: Algorithm) -> str | None:
    """Finds a patch of any method whose work the engine would do, and so bypass."""
    replaced = [name for name in BYPASSED_ON_POLICY if name in vars(model.policy)]
    for part in [*list(model.policy.modules())[1:], *filter(None, [action_dist_of(model)])]:
        replaced += replaced_on_instance(part)
    bypassed = bypassed_in_acting(model, model.policy) + bypassed_in_updates(model)
    replaced += [name for owner, name in bypassed if not is_library_code(getattr(owner, name))]
    return f"a replaced {replaced[0]} method is not covered" if replaced else None


def bypassed_on_model(model: Any) -> list[str]:
    """The model's methods whose work the engine's update does."""
    cls: Any = type(model)
    names = [name for name in update_methods(cls) if name not in _CALLED_BY_ENGINE]
    return [*names, "_compute_actor_grad", "hessian_vector_product"] if isinstance(model, TRPO) else names


def bypassed_in_acting(model: Any, network: nn.Module) -> list[tuple[Any, str]]:
    """Each class, with the name of a method of it, whose work the engine does for this network."""
    parts = [model.policy, *network.modules(), *filter(None, [action_dist_of(model)])]
    found = [(cls, name) for cls in dict.fromkeys(map(type, parts)) for name in method_names(cls)]
    if model.off_policy:
        found += [(_sb3_class(model), name) for name in ("_sample_action", "_store_transition")]
        found.append((type(model), "predict"))
    return found


def bypassed_in_updates(model: Any) -> list[tuple[Any, str]]:
    """The other classes and modules, each with the name of a function that an update in torch calls."""
    sb3_class = _sb3_class(model)
    found = [(sb3_class, "train"), *_BYPASSED_IN_TORCH]
    found += [(type(each), name) for each in optimizers_of(model) for name in ("step", "zero_grad")]
    if is_library_code(sb3_class.train):
        module = sys.modules[sb3_class.train.__module__]
        found += [(module, name) for name in functions_called_by(sb3_class.train)]
    return found


def _sb3_class(model: Algorithm) -> Any:
    return covered_class(model).__bases__[-1]


_LETTERS = {nn.Linear: "L", nn.ReLU: "R", nn.Tanh: "T", nn.Hardtanh: "H"}
_HIDDEN = "(L[RT]?)*"  # as in LRLR: linear layers, each with a ReLU, a Tanh or nothing
_WHOLE = f"{_HIDDEN}LT?"


class _Network(NamedTuple):
    name: str
    hidden: list[nn.Module]
    head: list[nn.Module]
    head_pattern: str
    inputs: int
    outputs: int


def _why_not_layout(model: Any) -> str | None:
    """Checks the order and the sizes of the layers, which the kernels do not check themselves."""
    policy = model.policy
    for name, part in vars(model).items():
        if name in policy._modules and part is not policy._modules[name]:
            return f"a {name} that is not the policy's is not covered"
    known, shapes = set(), {}
    networks = _networks(model)
    for network in networks:
        hidden, head = ("".join(_LETTERS.get(type(each), "?") for each in part) for part in network[1:3])
        if not (re.fullmatch(_HIDDEN, hidden) and re.fullmatch(network.head_pattern, head)):
            return f"the order of the layers in {network.name} is not covered"
        linears = [each for each in network.hidden + network.head if isinstance(each, nn.Linear)]
        known |= {id(each) for linear in linears for each in (linear.weight, linear.bias)}
        sizes = [network.inputs, *(len(each.weight) for each in linears[:-1]), network.outputs]
        shapes[network.name] = [(each.weight.shape, each.bias.shape) for each in linears]
        if shapes[network.name] != [((rows, columns), (rows,)) for columns, rows in pairwise(sizes)]:
            return f"the sizes of the layers in {network.name} are not covered"
    online, targets = (
        [shapes[name] for name in shapes if ("_target" in name) == is_target] for is_target in (False, True)
    )
    if targets != online[len(online) - len(targets) :]:
        return "a target network of another shape is not covered"
    if reason := _why_not_log_std(model, networks[0], known):
        return reason
    return (
        None
        if known == set(map(id, policy.parameters()))
        else "parameters outside the layers are not covered"
    )


def _why_not_log_std(model: Any, actor: _Network, known: set[int]) -> str | None:
    """Adds `log_std` to `known`, where that is a parameter."""
    is_on_policy = isinstance(model.policy, ActorCriticPolicy)
    if not (model.use_sde or (is_on_policy and isinstance(model.action_space, spaces.Box))):
        return None
    owner, shape = model.policy if is_on_policy else model.actor, (actor.outputs,)
    if model.use_sde:
        if not actor.hidden:
            return "gSDE without a hidden layer is not covered"
        shape = (actor.head[0].weight.shape[1], actor.outputs if owner.action_dist.full_std else 1)  # type: ignore[assignment, index]
    log_std = owner._parameters.get("log_std")
    known.add(id(log_std))
    return None if log_std is not None and log_std.shape == shape else "this log_std is not covered"


def _networks(model: Any) -> list[_Network]:
    """The networks that the engine computes, with the acting network first and target networks last."""
    policy, space = model.policy, model.action_space
    features = get_flattened_obs_dim(model.observation_space)
    is_box = isinstance(space, spaces.Box)
    actions = get_action_dim(space) if is_box else int(np.sum(space.nvec if space.shape else space.n))
    found = []

    def add(name: str, hidden: str | None, inputs: int, outputs: int, head_pattern: str = _WHOLE) -> None:
        below = _layers(policy.get_submodule(hidden)) if hidden else []
        found.append(
            _Network(name, below, _layers(policy.get_submodule(name)), head_pattern, inputs, outputs)
        )

    if isinstance(policy, ActorCriticPolicy):
        add("action_net", "mlp_extractor.policy_net", features, actions, "L" if model.use_sde else _WHOLE)
        add("value_net", "mlp_extractor.value_net", features, 1)
    elif not is_box:
        name = "q_net" if hasattr(policy, "q_net") else "quantile_net"
        for owner in (name, f"{name}_target"):
            add(f"{owner}.{name}", None, features, actions * getattr(model, "n_quantiles", 1))
    else:
        if not hasattr(policy, "actor_target"):
            add("actor.mu", "actor.latent_pi", features, actions, "LH?" if model.use_sde else "L")
            if not model.use_sde:
                add("actor.log_std", "actor.latent_pi", features, actions, "L")
        for suffix in ("", "_target"):
            if hasattr(policy, "actor_target"):
                add(f"actor{suffix}.mu", None, features, actions)
            critic = getattr(policy, f"critic{suffix}")
            for index, q in enumerate(critic.q_networks):
                outputs = getattr(critic, "n_quantiles", 1)
                found.append(
                    _Network(f"critic{suffix}.qf{index}", [], _layers(q), _WHOLE, features + actions, outputs)
                )
    return found


def _layers(module: nn.Module) -> list[nn.Module]:
    return list(module) if type(module) is nn.Sequential else [module]
