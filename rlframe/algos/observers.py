"""Telling the forward hooks that only observe, such as a logger of activations, from those that act.

Comparing the policy's actions with and without a hook would miss one that seldom matters, such as a clamp. So
a trial checks what each hook does with its arguments, and its code is read for branches that the trial skips.
"""

import dis
import types
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from rlframe.algos.generators import preserving_generators
from rlframe.algos.policy_patches import HOOKS, inner_function, package_of
from rlframe.snapshot import Baseline


def observing_hooks(model: Any) -> set[int]:
    """The ids of the policy's hooks that ran in a trial and can be seen to change nothing in the network."""
    tables = [(slot, vars(module)[slot]) for module in model.policy.modules() for slot in HOOKS]
    hooks = [hook for _, table in tables for hook in table.values()]
    suspects = {id(hook) for hook in hooks if package_of(hook) != "torch" and not _may_act_unseen(hook)}
    if not suspects:
        return set()
    ran, acted = set(), set()

    def watched(slot: str, hook: Callable[..., Any], module: torch.nn.Module, *given: Any) -> Any:
        state = [given, [*module.parameters()], [*module.buffers()]]
        before = tree_leaves(state)
        copies = [(each, each._version, each.clone()) for each in before if torch.is_tensor(each)]
        result = hook(module, *given)
        replaceable = given[-1] if slot == "_forward_hooks" else given
        ran.add(id(hook))
        if not (
            (result is None or _are_same(tree_leaves(result), tree_leaves(replaceable)))
            and _are_same(tree_leaves(state), before)
            and all(each._version == version and each.equal(copy) for each, version, copy in copies)
        ):
            acted.add(id(hook))
        return result

    originals = [dict(table) for _, table in tables]
    with _leaving_no_trace(model, hooks):
        try:
            for slot, table in tables:
                table.update({key: partial(watched, slot, hook) for key, hook in table.items()})
            _run_networks(model)
        finally:
            for (_, table), original in zip(tables, originals, strict=True):
                table.clear()
                table.update(original)
    return (suspects & ran) - acted


def _are_same(first: list[Any], second: list[Any]) -> bool:
    return [*map(id, first)] == [*map(id, second)]


def _run_networks(model: Any) -> None:
    """A user's policy may take other arguments. The hooks that then do not run count as acting."""
    policy, observations = model.policy, model._last_obs
    if observations is None:
        observations = deepcopy(model.observation_space).sample()
    with torch.no_grad(), suppress(Exception):
        policy.predict(observations, deterministic=True)
        policy.predict(observations, deterministic=False)
        tensors, _ = policy.obs_to_tensor(observations)
        outputs = policy(tensors)
        if hasattr(policy, "critic"):
            policy.critic(tensors, outputs)


@contextmanager
def _leaving_no_trace(model: Any, hooks: list[Any]) -> Iterator[None]:
    """Undoes changes to the generators, the model and what the hooks hold, which may affect training."""
    roots = {"model": model} | {f"hook{index}": hook for index, hook in enumerate(hooks)}
    context = {
        name: vars(model).get(name) for name in ("env", "replay_buffer", "rollout_buffer", "_envs_of_run")
    }
    optimizers = (vars(module).get("optimizer") for module in model.policy.modules())
    skip: dict[int, Collection[str]] = {id(each): ("state",) for each in optimizers if each is not None}
    skip |= {id(weights): ("grad",) for weights in model.policy.parameters()}
    with preserving_generators(model):
        undo = Baseline(roots, context, skip, model.device).remember(large_arrays=True)
        try:
            yield
        finally:
            undo()


def _may_act_unseen(hook: Any) -> bool:
    """Whether the hook's own code writes into an argument, or has a branch and returns a new value."""
    function = inner_function(hook)
    if not isinstance(function, types.FunctionType):
        return False
    code, steps = function.__code__, list(dis.get_instructions(function))
    arguments = set(code.co_varnames[: code.co_argcount]) - {"self"}
    # An expression such as `output[0]` or `output.mul_` starts at the same place in the source as `output`.
    starts = {_start(step) for step in steps if _loads(step, arguments)}
    if any(_writes_in_place(step) and _start(step) in starts for step in steps):
        return True
    assigned = {name for step in steps if step.opname.startswith("STORE_") for name in _names(step)}
    returns_new_value = any(
        step.opname == "RETURN_VALUE"
        and (step.is_jump_target or not (last.argrepr == "None" or _loads(last, arguments - assigned)))
        for last, step in pairwise(steps)
    )
    return returns_new_value and any("_IF_" in step.opname for step in steps)


def _start(step: dis.Instruction) -> tuple[int | None, int | None] | None:
    return (step.positions.lineno, step.positions.col_offset) if step.positions else None


def _names(step: dis.Instruction) -> tuple[Any, ...]:
    return step.argval if isinstance(step.argval, tuple) else (step.argval,)  # Python 3.13 merges two steps


def _loads(step: dis.Instruction, names: set[str]) -> bool:
    return step.opname.startswith(("LOAD_FAST", "LOAD_DEREF")) and _names(step)[0] in names


def _writes_in_place(step: dis.Instruction) -> bool:
    if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):  # torch's in-place methods end in one underscore
        return bool(step.argval.endswith("_") and not step.argval.endswith("__"))
    is_augmented = step.opname == "BINARY_OP" and step.argrepr.endswith("=")
    return is_augmented or step.opname in ("STORE_SUBSCR", "STORE_SLICE")
