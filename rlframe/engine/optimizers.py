"""The steps of Adam and RMSprop as part of a graph, on the state of the user's own optimiser.

torch's versions read their step counts into Python, so they cannot be traced.
"""

from collections.abc import Callable
from typing import Any

import torch
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer, RMSprop
from torch.optim import optimizer as torch_optimizer

from rlframe.engine.graph import Value, apply
from rlframe.engine.refusals import is_library_function

Number = Callable[..., Value]
"""Makes a graph's value of a number or a symbol, as float32 unless it is given another dtype."""

GLOBAL_HOOKS = (torch_optimizer._global_optimizer_pre_hooks, torch_optimizer._global_optimizer_post_hooks)
HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")


def is_compiled(optimizer: Optimizer, step: Any) -> bool:
    """Whether `stepped` does all that `step`, the optimiser's method, would do."""
    if type(optimizer) not in (Adam, AdamW, RMSprop, RMSpropTFLike) or not is_library_function(step):
        return False
    if any(GLOBAL_HOOKS) or any(getattr(optimizer, name) for name in HOOKS):
        return False
    return all(
        not any(group.get(option) for option in ("momentum", "centered", "differentiable", "capturable"))
        and not any(isinstance(each, Tensor) for each in (group["lr"], *group.get("betas", ())))
        and all(each.dtype == torch.float32 for each in group["params"])
        for group in optimizer.param_groups
    )


def first_state(optimizer: Optimizer, group: dict[str, Any], parameter: Tensor) -> dict[str, Any]:
    if type(optimizer) is RMSpropTFLike:
        return {"step": 0, "square_avg": torch.ones_like(parameter)}
    names = (
        ["exp_avg", "exp_avg_sq"] + ["max_exp_avg_sq"] * group["amsgrad"]
        if "betas" in group
        else ["square_avg"]
    )
    return {"step": torch.tensor(0.0)} | {name: torch.zeros_like(parameter) for name in names}


def stepped(
    optimizer: Optimizer, group: dict[str, Any], rate: Value, number: Number, state: dict[str, Value]
) -> dict[str, Value]:
    """`state` has the parameter and its gradient too. Returns the entries that change."""
    new = {"step": state["step"] + 1} if "step" in state else {}
    parameter, gradient = (
        state["parameter"],
        -state["gradient"] if group.get("maximize") else state["gradient"],
    )
    if group["weight_decay"] and group.get("decoupled_weight_decay"):
        parameter = parameter * (1 - rate * number(group["weight_decay"], torch.float64)).to(torch.float32)
    elif group["weight_decay"]:
        gradient = gradient + number(group["weight_decay"]) * parameter

    def running_square(name: str, decay: Any) -> Value:
        new[name] = number(decay) * state[name] + number(1 - decay) * gradient * gradient
        return new[name]

    eps = number(group["eps"])
    if "betas" not in group:
        square = running_square("square_avg", group["alpha"])
        spread = (
            apply("sqrt", square + eps) if type(optimizer) is RMSpropTFLike else apply("sqrt", square) + eps
        )
        return new | {"parameter": parameter - rate.to(torch.float32) * gradient / spread}

    beta1, beta2 = group["betas"]
    mean = new["exp_avg"] = state["exp_avg"] + number(1 - beta1) * (gradient - state["exp_avg"])
    square = running_square("exp_avg_sq", beta2)
    if group["amsgrad"]:
        square = new["max_exp_avg_sq"] = apply("maximum", state["max_exp_avg_sq"], square)
    first, second = (1 - apply("pow", number(beta, torch.float64), new["step"]) for beta in (beta1, beta2))
    size, correction = (rate / first).to(torch.float32), (1 / apply("sqrt", second)).to(torch.float32)
    return new | {"parameter": parameter - size * mean / (apply("sqrt", square) * correction + eps)}
