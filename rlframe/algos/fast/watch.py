"""Noticing, in microseconds, that someone has replaced a part of a model."""

from collections.abc import Iterable
from gc import get_referents
from operator import attrgetter, is_
from typing import Any

import torch as th
from torch import nn
from torch.utils.hooks import RemovableHandle

from rlframe.algos.fast.coverage import (
    BYPASSED_ON_POLICY,
    UNCOVERED_OPTIONS,
    action_dist_of,
    bypassed_in_acting,
    bypassed_in_updates,
    bypassed_on_model,
    optimizers_of,
)
from rlframe.algos.patches import GLOBAL_MODULE_HOOKS, GLOBAL_OPTIMIZER_HOOKS, MODULE_HOOKS
from rlframe.algos.updates import update_names

_REQUIRES_GRAD = attrgetter("requires_grad")


class Watch:
    """Remembers the very objects that some dictionaries and lists hold, and where some tensors lie."""

    def __init__(
        self, containers: Iterable[Any], entries: Iterable[tuple[dict, str]], tensors: Iterable[th.Tensor]
    ) -> None:
        """`entries` are single keys of dictionaries whose other contents may change."""
        self._containers, entries, self._tensors = list(containers), list(entries), list(tensors)
        self._owners, self._keys = [owner for owner, _ in entries], [key for _, key in entries]
        self._held, self._addresses = self._contents(), list(map(th.Tensor.data_ptr, self._tensors))

    def _contents(self) -> list[Any]:
        contents = get_referents(*self._containers)  # all their items, in one call
        contents += map(dict.get, self._owners, self._keys)
        return contents

    def has_changed(self) -> bool:
        contents = self._contents()
        is_same = len(contents) == len(self._held) and all(map(is_, contents, self._held))
        return not is_same or list(map(th.Tensor.data_ptr, self._tensors)) != self._addresses


class NetworkWatch(Watch):
    """Watches the layers of one of the model's networks, with their hooks and methods."""

    def __init__(
        self,
        model: Any,
        network: nn.Module,
        containers: Iterable[Any] = (),
        entries: Iterable[Any] = (),
        tensors: Iterable[Any] = (),
        methods: Iterable[tuple[Any, str]] = (),
    ) -> None:
        self._method_owners, self._method_names = zip(
            *bypassed_in_acting(model, network), *methods, strict=True
        )
        modules = list(network.modules())
        parts = [each for module in modules for each in (module._modules, module._parameters) if each]
        parts += [hooks for module in modules for name in MODULE_HOOKS if (hooks := getattr(module, name))]
        parts += filter(None, GLOBAL_MODULE_HOOKS)
        of_model = [
            "policy",
            "predict",
            "use_sde",
            "n_envs",
            *model.policy._modules.keys() & vars(model).keys(),
        ]
        named = [(vars(model), name) for name in of_model]
        named += [(vars(model.policy), name) for name in BYPASSED_ON_POLICY]
        named += [(vars(module), "action_dist") for module in modules if "action_dist" in vars(module)]
        super().__init__(
            [model.policy._modules, *parts, *containers],
            [*named, *entries],
            [*network.parameters(), *tensors],
        )
        self._attributes = [
            vars(each) for each in [*modules, action_dist_of(model)] if each not in (None, model.policy)
        ]
        self._sizes = self._count()

    def _contents(self) -> list[Any]:
        return [*super()._contents(), *map(getattr, self._method_owners, self._method_names)]

    def _count(self) -> tuple[int, int, int]:
        """torch numbers every hook that anyone registers, and a replaced method is one more attribute."""
        return (
            RemovableHandle.next_id,
            sum(map(len, self._attributes)),
            sum(map(th.Tensor.numel, self._tensors)),
        )

    def has_changed(self) -> bool:
        return self._count() != self._sizes or Watch.has_changed(self)


class ModelWatch(NetworkWatch):
    """Watches everything that `why_not_current_model` looks at."""

    def __init__(self, model: Any) -> None:
        owners = [vars(module) for module in model.policy.modules()]
        containers = [owner["q_networks"] for owner in owners if "q_networks" in owner]
        entries = [(owner, key) for owner in owners for key in {"optimizer", "q_networks"} & owner.keys()]
        entries += [(vars(model), "log_ent_coef"), (vars(model), "ent_coef_optimizer")]
        cls: Any = type(model)
        entries += [(vars(model), name) for name in {*bypassed_on_model(model), *update_names(cls)}]
        methods = [(cls, name) for name in bypassed_on_model(model)] + bypassed_in_updates(model)
        containers += filter(None, GLOBAL_OPTIMIZER_HOOKS)
        self._parameters: list[th.Tensor] = []
        for optimizer in (each for each in optimizers_of(model) if type(each) in UNCOVERED_OPTIONS):
            group = optimizer.param_groups[0]
            self._parameters += group["params"]
            containers += [optimizer.param_groups, group["params"]]
            containers += filter(
                None, [optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks]
            )
            entries += [(vars(optimizer), name) for name in ("param_groups", "step", "zero_grad")]
            entries.append((group, "params"))
            entries += [(group, option) for option in ("momentum", "centered") if option in group]
        for parameter in self._parameters:
            containers += filter(None, [parameter._backward_hooks, parameter._post_accumulate_grad_hooks])
        tensors = filter(th.is_tensor, [vars(model).get("log_ent_coef")])
        super().__init__(model, model.policy, containers, entries, tensors, methods)
        self._trained = list(map(_REQUIRES_GRAD, self._parameters))

    def has_changed(self) -> bool:
        return list(map(_REQUIRES_GRAD, self._parameters)) != self._trained or NetworkWatch.has_changed(self)
