"""PPO that never chooses an action which the env masks (Huang and Ontañón, 2020)."""

from typing import Any

import sb3_contrib

from rlframe.algos.on_policy import Evaluated
from rlframe.algos.ppo import ClippedObjective


class MaskablePPO(ClippedObjective, sb3_contrib.MaskablePPO):
    uses_action_masks = True

    def evaluate_batch(self, batch: Any) -> Evaluated:
        actions, masks = self._actions_of(batch), batch.action_masks
        return Evaluated.of(*self.policy.evaluate_actions(batch.observations, actions, action_masks=masks))
