"""Trust Region Policy Optimization (Schulman et al., 2015)."""

import sb3_contrib

from rlframe.algos.on_policy import OnPolicy


class TRPO(OnPolicy, sb3_contrib.TRPO):
    """TRPO steps by a line search rather than by minimising a loss, so its update stays sb3-contrib's."""

    def train(self) -> None:
        if not (self.fast_engine and self.fast_engine.train()):
            super(OnPolicy, self).train()  # sb3-contrib's train, past OnPolicy's
