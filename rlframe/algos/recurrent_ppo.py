"""PPO with an LSTM in the policy."""

from typing import Any

import sb3_contrib
import torch as th

from rlframe.algos.on_policy import Evaluated
from rlframe.algos.ppo import ClippedObjective


class RecurrentPPO(ClippedObjective, sb3_contrib.RecurrentPPO):
    """A batch holds sequences that are padded to one length. `batch.mask` is 0 for the padding."""

    is_recurrent = True

    policy: Any

    def evaluate_batch(self, batch: Any) -> Evaluated:
        memory = batch.lstm_states, batch.episode_starts
        return Evaluated.of(
            *self.policy.evaluate_actions(batch.observations, self._actions_of(batch), *memory)
        )

    def _without_padding(self, batch: Any, evaluated: Evaluated) -> tuple[Any, Evaluated]:
        is_real = batch.mask > 1e-8
        fields = ("old_values", "old_log_prob", "advantages", "returns")
        batch = batch._replace(**{name: getattr(batch, name)[is_real] for name in fields})
        return batch, Evaluated(*(each[is_real] for each in evaluated))

    def _squared_error(self, returns: th.Tensor, values: th.Tensor) -> th.Tensor:
        """Written as in sb3-contrib, since `mse_loss` would round the gradient differently."""
        return ((returns - values) ** 2).mean()
