"""Reading checkpoints of format 1, which hold pickled attributes and, for a simulator, its open episode."""

import hashlib
import io
import pickle
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any

import gymnasium as gym
import numpy as np

from rlframe.envs.seeding import set_global_states

_SCALARS = (bool, int, float, str, type(None))


def load_attributes(
    saved: bytes,
    owners: Mapping[str, Any],
    context: Mapping[str, Any],
    wanted: Callable[[str], bool] = lambda key: True,
    device: Any = "cpu",
) -> None:
    live = {**context, **owners}
    for name, entries in _loads(saved, live, device).items():
        owner = owners[name]
        for key, (kind, value) in entries.items():
            if not wanted(key):
                continue
            if kind == "own":
                owner.load_state_dict(value)
            elif kind == "nested" and hasattr(type(vars(owner).get(key)), "load_state_dict"):
                vars(owner)[key].load_state_dict(value)
            elif kind == "function" and not _refill_closure(vars(owner).get(key), *value[:2]) and value[2]:
                vars(owner)[key] = _loads(value[2], live, device)
            elif kind == "value":
                vars(owner)[key] = value


def load_env(layers: Mapping[str, gym.Env], simulator: gym.Env, saved: bytes) -> None:
    """`simulator` is the bare env, or rlframe's wrapper directly around it."""
    state, bare = pickle.loads(saved), simulator.unwrapped
    if state["lost"]:
        raise ValueError(state["lost"])
    if state["journal"]:
        _play_episode_again(simulator, state["journal"])
    owners = {**layers, "Tally": layers["RawScore"], "env": bare}
    load_attributes(state["fields"], owners, {"journal": simulator})
    if isinstance(bare.np_random, np.random.Generator):
        bare.np_random.bit_generator.state = state["generator"]


def _play_episode_again(simulator: gym.Env, journal: dict[str, Any]) -> None:
    bare: Any = simulator.unwrapped
    start, total = journal["start"], 0.0

    def set_generators(own: Any, global_generators: Any) -> None:
        bare.np_random.bit_generator.state = own
        if global_generators:
            set_global_states(global_generators)

    _set_small_attributes(bare, start["fields"], with_arrays=True)
    if start["emulator"] is not None:
        bare.ale.restoreState(start["emulator"])
    set_generators(start["generator"], start["globals"])
    observation, _ = simulator.reset(**start["arguments"])
    for action, *generators in journal["steps"]:
        set_generators(*generators)
        observation, reward, *_ = simulator.step(action)
        total += float(reward)
    if _digest([observation, total]) != journal["digest"]:
        raise ValueError("playing its episode again led to another observation")
    # The episode has rebuilt the arrays, and one may be a view into the simulator.
    _set_small_attributes(bare, journal["end"], with_arrays=False)


def _set_small_attributes(bare: gym.Env, saved: dict[str, Any], with_arrays: bool) -> None:
    current = vars(bare)
    for name, value in saved.items():
        if not isinstance(value, bytes):
            # A None from before the first reset must not replace a simulator that is running now.
            if type(current.get(name)) in _SCALARS:
                current[name] = value
        elif with_arrays or not isinstance(current.get(name), np.ndarray):
            current[name] = _loads(value, {"env": bare}, "cpu")


def _refill_closure(current: Any, signature: Any, cells: list[Any]) -> bool:
    if (
        not isinstance(current, FunctionType)
        or (current.__qualname__, current.__code__.co_freevars) != signature
    ):
        return False
    for cell, value in zip(current.__closure__ or (), cells, strict=True):
        if not isinstance(value, FunctionType):
            cell.cell_contents = value
    return True


def _loads(saved: bytes, live: Mapping[str, Any], device: Any) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, reference: Any) -> Any:
            if isinstance(reference, str):
                return live[reference]
            import torch

            values, requires_grad, on_cpu = reference
            return torch.tensor(values, device="cpu" if on_cpu else device, requires_grad=requires_grad)

    return Unpickler(io.BytesIO(saved)).load()


def _digest(value: Any) -> str:
    if isinstance(value, dict):
        value = [value[key] for key in sorted(value)]
    if isinstance(value, list | tuple):
        return hashlib.sha256("".join(map(_digest, value)).encode()).hexdigest()
    array = np.asarray(value)
    return hashlib.sha256(repr(value).encode() if array.dtype == object else array.tobytes()).hexdigest()


def _update_attributes(target: Any, attributes: dict[str, Any]) -> None:
    """Checkpoints refer to this function by its module and name."""
    vars(target).update(attributes)
