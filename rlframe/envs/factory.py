"""From the env settings to a recipe that any process can make an env from."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from rlframe.config.presets import is_atari
from rlframe.config.python_objects import find_env, note_use
from rlframe.config.schema import EnvSettings
from rlframe.config.targets import (
    check_arguments,
    factory,
    import_module,
    instantiate_within,
    locate,
    require_extra,
)
from rlframe.envs.wrappers import SeedEveryReset
from rlframe.errors import UsageError, did_you_mean

_TAKEN_BY_MAKE = ("max_episode_steps", "disable_env_checker")


@dataclass(frozen=True)
class Recipe:
    """Holds the spec rather than the id: an env registered in this process is unknown to a worker."""

    spec: EnvSpec
    kwargs: dict[str, Any]
    wrappers: list[Callable[[gym.Env], gym.Env]]

    def make(self) -> gym.Env:
        return gym.make(self.spec, **copy.deepcopy(self.kwargs))

    def wrap(self, env: gym.Env) -> gym.Env:
        for wrapper in copy.deepcopy(self.wrappers):
            env = wrapper(env)
        return env

    @property
    def max_episode_steps(self) -> int | None:
        limit = self.kwargs.get("max_episode_steps") or self.spec.max_episode_steps
        return limit if limit and limit > 0 else None


def creator_of(spec: EnvSpec) -> Callable[..., Any]:
    return spec.entry_point if callable(spec.entry_point) else load_env_creator(str(spec.entry_point))


def make_recipe(settings: EnvSettings, *, for_eval: bool = False) -> Recipe:
    spec = _find_spec(settings.id)
    creator = creator_of(spec)
    kwargs: dict[str, Any] = {}
    for key in ("kwargs", "eval_kwargs") if for_eval else ("kwargs",):
        given = getattr(settings, key)
        check_arguments(creator, given.keys() - _TAKEN_BY_MAKE, f"env.{key}")
        kwargs |= instantiate_within(given)
    if isinstance(limit := kwargs.get("max_episode_steps"), float) and limit.is_integer():
        kwargs["max_episode_steps"] = int(limit)
    wrappers = [factory(wrapper, "env.wrappers", positional=1) for wrapper in settings.wrappers]
    if settings.atari:
        require_extra("atari", ["ale_py", "cv2"], "env.atari")
        from stable_baselines3.common.atari_wrappers import AtariWrapper

        kwargs.setdefault("frameskip", 1)  # the wrapper skips frames, and must see each one
        wrappers.insert(0, AtariWrapper)
    if settings.seed_resets:
        wrappers.insert(0, SeedEveryReset)
    return Recipe(spec, kwargs, wrappers)


def _find_spec(env_id: str) -> EnvSpec:
    if given := find_env(env_id):
        return EnvSpec(env_id.replace("@", "-"), entry_point=given)
    module, _, name = env_id.rpartition(":")
    if is_atari(name):
        require_extra("atari", ["ale_py"], f"env.id={env_id}")
        import_module("ale_py", "env.id")
    imported = import_module(module, "env.id") if module else None
    if name in gym.registry:
        spec = gym.registry[name]
        for extra, simulator in {"mujoco": "mujoco", "box2d": "Box2D"}.items():
            if str(spec.entry_point).startswith(f"gymnasium.envs.{extra}"):
                require_extra(extra, [simulator], f"env.id={env_id}")
        if getattr(spec.entry_point, "__module__", None) == "gymnasium.envs":  # a stub that only raises
            newest = max(key for key, other in gym.registry.items() if other.name == spec.name)
            raise UsageError(f"env.id: Gymnasium no longer ships {name}. Use {newest}.")
        note_use(creator_of(spec))
        return spec
    if hasattr(imported, name) or (not module and "." in name and name.replace(".", "_").isidentifier()):
        creator = locate(env_id, "env.id")
        if not callable(creator):
            raise UsageError(f"env.id: {env_id} is not an env class, or a function that returns an env.")
        return EnvSpec(name, entry_point=creator)
    raise UsageError(
        f"env.id: there is no env {name}.{did_you_mean(name, gym.registry)}\n"
        "Your own env is written module:Id-v0 if that module registers it, or module.Class."
    )
