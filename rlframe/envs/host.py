"""Several envs in one process: the trainer's, or a worker's."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from rlframe.envs.factory import Recipe, creator_of
from rlframe.envs.journal import RestoreError
from rlframe.envs.seeding import global_states, preserving_globals, seed_globals, set_global_states
from rlframe.envs.slot import Slot


class Host:
    """Each method is a request that the pool may send."""

    def __init__(self) -> None:
        self._slots: list[Slot] = []

    def build(
        self, recipe: Recipe, count: int, seed: int, for_eval: bool
    ) -> tuple[spaces.Space, spaces.Space]:
        creator_of(recipe.spec)  # imports its module, and torch if that does
        seed_globals(seed)  # a constructor may draw from them
        for _ in range(count):
            self._slots.append(Slot(recipe, for_eval=for_eval))
        self._space = self._slots[0].env.observation_space
        return self._space, self._slots[0].env.action_space

    def reset(self, seeds: Sequence[int | None], options: Sequence[Any]) -> tuple[Any, tuple[dict, ...]]:
        results = list(map(Slot.reset, self._slots, seeds, options))
        observations, infos = zip(*results, strict=True)
        return _batch(self._space, observations), infos

    def step(
        self, actions: np.ndarray
    ) -> tuple[Any, np.ndarray, np.ndarray, tuple[dict, ...], tuple[Any, ...]]:
        results = [slot.step(action) for slot, action in zip(self._slots, actions, strict=True)]
        observations, rewards, dones, infos, reset_infos = zip(*results, strict=True)
        rewards_array = np.array(rewards, np.float32).reshape(-1)
        return _batch(self._space, observations), rewards_array, np.array(dones), infos, reset_infos

    def rewind(self, seed: int) -> None:
        seed_globals(seed)
        for slot in self._slots:
            slot.rewind()

    def running_scores(self) -> list[tuple[float, int]]:
        return [(slot.tally.score, slot.tally.length) for slot in self._slots]

    def save(self) -> tuple[list[bytes], Any]:
        with preserving_globals():  # a user's state_dict must not make checkpoints change the run
            return [slot.save() for slot in self._slots], global_states()

    def load(self, states: Sequence[bytes], generators: Any) -> list[bool | str]:
        """For each env, why it could not be restored, or else whether it uses the global generators."""
        outcomes: list[bool | str] = []
        for slot, state in zip(self._slots, states, strict=True):
            try:
                outcomes.append(slot.load(state))
            except RestoreError as error:
                outcomes.append(str(error))
            except Exception as error:  # its class has changed, say; the run can still go on
                outcomes.append(f"restoring it raised {error!r}")
        if generators:
            set_global_states(generators)
        return outcomes

    def get_attr(self, indices: Sequence[int], name: str) -> list[Any]:
        return [self._slots[index].env.get_wrapper_attr(name) for index in indices]

    def has_attr(self, indices: Sequence[int], name: str) -> list[bool]:
        return [self._slots[index].env.has_wrapper_attr(name) for index in indices]

    def set_attr(self, indices: Sequence[int], name: str, value: Any) -> list[Any]:
        return [self._slots[index].env.set_wrapper_attr(name, value) for index in indices]

    def call(self, indices: Sequence[int], name: str, args: Any, kwargs: dict[str, Any]) -> list[Any]:
        return [method(*args, **kwargs) for method in self.get_attr(indices, name)]

    def is_wrapped(self, indices: Sequence[int], wrapper_class: type) -> list[bool]:
        return [self._slots[index].is_wrapped(wrapper_class) for index in indices]

    def close(self) -> None:
        while self._slots:
            self._slots.pop().env.close()


def _batch(space: spaces.Space, observations: Sequence[Any]) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _batch(part, [each[key] for each in observations]) for key, part in space.items()}
    return np.array(observations, space.dtype).reshape(len(observations), *(space.shape or ()))
