"""Applies the VecEnv wrappers, in the one order that works for every algorithm.

From the inside out: `env.vec_wrappers`, frame stacking, VecTransposeImage, VecModelSpaces, VecCheckMasks and
VecNormalize. VecNormalize is outermost because off-policy algorithms store its input, and normalise that when
they sample.
"""

import copy
import logging
import math
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.preprocessing import is_image_space, is_image_space_channels_first
from stable_baselines3.common.vec_env import (
    VecFrameStack,
    VecMonitor,
    VecNormalize,
    VecTransposeImage,
    VecVideoRecorder,
)
from stable_baselines3.common.vec_env.base_vec_env import (
    VecEnv,
    VecEnvIndices,
    VecEnvObs,
    VecEnvStepReturn,
    VecEnvWrapper,
)

from rlframe.config.overrides import overrides_from
from rlframe.config.schema import EnvSettings, Settings
from rlframe.config.targets import factory
from rlframe.envs.factory import is_recording_disabled, without_recording
from rlframe.envs.spaces import (
    Spaces,
    channels_order,
    check_action_bounds,
    check_mask,
    check_model_suits,
    has_unclear_channels,
    in_order_of,
    is_integer_box,
    model_action_space,
    parts_of,
    spaces_of,
    to_env_actions,
)
from rlframe.envs.validation import refuse_diverged_actions
from rlframe.envs.vector.base import RESET_STEP
from rlframe.errors import UsageError, about

log = logging.getLogger(__name__)

BEFORE_STACKING = "comes_before_stacking"
"""An attribute of a VecNormalize whose statistics are of single frames, as RL Zoo's are."""
AS_IN_TRAINING = "Give the env.id, env arguments, env.wrappers and env.frame_stack of its training."
_SB3_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class VecModelSpaces(VecEnvWrapper):
    """Shows the model its own spaces, and gives the env actions in the env's units."""

    def reset(self) -> VecEnvObs:
        return self._in_order(self.venv.reset())

    def step_async(self, actions: np.ndarray) -> None:
        refuse_diverged_actions(actions)  # rounding would hide a NaN
        self.venv.step_async(to_env_actions(actions, self.action_space))

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = self.venv.step_wait()
        for info in infos:
            if "terminal_observation" in info:
                info["terminal_observation"] = self._in_order(info["terminal_observation"])
        return self._in_order(observations), rewards, dones, infos

    def _in_order(self, observations: Any) -> Any:
        if not isinstance(self.observation_space, spaces.Dict):
            return observations
        return {key: observations[key] for key in self.observation_space}


class VecCheckMasks(VecEnvWrapper):
    """Fails when the model is given a mask that allows no action."""

    def __init__(self, venv: VecEnv, env_id: str) -> None:
        super().__init__(venv)
        self._env_id = env_id
        # A row that awaits its reset is still in a terminal state, where no action need be legal.
        self._awaits_reset = np.zeros(self.num_envs, bool)

    def reset(self) -> VecEnvObs:
        self._awaits_reset = np.zeros(self.num_envs, bool)
        return self.venv.reset()

    def step_wait(self) -> VecEnvStepReturn:
        reply = _, _, dones, infos = self.venv.step_wait()
        pool: Any = self.unwrapped
        if hasattr(pool, "description") and pool.description.has_reset_steps:
            self._awaits_reset = dones & [RESET_STEP not in info for info in infos]
        return reply

    def env_method(
        self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any
    ) -> list[Any]:
        results = self.venv.env_method(method_name, *args, indices=indices, **kwargs)
        if method_name == "action_masks":
            for row, mask in zip(self._get_indices(indices), results, strict=True):
                if not self._awaits_reset[row]:
                    check_mask(mask, self.action_space, f"action_masks() of {self._env_id}")
        return results


def has_images(space: spaces.Space) -> bool:
    return any(len(part.shape or ()) == 3 for part in parts_of(space).values())


def vec_wrappers(env: VecEnv) -> Iterator[VecEnvWrapper]:
    """Yields the wrappers of `env`, from the outside in."""
    while isinstance(env, VecEnvWrapper):
        yield env
        env = env.venv


def wrap_for_training(
    env: VecEnv,
    settings: Settings,
    algorithm: Any,
    saved: Spaces | None = None,
    *,
    is_resumed: bool = False,
) -> VecEnv:
    """`algorithm` is a class of `rlframe.algos`. `saved` are the spaces of the model to be loaded, if any."""
    env = shape_observations(env, settings.env, saved)
    if not is_resumed:
        _check_own_normalizer(env, settings.env)
    has_buffer, initial_std = algorithm.off_policy, _initial_std(algorithm, settings)
    with about(f"algo={settings.algo.name} with env.id={settings.env.id}"):
        check_action_bounds(env.action_space, initial_std, has_buffer=has_buffer)
    actions = model_action_space(env.action_space, saved and saved.actions, initial_std)
    if saved and is_resumed and has_buffer and is_integer_box(saved.actions):
        actions = saved.actions  # the saved buffer holds actions of this dtype
    uses_masks = algorithm.takes_action_masks(settings.algo) and env.has_attr("action_masks")
    env = _adapt(env, settings.env, uses_masks, saved, actions)
    return _normalize(env, settings) if settings.env.normalize else env


def wrap_frozen(
    env: VecEnv, settings: EnvSettings, statistics: VecNormalize | None, model: BaseAlgorithm
) -> VecEnv:
    """Wraps `env` for playing a trained model. The statistics are not updated, and the rewards stay raw."""
    saved = spaces_of(model)
    if statistics is not None and vars(statistics).get(BEFORE_STACKING):
        single = shape_observations(env, settings.model_copy(update={"frame_stack": 1}), is_frozen=True)
        env, statistics = _stack(_frozen(statistics, single), settings.frame_stack, saved), None
    else:
        env = shape_observations(env, settings, saved, is_frozen=True)
    is_normalized = statistics is not None
    own = next((each for each in vec_wrappers(env) if isinstance(each, VecNormalize)), None)
    if own is not None and not settings.normalize:  # from env.vec_wrappers
        if statistics is None and own.training and own.norm_obs:
            raise UsageError("env.vec_wrappers has a VecNormalize, and the model has no statistics for it.")
        _freeze(own, statistics or own)
        statistics = None
    with about(settings.id):
        check_model_suits(saved, spaces_of(env), AS_IN_TRAINING, is_normalized=is_normalized)
    uses_masks = getattr(model, "uses_action_masks", False)
    env = _adapt(env, settings, uses_masks, saved, model_action_space(env.action_space, saved.actions))
    return env if statistics is None else _frozen(statistics, env)


def _adapt(
    env: VecEnv, settings: EnvSettings, uses_masks: bool, saved: Spaces | None, actions: spaces.Space
) -> VecEnv:
    """Adds VecModelSpaces and VecCheckMasks, each only if the model needs it."""
    observations = in_order_of(saved.observations, env.observation_space) if saved else env.observation_space
    if observations is not env.observation_space or actions is not env.action_space:
        env = VecModelSpaces(env, observations, actions)
    return VecCheckMasks(env, settings.id) if uses_masks else env


def _initial_std(algorithm: Any, settings: Settings) -> float | None:
    """The standard deviation of a new policy's actions around 0. None if it squashes them into the bounds."""
    kwargs = settings.algo.policy_kwargs.model_dump(exclude_none=True)
    squashes_by_default = algorithm.explores_in_weights and settings.algo.policy != "LinearPolicy"
    if algorithm.off_policy or kwargs.get("squash_output", squashes_by_default):
        return None
    if algorithm.explores_in_weights:
        return 0.0
    log_std = kwargs.get("log_std_init", 0.0)
    return math.exp(min(log_std, 100)) if isinstance(log_std, int | float) else 1.0


def _check_own_normalizer(env: VecEnv, settings: EnvSettings) -> None:
    """SB3 and the saved files support one VecNormalize, which must be the outermost wrapper."""
    found = [each for each in vec_wrappers(env) if isinstance(each, VecNormalize)]
    if found and (settings.normalize or len(found) > 1):
        raise UsageError(
            "env.vec_wrappers has a VecNormalize, and the run would normalise a second time. Take it out "
            "and keep env.normalize=true, or keep one of them and set env.normalize=false."
        )
    if found and found[0] is not env:
        raise UsageError(
            f"env.vec_wrappers: VecNormalize must be the outermost wrapper, and {type(env).__name__} comes "
            "after it. Take it out and set env.normalize=true, which normalises last."
        )


def _frozen(statistics: VecNormalize, env: VecEnv) -> VecNormalize:
    frozen = object.__new__(type(statistics))  # `copy` would recurse for ever, since it has no venv
    frozen.venv = env
    _freeze(frozen, statistics)
    return frozen


def _freeze(wrapper: VecNormalize, statistics: VecNormalize) -> None:
    env = wrapper.venv
    vars(wrapper).update(vars(statistics), venv=None, training=False, norm_reward=False)
    wrapper.set_venv(env)


def flattening_override(settings: EnvSettings, env: VecEnv) -> str:
    """The command-line override that would flatten this env's observations, for an error message."""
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


def shape_observations(
    env: VecEnv, settings: EnvSettings, saved: Spaces | None = None, *, is_frozen: bool = False
) -> VecEnv:
    """Adds env.vec_wrappers, stacks frames and puts channels first."""
    left_out = {VecVideoRecorder, VecMonitor} if is_frozen else set()  # they would overwrite training's files
    for wrapper in (factory(each, "env.vec_wrappers", positional=1) for each in settings.vec_wrappers):
        if not set(getattr(wrapper.func, "__mro__", ())) & left_out:  # type: ignore[attr-defined]
            inner, raw_space = env, copy.deepcopy(env.observation_space)
            env = (
                without_recording(wrapper, inner) if is_frozen or is_recording_disabled() else wrapper(inner)
            )
            if isinstance(env, VecNormalize):
                inner.observation_space = raw_space  # VecNormalize edits the image spaces of a Dict in place
    parts = parts_of(env.observation_space).values()
    if not all(map(_can_be_read, parts)):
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
        env = _stack(env, settings.frame_stack, saved)
    if any(map(_is_channels_last_image, parts_of(env.observation_space).values())):
        env = VecTransposeImage(env)
    return env


def _can_be_read(space: spaces.Space) -> bool:
    is_a_grid = isinstance(space, spaces.MultiDiscrete) and space.nvec.ndim != 1
    return isinstance(space, _SB3_SPACES) and not is_a_grid


def _stack(env: VecEnv, depth: int, saved: Spaces | None) -> VecFrameStack:
    stacked = parts_of(saved.observations) if saved else {}
    orders: Any = {
        key: channels_order(part, depth, stacked.get(key))
        for key, part in parts_of(env.observation_space).items()
    }
    for key, part in parts_of(env.observation_space).items():
        if not saved and has_unclear_channels(part):
            other = "last" if orders[key] == "first" else "first"
            log.warning(
                f"The shape {part.shape} does not show which axis has the channels, and env.frame_stack "
                f"takes the {orders[key]}. That matters only to a CNN. For the {other}, replace it with\n"
                "  'env.vec_wrappers=[{_target_:stable_baselines3.common.vec_env.VecFrameStack,"
                f"n_stack:{depth},channels_order:{other}}}]'"
            )
    return VecFrameStack(env, depth, orders.get(None, orders))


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
