"""Whether a model's layers are wired as the engine computes them. The kernels check no sizes themselves."""

import re
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import get_action_dim, get_flattened_obs_dim
from torch import nn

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


def why_not_wired(model: Any) -> str | None:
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
    if reason := _why_not_its_spread(model, networks[0], known):
        return reason
    return (
        None
        if known == set(map(id, policy.parameters()))
        else "parameters outside the layers are not covered"
    )


def _why_not_its_spread(model: Any, actor: _Network, known: set[int]) -> str | None:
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
    """The acting one comes first, and those with a target come last."""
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
        for twin in ("", "_target"):
            if hasattr(policy, "actor_target"):
                add(f"actor{twin}.mu", None, features, actions)
            critic = getattr(policy, f"critic{twin}")
            for index, q in enumerate(critic.q_networks):
                outputs = getattr(critic, "n_quantiles", 1)
                found.append(
                    _Network(f"critic{twin}.qf{index}", [], _layers(q), _WHOLE, features + actions, outputs)
                )
    return found


def _layers(module: nn.Module) -> list[nn.Module]:
    return list(module) if type(module) is nn.Sequential else [module]
