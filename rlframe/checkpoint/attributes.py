"""The attributes of objects that live beside the model: itself, its vector wrappers, the user's callbacks."""

import pickle
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv

from rlframe.envs.fields import Fields
from rlframe.envs.vec_wrappers import vec_wrappers


class Attributes(Fields):
    """References to the model's parts come back as the live parts, and tensors on the model's device."""

    def __init__(self, owners: Mapping[str, Any], model: BaseAlgorithm, skip: Collection[str] = ()) -> None:
        super().__init__(owners, _parts(model), skip)
        self._device = model.device

    def reference_to(self, value: Any) -> Any:
        reference = super().reference_to(value)
        if reference is None and type(value) is torch.Tensor:
            return value.numpy(force=True), value.requires_grad, value.device.type == "cpu"
        if reference is None and isinstance(value, VecEnv):
            raise pickle.PicklingError("an env of the owner's own")
        return reference

    def resolve(self, reference: Any) -> Any:
        if isinstance(reference, str):
            return super().resolve(reference)
        values, requires_grad, on_cpu = reference
        return torch.tensor(values, device="cpu" if on_cpu else self._device, requires_grad=requires_grad)


def _parts(model: BaseAlgorithm) -> dict[str, Any]:
    policy, env = model.policy, model.get_env()
    assert env is not None
    parts: dict[str, Any] = {"model": model, "pool": env.unwrapped}
    parts |= {
        f"model.{name}": vars(model).get(name) for name in ("_logger", "replay_buffer", "rollout_buffer")
    }
    parts |= {f"env.{depth}": wrapper for depth, wrapper in enumerate(vec_wrappers(env))}
    for name, part in [*policy.named_modules(), *policy.named_parameters(), *policy.named_buffers()]:
        parts[f"policy.{name}"] = part
        parts[f"optimizer.{name}"] = getattr(part, "optimizer", None)
    return parts


def callback_attributes(callbacks: Mapping[str, BaseCallback], model: BaseAlgorithm) -> Attributes:
    owners = dict(
        pair for name, callback in callbacks.items() for pair in _family(f"callbacks.{name}", callback)
    )
    return Attributes(owners, model, skip=("model", "locals", "globals", "parent"))


def _family(name: str, callback: BaseCallback) -> Iterator[tuple[str, BaseCallback]]:
    """A callback and those that it triggers."""
    yield name, callback
    for key, value in vars(callback).items():
        for index, child in enumerate(value if isinstance(value, list) else [value]):
            if isinstance(child, BaseCallback) and key != "parent":
                yield from _family(f"{name}.{key}.{index}", child)
