"""Augmented Random Search (Mania et al., 2018), which has no gradients and no buffer."""

from typing import Any

import sb3_contrib
import torch as th

from rlframe.algos.base import Algorithm


class ARS(Algorithm, sb3_contrib.ARS):
    samples_actions = False
    explores_in_weights = True
    supports_many_envs = False
    tracks_success = False

    weights: Any

    def _do_one_update(self, *args: Any, **kwargs: Any) -> None:
        """ARS has no `collect_rollouts`. This method plays its episodes, so the boundary comes here."""
        with self._collecting():
            super()._do_one_update(*args, **kwargs)

    def after_collection(self, first_step: int) -> None:
        self._clear_logged_values()

    def after_loading_weights(self) -> None:
        """The search perturbs a flat copy of the weights, which has to follow the loaded ones."""
        self.weights = th.nn.utils.parameters_to_vector(self.policy.parameters()).detach()
