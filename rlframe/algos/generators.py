"""Saving, restoring and seeding the random generators that training uses outside the envs.

Those are Python's, NumPy's and torch's global generators, the GPU's, and the action space's.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from stable_baselines3.common.base_class import BaseAlgorithm

from rlframe.envs.seeding import global_states, seed_globals, set_global_states

_WITH_OWN_GENERATOR = ("cuda", "mps")


def generator_states(model: BaseAlgorithm) -> dict[str, Any]:
    states = {"globals": global_states(), "actions": model.action_space.np_random.bit_generator.state}
    if (kind := model.device.type) in _WITH_OWN_GENERATOR:
        states[kind] = getattr(torch, kind).get_rng_state(model.device).numpy()
    return states


def set_generator_states(model: BaseAlgorithm, states: dict[str, Any]) -> None:
    set_global_states(states["globals"])
    if (state := states.get(model.device.type)) is not None:
        getattr(torch, model.device.type).set_rng_state(torch.tensor(state), model.device)
    model.action_space.np_random.bit_generator.state = states["actions"]


def seed_generators(model: BaseAlgorithm, seed: int) -> None:
    seed_globals(seed)
    if model.device.type == "cuda":
        with torch.cuda.device(model.device):  # torch seeds the current GPU, which need not be the model's
            torch.cuda.manual_seed(seed)
    elif model.device.type == "mps":
        torch.mps.manual_seed(seed)
    model.action_space.seed(seed)


@contextmanager
def preserving_generators(model: BaseAlgorithm) -> Iterator[None]:
    """Restores the generators on leaving, so that random draws inside the block do not affect training."""
    states = generator_states(model)
    try:
        yield
    finally:
        set_generator_states(model, states)
