"""Every generator that training draws from outside the envs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from stable_baselines3.common.base_class import BaseAlgorithm

from rlframe.envs.seeding import global_states, seed_globals, set_global_states


def generator_states(model: BaseAlgorithm) -> dict[str, Any]:
    on_cuda = model.device.type == "cuda"
    return {
        "globals": global_states(),
        "cuda": torch.cuda.get_rng_state(model.device).numpy() if on_cuda else None,
        "actions": model.action_space.np_random.bit_generator.state,
    }


def set_generator_states(model: BaseAlgorithm, states: dict[str, Any]) -> None:
    set_global_states(states["globals"])
    if states["cuda"] is not None and model.device.type == "cuda":
        torch.cuda.set_rng_state(torch.tensor(states["cuda"]), model.device)
    model.action_space.np_random.bit_generator.state = states["actions"]


def seed_generators(model: BaseAlgorithm, seed: int) -> None:
    seed_globals(seed)
    if model.device.type == "cuda":
        torch.cuda.manual_seed(seed)
    model.action_space.seed(seed)


@contextmanager
def preserving_generators(model: BaseAlgorithm) -> Iterator[None]:
    """Whatever is drawn inside leaves no mark on training."""
    states = generator_states(model)
    try:
        yield
    finally:
        set_generator_states(model, states)
