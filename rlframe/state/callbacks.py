"""The state of the user's own SB3 callbacks."""

from collections.abc import Iterator, Mapping

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback

from rlframe.state.attributes import Attributes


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
