"""Trust Region Policy Optimization (Schulman et al., 2015)."""

import sb3_contrib

from rlframe.algos.on_policy import OnPolicy


class TRPO(OnPolicy, sb3_contrib.TRPO):
    """Its step is a line search and not the gradient of a loss, so the update is sb3-contrib's own."""

    update_methods = ("_compute_actor_grad", "hessian_vector_product")

    def train(self) -> None:
        if not (self.fast_engine and self.fast_engine.train()):
            super(OnPolicy, self).train()  # skips the update by losses
