"""The vector wrappers, in the one order that works for every algorithm.

Innermost first: env.vec_wrappers, frame stacking, channels first, normalisation. Normalisation is
outermost because off-policy algorithms store what it received and normalise that when they sample.
"""

import copy
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space, is_image_space_channels_first
from stable_baselines3.common.vec_env import (
    VecEnv,
    VecEnvWrapper,
    VecFrameStack,
    VecMonitor,
    VecNormalize,
    VecTransposeImage,
    VecVideoRecorder,
)

from rlframe.config.overrides import overrides_from
from rlframe.config.schema import EnvSettings, Settings
from rlframe.config.targets import factory
from rlframe.errors import UsageError

BEFORE_STACKING = "comes_before_stacking"  # marks the statistics of a model from elsewhere
_SB3_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def parts_of(space: spaces.Space) -> dict[str | None, spaces.Space]:
    """A Dict's spaces by key, or any other space under the key None."""
    return {**space.spaces} if isinstance(space, spaces.Dict) else {None: space}  # type: ignore[dict-item]


def has_images(space: spaces.Space) -> bool:
    return any(len(part.shape or ()) == 3 for part in parts_of(space).values())


def vec_wrappers(env: VecEnv) -> Iterator[VecEnvWrapper]:
    while isinstance(env, VecEnvWrapper):
        yield env
        env = env.venv


def wrap_for_training(env: VecEnv, settings: Settings) -> VecEnv:
    env = _shape_observations(env, settings.env)
    return _normalize(env, settings) if settings.env.normalize else env


def wrap_frozen(env: VecEnv, settings: EnvSettings, statistics: VecNormalize | None) -> VecEnv:
    """The policy sees what it saw in training; the statistics stand still and the rewards are raw."""
    if statistics is not None and vars(statistics).get(BEFORE_STACKING):
        single = _frozen(statistics, wrap_frozen(env, settings.model_copy(update={"frame_stack": 1}), None))
        return VecFrameStack(single, settings.frame_stack)
    env = _shape_observations(env, settings, without=(VecVideoRecorder, VecMonitor))  # they write files
    return env if statistics is None else _frozen(statistics, env)


def _frozen(statistics: VecNormalize, env: VecEnv) -> VecNormalize:
    frozen = VecNormalize.__new__(VecNormalize)  # `copy` recurses for ever on one that has no env
    vars(frozen).update(vars(statistics), venv=None, training=False, norm_reward=False)
    frozen.set_venv(env)
    return frozen


def flattening_override(settings: EnvSettings, env: VecEnv) -> str:
    """The override that adds a flattening of this env's observations to its wrappers, for a message."""
    pool: Any = env.unwrapped
    is_vector = hasattr(pool, "recipe") and pool.recipe.is_vector
    module, parts = "gymnasium.wrappers" + ".vector" * is_vector, parts_of(pool.observation_space)
    wrappers: list[Any] = [each if len(each) > 1 else each["_target_"] for each in settings.wrappers]
    if 0 < len(keys := [key for key, part in parts.items() if _can_be_flattened(part)]) < len(parts):
        wrappers.append({"_target_": f"{module}.FilterObservation", "filter_keys": keys})
    (override,) = overrides_from({"env.wrappers": [*wrappers, f"{module}.FlattenObservation"]})
    return shlex.quote(re.sub(r"'([A-Za-z_][\w.]*)'", r"\1", override))


def _can_be_flattened(space: spaces.Space) -> bool:
    with suppress(NotImplementedError):
        return space.is_np_flattenable
    return False


def _shape_observations(env: VecEnv, settings: EnvSettings, without: tuple[type, ...] = ()) -> VecEnv:
    for wrapper in (factory(each, "env.vec_wrappers", positional=1) for each in settings.vec_wrappers):
        if not set(getattr(wrapper.func, "__mro__", ())) & set(without):  # type: ignore[attr-defined]
            env = wrapper(env)
    parts = parts_of(env.observation_space).values()
    if not all(isinstance(part, _SB3_SPACES) for part in parts):
        fix = f"Flatten them with {flattening_override(settings, env)}"
        if not all(map(_can_be_flattened, parts)):
            fix = f"Keep those that are numbers, with {flattening_override(settings, env)}"
        if not any(map(_can_be_flattened, parts)):
            fix = "Add a wrapper to env.wrappers that turns them into arrays of a fixed shape."
        raise UsageError(
            f"env.id={settings.id}: SB3 cannot read observations of {env.observation_space}.\n{fix}"
        )
    if settings.frame_stack > 1:
        if not all(isinstance(part, spaces.Box) for part in parts):
            raise UsageError(
                f"env.frame_stack={settings.frame_stack} needs Box observations, not "
                f"{env.observation_space}.\n"
                f"Set env.frame_stack=1, or add {flattening_override(settings, env)}"
            )
        env = VecFrameStack(env, settings.frame_stack)
    if any(map(_is_channels_last_image, parts_of(env.observation_space).values())):
        env = VecTransposeImage(env)
    return env


def _is_channels_last_image(space: spaces.Space) -> bool:
    return (
        isinstance(space, spaces.Box) and is_image_space(space) and not is_image_space_channels_first(space)
    )


def _normalize(env: VecEnv, settings: Settings) -> VecNormalize:
    options, parts = settings.env, parts_of(env.observation_space)
    boxes = [key for key, part in parts.items() if isinstance(part, spaces.Box)]
    if unusable := [key for key in options.norm_obs_keys if key not in boxes]:
        raise UsageError(
            f"env.norm_obs_keys: {unusable[0]} is not a Box in a Dict observation. "
            f"The observations are {env.observation_space}."
        )
    keys = options.norm_obs_keys or [key for key in boxes if key and not is_image_space(parts[key])]
    if options.norm_obs and not keys and boxes != [None]:
        raise UsageError(
            f"env.normalize=true finds nothing to normalise in {env.observation_space}. "
            "To normalise rewards alone, add env.norm_obs=false."
        )
    gammas = (options.norm_gamma, settings.algo.gamma, 0.99)
    raw_space = copy.deepcopy(env.observation_space)
    normalized = VecNormalize(
        env,
        norm_obs=options.norm_obs,
        norm_reward=options.norm_reward,
        norm_obs_keys=keys or None,
        clip_obs=options.clip_obs,
        clip_reward=options.clip_reward,
        gamma=next(gamma for gamma in gammas if gamma is not None),
    )
    env.observation_space = raw_space  # VecNormalize edits the image spaces of a Dict in place
    return normalized
