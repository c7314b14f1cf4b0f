"""The envs' state: each env in the pool, and the vector wrappers around it."""

from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecNormalize

from rlframe.checkpoint.attributes import Attributes
from rlframe.envs.pool import EnvPool
from rlframe.envs.vec_wrappers import vec_wrappers

_REBUILT = ("venv", "class_attributes", "observation_space", "action_space", "obs_spaces", "render_mode")


def save_envs(model: BaseAlgorithm, pool: EnvPool, *, with_statistics: bool) -> dict[str, Any]:
    return {"pool": pool.save(), "wrappers": _wrappers(model, with_statistics).save()}


def load_envs(model: BaseAlgorithm, pool: EnvPool, saved: dict[str, Any]) -> tuple[bool, str | None]:
    """Whether the envs are back in their episodes, and the reason if the run is no longer exact."""
    _wrappers(model, with_statistics=True).load(saved["wrappers"])
    outcomes = pool.load(saved["pool"])
    if problem := next((outcome for outcome in outcomes if isinstance(outcome, str)), None):
        return (
            False,
            f"{pool.recipe.spec.id} could not be restored ({problem}), so its episodes were cut short",
        )
    if saved["pool"]["workers"] != pool.workers and any(outcomes):
        return True, (
            f"env.workers changed from {saved['pool']['workers']} to {pool.workers}, and the env draws from "
            "the global generators, which each process has its own of"
        )
    return True, None


def _wrappers(model: BaseAlgorithm, with_statistics: bool) -> Attributes:
    env = model.get_env()
    assert env is not None
    owners = {
        f"env.{depth}": wrapper
        for depth, wrapper in enumerate(vec_wrappers(env))
        if with_statistics or not isinstance(wrapper, VecNormalize)
    }
    return Attributes(owners, model, skip=_REBUILT)
