"""One fused Adam step over flat weights, on the state of the model's own optimiser."""

import numpy as np
import torch as th

from rlframe.algos.fast.kernels import aligned_zeros
from rlframe.algos.fast.weights import FlatWeights

# The moments of an idle unit decay into denormal numbers, which many processors handle very slowly.
# Zeroing them by step count needs no processor flag, which would differ between threads.
FLUSH_EVERY = 64
NEGLIGIBLE = {"exp_avg": 1e-30, "exp_avg_sq": 1e-36}


def why_not_flat(optimizer: th.optim.Optimizer) -> str | None:
    if type(optimizer) not in (th.optim.Adam, th.optim.AdamW):
        return f"the optimiser {type(optimizer).__name__} is not covered"
    if len(optimizer.param_groups) != 1:
        return "parameter groups are not covered"
    group = optimizer.param_groups[0]
    for option in ("capturable", "differentiable"):
        if group[option]:
            return f"Adam's {option} option is not covered"
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        return "hooks on the optimiser are not covered"
    for parameter in group["params"]:
        if not parameter.requires_grad:
            return "frozen parameters are not covered"
        if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
            return "hooks on gradients are not covered"
    return None


class FlatAdam:
    """The optimiser's state entries are views of these arrays, so its `state_dict` is always current."""

    def __init__(self, optimizer: th.optim.Optimizer, weights: FlatWeights) -> None:
        self.optimizer, self.weights = optimizer, weights
        self._gradient = th.from_numpy(weights.gradients)
        self._steps = aligned_zeros(len(weights.parameters))
        self._allocate()

    def _allocate(self) -> None:
        self._amsgrad = self.optimizer.param_groups[0]["amsgrad"]
        names = ["exp_avg", "exp_avg_sq"] + ["max_exp_avg_sq"] * self._amsgrad
        self._moments = {name: aligned_zeros(self.weights.values.size) for name in names}
        self._tensors = [th.from_numpy(flat) for flat in self._moments.values()]
        views = {name: self.weights.split(flat) for name, flat in self._moments.items()}
        self._entries = [
            {"step": th.from_numpy(self._steps[i : i + 1].reshape(())), **{n: views[n][i] for n in names}}
            for i in range(len(self._steps))
        ]
        self._published = False

    def adopt(self) -> bool:
        """Take over state that was loaded or cleared. False if one flat step cannot stand in for torch's."""
        if why_not_flat(self.optimizer) is not None:
            return False
        states = [self.optimizer.state.get(parameter, {}) for parameter in self.weights.parameters]
        if self._published and all(
            state is entry for state, entry in zip(states, self._entries, strict=True)
        ):
            return bool(self._steps.min() == self._steps.max())
        counts = [float(state["step"]) if state else 0.0 for state in states]
        if min(counts) != max(counts):
            return False
        self._allocate()
        self._steps[:] = counts
        if counts[0]:
            for state, entry in zip(states, self._entries, strict=True):
                for name in self._moments:
                    entry[name].copy_(state[name])
            self._publish()
        return True

    def _publish(self) -> None:
        gradients = self.weights.split(self.weights.gradients)
        own = dict(zip(self.weights.parameters, zip(self._entries, gradients, strict=True), strict=True))
        for parameter in self.optimizer.param_groups[0]["params"]:
            self.optimizer.state[parameter], parameter.grad = own[parameter]
        self._published = True

    def step(self) -> None:
        if not self._published:  # as in torch, there is no state before the first step
            self._publish()
        group = self.optimizer.param_groups[0]
        self._steps += 1
        is_decoupled = group.get("decoupled_weight_decay", type(self.optimizer) is th.optim.AdamW)
        kernel = th._fused_adamw_ if is_decoupled else th._fused_adam_
        kernel(
            [self.weights.tensor],
            [self._gradient],
            self._tensors[:1],
            self._tensors[1:2],
            self._tensors[2:],
            [self._entries[0]["step"]],
            lr=float(group["lr"]),
            beta1=float(group["betas"][0]),
            beta2=float(group["betas"][1]),
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            amsgrad=self._amsgrad,
            maximize=group["maximize"],
        )
        if int(self._steps[0]) % FLUSH_EVERY == 0:
            for name, negligible in NEGLIGIBLE.items():
                moment = self._moments[name]
                moment *= np.abs(moment) >= negligible
