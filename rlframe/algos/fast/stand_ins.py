"""What the engine puts on the policy and buffer during a rollout. Their copies and pickles leave it out."""

from collections.abc import Callable
from typing import Any

import torch as th


class TemporaryMethod:
    """An instance attribute that stands in for a method."""

    def __init__(self, owner: Any, name: str, method: Callable[..., Any]) -> None:
        self._owner, self._name, self._method = owner, name, method

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._method(self._owner, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._owner, self._name)

    def put(self) -> None:
        """Unless the user has put something there."""
        vars(self._owner).setdefault(self._name, self)

    def remove(self) -> None:
        if vars(self._owner).get(self._name) is self:
            del vars(self._owner)[self._name]


class DistributionOnDemand:
    """For `action_dist.distribution`, which the engine does not need and a callback may read."""

    def __init__(self, action_dist: Any, forward: Callable[[], Any]) -> None:
        """`forward` is SB3's pass that sets the real one."""
        self._action_dist, self._forward = action_dist, forward

    def _real(self) -> Any:
        with th.no_grad():
            self._forward()
        return self._action_dist.distribution

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._real(), name)

    def __getitem__(self, index: int) -> Any:
        return self._real()[index]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()
