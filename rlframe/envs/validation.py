"""Detects an env that breaks Gymnasium's API, and raises an error that names the cause and the fix."""

import dis
import inspect
import math
import reprlib
import traceback
from collections.abc import Iterable, Mapping
from contextlib import suppress
from types import FrameType
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from rlframe.envs.spaces import can_be_reshaped
from rlframe.envs.wrappers import layers_of, with_held_envs
from rlframe.errors import RunError, UsageError

FIVE_VALUES = "five values, (observation, reward, terminated, truncated, info)"
PORTING = (
    "To port an env from the old gym, derive it from gymnasium.Env, use gymnasium.spaces, define "
    "reset(self, *, seed=None, options=None) to return (observation, info), and split done into terminated "
    "and truncated.\nAn env that derives from the old gym.Env and has a seed method can be wrapped instead: "
    "install shimmy, and set env.id to a function that returns shimmy.GymV21CompatibilityV0(env=YourEnv()). "
    "If its step returns five values already, use GymV26CompatibilityV0."
)
_FIX_FOR_OBSERVATIONS = "Make observation_space and the observations agree."


class EnvError(UsageError):
    """The env breaks Gymnasium's API. `check` prints the finding and the fix separately."""

    def __init__(self, finding: str, fix: str) -> None:
        super().__init__(finding, fix)
        self.finding, self.fix = finding, fix

    def __str__(self) -> str:
        return f"{self.finding}.\n{self.fix}"


def describe_value(value: Any) -> str:
    if getattr(value, "ndim", 0):
        return f"an array of shape {tuple(value.shape)}"
    return f"{len(value)} values" if isinstance(value, tuple) else reprlib.repr(value)


def explain_creation(env_id: str, error: Exception) -> None:
    """Raises a clearer EnvError if `error` means that `gymnasium.make` refused the constructor's result."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if error.__cause__ or not all(_is_library_frame(frame) for frame in frames):
        return
    made = next((frame.f_locals["env"] for frame in frames if "env" in frame.f_locals), error)
    if made is error:
        return
    if hasattr(made, "num_envs"):
        raise EnvError(
            f"{env_id} gives a vector env, and takes no argument num_envs or is registered as a single env",
            "Give it that argument, through which rlframe passes env.n. If it has it, set env.vector=true.",
        ) from None
    if hasattr(made, "possible_agents"):
        raise EnvError(
            f"{env_id} gives a PettingZoo env, which has several agents",
            "For one shared policy, set env.id to a function that takes num_envs and returns supersuit."
            "concat_vec_envs_v1(supersuit.pettingzoo_env_to_vec_env_v1(parallel_env), num_envs // agents).",
        ) from None
    if not isinstance(made, gym.Env):
        fix = PORTING if hasattr(made, "step") else "Return the env."
        actual = (
            "None" if made is None else f"an instance of {type(made).__module__}.{type(made).__qualname__}"
        )
        raise EnvError(f"{env_id} must give a gymnasium.Env, and gave {actual}", fix) from None
    for name in ("observation_space", "action_space"):
        if not isinstance(space := getattr(made, name, None), spaces.Space):
            is_old = type(space).__module__.startswith("gym.")
            actual = f"the old gym's {space}" if is_old else describe_value(space)
            fix = PORTING if is_old else f"Set self.{name} in its constructor."
            raise EnvError(
                f"{env_id}: {name} must be one of gymnasium.spaces, and is {actual}", fix
            ) from None


def explain_call(env_id: str, env: gym.Env, error: Exception, action: Any) -> None:
    """Raises a clearer EnvError if `error`, from a reset or a step, comes from a breach of the API.

    Wrappers hide the faulty reply, so the env and each of the user's wrappers are called again, from the
    inside out. `action` is None for a reset.
    """
    innermost, instruction = _where_raised(error)
    is_unpacking = instruction.opname == "UNPACK_SEQUENCE"
    is_bad_signature = isinstance(error, TypeError) and not all(map(_takes_seed_and_options, layers_of(env)))
    if not (is_unpacking or is_bad_signature or _is_library_frame(innermost)):
        return
    for layer in reversed(list(layers_of(env))):
        is_bare = layer is env.unwrapped
        if not is_bare and type(layer).__module__.startswith(("gymnasium.", "rlframe.")):
            continue
        try:
            _try_layer(env_id if is_bare else f"The wrapper {type(layer).__name__}", layer, action)
        except EnvError as mistake:
            raise mistake from None
        except Exception:
            return
    if _is_library_frame(innermost) and is_unpacking and instruction.arg == 5:
        finding = f"{env_id}: step must return {FIVE_VALUES}, and at one step did not ({error})"
        raise EnvError(finding, "Correct every return statement in step.") from None


def check_reset(who: str, reply: Any) -> None:
    if not (isinstance(reply, tuple | list) and len(reply) == 2 and isinstance(reply[1], Mapping)):
        actual = (
            f"the info {describe_value(reply[1])}"
            if isinstance(reply, tuple) and len(reply) == 2
            else describe_value(reply)
        )
        raise EnvError(
            f"{who}: reset must return two values, an observation and a dict, and returned {actual}", PORTING
        )


def check_step(who: str, reply: Any) -> None:
    """Checks a step's reply, except for the observation and the reward, which a wrapper may still convert."""
    if not isinstance(reply, tuple | list) or len(reply) != 5:
        raise EnvError(
            f"{who}: step must return {FIVE_VALUES}, and returned {describe_value(reply)}", PORTING
        )
    for name, flag in zip(("terminated", "truncated"), reply[2:4], strict=True):
        if math.prod(getattr(flag, "shape", ())) != 1:
            raise EnvError(
                f"{who}: {name} must be a bool, and is {describe_value(flag)}", "Return True or False."
            )
    if not isinstance(reply[4], Mapping):
        raise EnvError(
            f"{who}: step's info must be a dict, and is {describe_value(reply[4])}", "Return {} for none."
        )


def checked_reward(who: str, reward: Any) -> float:
    """Converts a reward of an unusual type to a float, or raises EnvError."""
    with suppress(TypeError, ValueError):
        return float(np.asarray(reward).item())
    fix = "Return a float."
    if np.ndim(reward):
        fix = "Combine its parts in the env or in a wrapper, such as MO-Gymnasium's LinearReward."
    raise EnvError(
        f"{who}: a reward must be one number, and step returned {describe_value(reward)}", fix
    ) from None


def check_observation(who: str, observation: Any, space: spaces.Space, key: str = "") -> None:
    """Checks an observation's keys, shape and type. The bounds of a Box are not enforced."""
    declared, name = f"observation_space{key}", f"observation{key}"
    if isinstance(space, spaces.Dict):
        if not isinstance(observation, Mapping) or not observation.keys() >= space.keys():
            actual = (
                f"has {list(observation)}"
                if isinstance(observation, Mapping)
                else f"is {describe_value(observation)}"
            )
            raise EnvError(
                f"{who}: {declared} has the keys {list(space)}, and an {name} {actual}", _FIX_FOR_OBSERVATIONS
            )
        for part in space:
            check_observation(who, observation[part], space[part], f"{key}[{part!r}]")
    if not isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        return
    values = np.array(None)
    with suppress(TypeError, ValueError):
        values = np.asarray(observation)
    if values.dtype.kind not in "biuf":
        with suppress(TypeError, ValueError):
            values = values if observation is None else np.asarray(observation, float)
    if values.dtype.kind not in "biuf":
        raise EnvError(
            f"{who}: {declared} is {space}, and an {name} is {reprlib.repr(observation)}",
            _FIX_FOR_OBSERVATIONS,
        )
    if not can_be_reshaped(values.shape, shape := space.shape or ()):
        raise EnvError(
            f"{who}: {declared} has the shape {shape}, and an {name} {values.shape}", _FIX_FOR_OBSERVATIONS
        )
    if np.dtype(space.dtype).kind != "f" and values.dtype.kind == "f" and _rounding_would_ruin(values, space):
        actual = f"an {name} holds {values.dtype} from {values.min():g} to {values.max():g}"
        raise EnvError(
            f"{who}: {declared} holds whole numbers ({space.dtype}), and {actual}", _FIX_FOR_OBSERVATIONS
        )
    if not isinstance(space, spaces.Box) and values.astype(np.int64).reshape(shape) not in _as_int64(space):
        raise EnvError(
            f"{who}: {declared} is {space}, and an {name} is {values.tolist()}", _FIX_FOR_OBSERVATIONS
        )


def refuse_nan(env_id: str, observations: Any, actions: Any, name: str = "observation") -> None:
    """Raises if a batch of observations holds NaN. `actions` led to the batch, and are None after a reset.

    This runs at every step, and `argmax` is NumPy's quickest way to find a NaN.
    """
    if type(observations) is dict:
        for key, part in observations.items():
            refuse_nan(env_id, part, actions, f"{name}[{key!r}]")
    elif observations.dtype.kind == "f" and math.isnan(observations.item(observations.argmax())):
        refuse_diverged_actions(actions)
        row, *place = np.argwhere(np.isnan(observations))[0].tolist()
        when = "at a reset" if actions is None else f"after the action {actions[row]}"
        raise RunError(
            f"{env_id} gave an observation with NaN, in {name}{place or ''}, {when}.\n"
            "Look in the env for a division by zero, or for a state that grows without bound."
        )


def clear_last_observation(env_id: str, info: dict[str, Any], actions: np.ndarray, row: int) -> None:
    """Replaces NaN with 0 in the observation that ends an episode, since an env may end it for that reason.

    The targets multiply a terminal state's value by 0, which would still give NaN. After a truncation that
    value is really used, so NaN is an error there.
    """
    last: Any = info.get("terminal_observation")
    for key, part in last.items() if isinstance(last, dict) else [(None, last)]:
        is_float = type(part) is np.ndarray and part.dtype.kind == "f" and part.size
        if is_float and math.isnan(part.item(part.argmax())):
            if info.get("TimeLimit.truncated"):
                name = "observation" if key is None else f"observation[{key!r}]"
                refuse_nan(env_id, part[None], actions[row : row + 1], name)
            cleared = np.nan_to_num(part, posinf=0, neginf=0)
            info["terminal_observation"] = (
                cleared if key is None else info["terminal_observation"] | {key: cleared}
            )


class UnsavedStatistics(str):
    """A message about a normalising wrapper. It is a warning on a resume, and an error for a new run."""


def unsaved_statistics(env_id: str, layers: Iterable[Any], beneath_the_score: Iterable[Any]) -> list[str]:
    """Finds Gymnasium's normalising wrappers, whose statistics would not be saved with the policy.

    NormalizeReward is a problem only `beneath_the_score`, where it would scale the logged returns.
    """
    places = {"NormalizeObservation": layers, "NormalizeReward": beneath_the_score}
    return [
        describe_unsaved_statistics(env_id, name)
        for name, among in places.items()
        if any(_is_updating(layer, name) for layer in with_held_envs(among))
    ]


def describe_unsaved_statistics(env_id: str, wrapper: str) -> str:
    effect, only = {
        "NormalizeObservation": (
            "evaluation and saved policies get other observations than training",
            "observations alone, add env.norm_reward=false",
        ),
        "NormalizeReward": (
            "the logged returns are scaled, and do not compare",
            "rewards alone, add env.norm_obs=false",
        ),
    }[wrapper]
    return UnsavedStatistics(
        f"{env_id} is under {wrapper}, whose statistics start anew in each env that is built. So {effect}. "
        f"Leave it out, and set env.normalize=true. To normalise {only}."
    )


def refuse_unsaved_statistics(warnings: Iterable[str]) -> None:
    if found := [warning for warning in warnings if isinstance(warning, UnsavedStatistics)]:
        raise UsageError("\n".join(found))


def _is_updating(layer: Any, wrapper: str) -> bool:
    """Whether `layer` is that wrapper and updates its statistics. Frozen statistics are alike in all envs."""
    is_one = any(cls.__name__ == wrapper for cls in type(layer).__mro__)
    return is_one and getattr(layer, "update_running_mean", False)


def refuse_reward(env_id: str, reward: float, action: Any) -> None:
    if not isinstance(action, dict | tuple):  # a hybrid action was checked before it was played
        refuse_diverged_actions(action)
    raise RunError(f"{env_id} returned the reward {reward} for the action {action}. Rewards must be finite.")


def refuse_diverged_actions(actions: Any) -> None:
    if actions is not None and not np.isfinite(actions).all():
        raise RunError("Training diverged: the policy chose NaN. Try a lower algo.learning_rate.")


def _where_raised(error: Exception) -> tuple[FrameType, dis.Instruction]:
    place = error.__traceback__
    assert place is not None
    while place.tb_next:
        place = place.tb_next
    instructions = dis.get_instructions(place.tb_frame.f_code)
    *_, last = (each for each in instructions if each.offset <= max(place.tb_lasti, 0))
    return place.tb_frame, last


def _takes_seed_and_options(layer: gym.Env) -> bool:
    with suppress(TypeError):
        inspect.signature(layer.reset).bind(seed=0, options=None)
        return True
    return False


def _try_layer(who: str, layer: gym.Env, action: Any) -> None:
    if not _takes_seed_and_options(layer):
        actual = f"reset{inspect.signature(layer.reset)}"
        raise EnvError(f"{who}: reset must take seed and options, and is defined as {actual}", PORTING)
    check_reset(who, layer.reset(seed=0))
    if action is not None:
        check_step(who, layer.step(action if action in layer.action_space else layer.action_space.sample()))


def _rounding_would_ruin(values: np.ndarray, space: spaces.Space) -> bool:
    """Whether casting to integers would destroy the values. Pixels from 0 to 255 survive, but not 0 to 1."""
    has_fractions = bool((values != np.trunc(values)).any())
    return has_fractions and not (isinstance(space, spaces.Box) and values.ndim > 1 and values.max() > 2)


def _as_int64(space: Any) -> spaces.Space:
    if isinstance(space, spaces.Discrete):
        return spaces.Discrete(space.n, start=space.start)
    return spaces.MultiDiscrete(space.nvec, start=space.start) if hasattr(space, "nvec") else space


def _is_library_frame(frame: Any) -> bool:
    """Whether the frame runs library code other than one of Gymnasium's own envs."""
    module = frame.f_globals.get("__name__", "")
    return module.startswith(("gymnasium.", "rlframe.", "stable_baselines3.", "numpy.")) and not (
        module.startswith("gymnasium.envs.") and module != "gymnasium.envs.registration"
    )
