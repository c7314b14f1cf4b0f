"""Turning losses into optimiser steps and `train/*` scalars."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import numpy as np
import torch as th

from rlframe.algos.base import Algorithm
from rlframe.algos.patches import is_library_code, is_patched
from rlframe.errors import UsageError


class GradientUpdates(Algorithm):
    """For algorithms that learn by minimising losses."""

    update_methods: ClassVar[tuple[str, ...]] = ()
    """The losses, and the other methods that an update calls. The fast engine steps aside for overrides."""

    _recorded: dict[str, list[float]] | None = None

    def minimize(
        self, loss: th.Tensor, optimizer: th.optim.Optimizer, max_grad_norm: float | None = None
    ) -> None:
        """Makes one step down the gradient. `max_grad_norm` applies to the whole policy."""
        optimizer.zero_grad()
        loss.backward()
        if max_grad_norm is not None:
            th.nn.utils.clip_grad_norm_(self.policy.parameters(), max_grad_norm)
        optimizer.step()

    def record_train(self, name: str, value: th.Tensor | float) -> None:
        """Logs `train/<name>` as the mean of the values that this call of `train` gives it."""
        if self._recorded is not None:
            self._recorded[name].append(value.item() if isinstance(value, th.Tensor) else value)

    def _compute(self, name: str, batch: Any, *, record: bool = True) -> th.Tensor:
        """Calls the loss of that name, which may be a user's."""
        loss = getattr(self, name)(batch)
        if not isinstance(loss, th.Tensor) or loss.numel() != 1:
            given = f"shape {tuple(loss.shape)}" if isinstance(loss, th.Tensor) else type(loss).__name__
            raise UsageError(
                f"{type(self).__name__}.{name} must return a scalar tensor, such as a mean over the batch. "
                f"It returned {given}."
            )
        if record:
            self.record_train(name, loss)
        return loss

    @contextmanager
    def _training(self) -> Iterator[None]:
        """Encloses the updates of one call of `train`, and logs what they recorded."""
        self.policy.set_training_mode(True)
        self._update_learning_rate(self._scheduled_optimizers())
        recorded: dict[str, list[float]] = defaultdict(list)
        self._recorded = recorded
        try:
            yield
        finally:
            vars(self).pop("_recorded", None)
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        for name, values in recorded.items():
            self.logger.record(f"train/{name}", np.mean(values))

    def _scheduled_optimizers(self) -> Any:
        """The optimiser, or the list of them, that follows `learning_rate`."""
        return self.policy.optimizer

    def overridden_update_methods(self) -> list[str]:
        """Those that a subclass or a patch has replaced."""
        return [name for name in self._steps_of_update() if not is_library_code(getattr(self, name))]

    def _steps_of_update(self) -> tuple[str, ...]:
        return ("gradient_step" if self.off_policy else "train_on_rollout", "minimize", *self.update_methods)

    def _must_defer_to(self, sb3_train: Any) -> bool:
        """Whether SB3's `train` has to run in place of rlframe's, usually because it has been patched."""
        if not all(callable(getattr(self, name)) for name in self._steps_of_update()):
            return True  # code written for SB3 keeps a value in an attribute such as `model.loss`
        if not is_patched(sb3_train):
            return False
        if overridden := self.overridden_update_methods():
            raise UsageError(
                f"{type(self).__name__} overrides {overridden[0]}, which SB3's train never calls, and that "
                "train is patched too. Move the patch into an override of train in the same class."
            )
        return True
