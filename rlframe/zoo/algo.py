"""The `algo` and `buffer` sections of an RL Zoo entry, with SB3's vector steps counted as transitions."""

from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import Field

from rlframe.config.values import Count, Integer, NonNegative, expecting
from rlframe.errors import UsageError, did_you_mean
from rlframe.zoo.entry import ClassName, Entry, as_data, checked

_SCHEDULES = ("learning_rate", "clip_range", "clip_range_vf", "delta_std")
_POLICY_CLASSES = ("activation_fn", "optimizer_class", "features_extractor_class")
_HER_ARGUMENTS = ("n_sampled_goal", "goal_selection_strategy")
_RETIRED_HER_ARGUMENTS = {
    "online_sampling": "SB3's HER now always samples online.",
    "max_episode_length": "SB3's HER no longer needs it.",
}
# In `algo`, but not as arguments that an entry could pass to SB3.
_NOT_ARGUMENTS = {
    *("_target_", "name", "on_policy", "action_noise"),
    *("replay_ratio", "train_every", "rollout_size", "min_horizon"),
}
_TrainFreq = Annotated[
    Count | tuple[Count, Literal["step", "episode"]], expecting("a number of steps, or [1, episode]")
]


def buffer_section(entry: Entry, old_her: bool) -> dict[str, Any]:
    """`old_her`: the entry is from her.yml, where HER's arguments stand beside the algorithm's."""
    buffer: dict[str, Any] = {"size": entry.take_as(Count, "buffer_size"), "her": old_her}
    chosen = entry.take_expression("replay_buffer_class")
    if isinstance(chosen, ClassName) and chosen.path.rpartition(".")[2] == "HerReplayBuffer":
        buffer["her"] = True
    elif chosen is not None:
        buffer["_target_"] = entry.import_path(chosen, "replay_buffer_class")
    buffer["kwargs"] = kwargs = as_data(entry.take_mapping("replay_buffer_kwargs"), "replay_buffer_kwargs")
    if old_her:
        if entry.remaining.get("policy") == "MlpPolicy":
            entry.remaining["policy"] = "MultiInputPolicy"
            entry.notes.append("MlpPolicy becomes MultiInputPolicy, which SB3's HER now needs.")
        given = [key for key in (*_HER_ARGUMENTS, *_RETIRED_HER_ARGUMENTS) if key in entry.remaining]
        kwargs |= {key: as_data(entry.take(key), key) for key in given}
    for key, reason in _RETIRED_HER_ARGUMENTS.items():
        if buffer["her"] and kwargs.pop(key, None) is not None:
            entry.leave_out(key, reason)
    return {key: value for key, value in buffer.items() if value}


def algo_section(entry: Entry, defaults: dict[str, Any], n: int) -> dict[str, Any]:
    """Takes all that remains of the entry. `defaults` is the section without a preset: SB3's, for one env."""
    algo = _pace(entry, defaults, n)
    if policy := entry.take("policy"):
        algo["policy"] = (
            entry.import_path(policy, "policy") if "." in str(policy) else as_data(policy, "policy")
        )
    if "action_noise" in defaults and (noise := _action_noise(entry)):
        algo["action_noise"] = noise
    policy_kwargs = _policy_kwargs(entry)
    arguments = defaults.keys() - _NOT_ARGUMENTS
    for key in list(entry.remaining):
        value = entry.take(key)
        if key not in arguments:
            entry.leave_out(key, f"{defaults['name']} has no such setting.{did_you_mean(key, arguments)}")
        elif key in _SCHEDULES:
            algo[key] = _schedule(_number_if_any(as_data(value, key)), key, entry)
        else:
            algo[key] = _number_if_any(as_data(value, key))
    return algo | ({"policy_kwargs": policy_kwargs} if policy_kwargs else {})


def _pace(entry: Entry, defaults: dict[str, Any], n: int) -> dict[str, Any]:
    """SB3's counts of vector steps for `n` envs, as counts of transitions."""
    if "replay_ratio" in defaults:
        return _off_policy_pace(entry, defaults, n)
    if "rollout_size" in defaults:
        steps = entry.take_as(Count, "n_steps", defaults["rollout_size"])
        return {"rollout_size": steps * n} | (
            {"min_horizon": steps} if steps < defaults["min_horizon"] else {}
        )
    return {}


def _off_policy_pace(entry: Entry, defaults: dict[str, Any], n: int) -> dict[str, Any]:
    frequency = entry.take_as(_TrainFreq, "train_freq", defaults["train_every"])
    count, unit = frequency if isinstance(frequency, tuple) else (frequency, "step")
    usual_updates = defaults["replay_ratio"] * defaults["train_every"]
    updates = entry.take_as(Annotated[Integer, Field(ge=-1)], "gradient_steps", usual_updates)
    if unit == "episode" or updates == 0 or _targets_follow_vector_steps(entry, defaults, n):
        return {"train_freq": count if unit == "step" else [count, unit], "gradient_steps": updates}
    return {"train_every": count * n, "replay_ratio": 1 if updates == -1 else updates / (count * n)}


def _targets_follow_vector_steps(entry: Entry, defaults: dict[str, Any], n: int) -> bool:
    """Under `replay_ratio` these target networks are updated at other moments than under SB3's own keys."""
    key = "target_update_interval"
    if key not in defaults:
        return False
    interval: int = checked(Count, entry.remaining.get(key) or defaults[key], key)
    return interval % n != 0 if defaults["name"] in ("dqn", "qrdqn") else interval > 1


def _number_if_any(value: Any) -> Any:
    if isinstance(value, str):
        with suppress(ValueError):
            return float(value)
    return value


def _schedule(value: Any, key: str, entry: Entry) -> Any:
    if key == "clip_range_vf" and isinstance(value, int | float) and value < 0:
        return None  # Zoo's way to say no clipping
    if isinstance(value, str) and value.count("_") == 1 and not value.startswith("lin_"):
        entry.notes.append(f"{key}: {value} falls linearly to 0, as RL Zoo reads any prefix as lin_.")
        return f"lin_{value.partition('_')[2]}"
    return value


def _action_noise(entry: Entry) -> dict[str, Any] | None:
    kind, sigma = entry.take("noise_type"), entry.take_as(NonNegative, "noise_std")
    if kind is None:
        if sigma is not None:
            entry.leave_out("noise_std", "it has no effect without noise_type.")
        return None
    if sigma is None:
        raise UsageError("noise_type needs a noise_std. Add one.")
    for name in ("normal", "ornstein-uhlenbeck"):
        if name in str(kind):
            return {"type": name.replace("-", "_"), "sigma": sigma}
    raise UsageError(f"noise_type={kind!r:.80}: expected normal or ornstein-uhlenbeck.")


def _policy_kwargs(entry: Entry) -> dict[str, Any]:
    kwargs = entry.take_mapping("policy_kwargs")
    for key in _POLICY_CLASSES:
        if isinstance(name := kwargs.get(key), ClassName):
            is_known = name.path == "RMSpropTFLike"
            kwargs[key] = name.path if is_known else entry.import_path(name, f"policy_kwargs.{key}")
    match kwargs.get("net_arch"):
        case [dict() as separate]:  # before SB3 1.8
            kwargs["net_arch"] = separate
    return as_data(kwargs, "policy_kwargs")
