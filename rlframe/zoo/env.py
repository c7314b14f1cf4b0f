"""The `env` section of an RL Zoo entry."""

from typing import Any

import gymnasium as gym

from rlframe.config.presets import is_atari
from rlframe.config.targets import locate
from rlframe.config.values import Count
from rlframe.errors import UsageError
from rlframe.zoo.entry import Entry, as_data, as_mapping

# Zoo imports these on every start, to register their envs. Here the id names its module.
_REGISTERED_BY = {
    "Bullet": "pybullet_envs_gymnasium",
    "MiniGrid-": "minigrid",
    "NoVel-": "rl_zoo3.import_envs",
    "Panda": "panda_gym",
    "RocketLander-": "rocket_lander_gym",
    "donkey-": "gym_donkeycar",
    "highway-": "highway_env",
    "parking-": "highway_env",
}
_ATARI_WRAPPER = {"_target_": "stable_baselines3.common.atari_wrappers.AtariWrapper"}
_NORMALIZE_KEYS = ("norm_obs", "norm_reward", "norm_obs_keys", "clip_obs", "clip_reward")


def stand_in_env(entry: Entry, algo: str) -> str | None:
    """The `env=` option for the two entries that name no env."""
    if entry.name == "atari":
        entry.notes.append("For any game: it plays Pong unless you add, say, env.id=QbertNoFrameskip-v4.")
        return "pong"
    if entry.name == "default":
        option = "cartpole" if algo in ("dqn", "qrdqn") else "pendulum"
        entry.notes.append(f"For any env: it trains on env={option} unless you add env.id=ID.")
        return option
    return None


def env_section(entry: Entry, algo: str) -> dict[str, Any]:
    env: dict[str, Any] = {} if entry.name in ("atari", "default") else {"id": _env_id(entry)}
    env["n"] = entry.take_as(Count, "n_envs", 1)
    if algo == "ars" and env["n"] > 1:
        entry.leave_out("n_envs", "ARS plays the same candidates here, in turn in one env.")
        env["n"] = 1
    env["kwargs"] = as_data(entry.take_mapping("env_kwargs"), "env_kwargs")
    env["wrappers"] = [_at_current_path(wrapper, entry) for wrapper in entry.take_targets("env_wrapper")]
    env["vec_wrappers"] = entry.take_targets("vec_env_wrapper")
    env["frame_stack"] = entry.take_as(Count, "frame_stack")
    if entry.name == "atari" or is_atari(entry.name):
        _settle_atari(env, entry)
    env |= _normalization(entry)
    if env.get("normalize") and env.get("norm_obs", True) and (env["frame_stack"] or 1) > 1:
        entry.notes.append("Frames are stacked and then normalised here; RL Zoo normalises them first.")
    if entry.take("monitor_kwargs"):
        entry.leave_out("monitor_kwargs", "it only affects logs. Evaluation reads is_success by itself.")
    return {key: value for key, value in env.items() if value not in (None, [], {})}


def _env_id(entry: Entry) -> str:
    name = entry.name
    if is_atari(name) or ":" in name:
        return name
    # Gymnasium keeps some retired ids as functions that only raise.
    working = [spec for spec in gym.registry.values() if isinstance(spec.entry_point, str)]
    if any(spec.id == name for spec in working):
        return name
    if versions := [spec for spec in working if spec.id.rpartition("-v")[0] == name.rpartition("-v")[0]]:
        newest = max(versions, key=lambda spec: spec.version or 0).id
        entry.notes.append(f"Gymnasium no longer has {name}. For its successor, add env.id={newest}.")
        return name
    for marker, module in _REGISTERED_BY.items():
        if marker in name:
            entry.notes.append(
                f"The env needs {module.partition('.')[0]} installed, in a version that has it."
            )
            return f"{module}:{name}"
    entry.notes.append(f"Gymnasium has no {name}. Name the module that registers it: env.id=MODULE:{name}.")
    return name


def _at_current_path(wrapper: dict[str, Any], entry: Entry) -> dict[str, Any]:
    """Gymnasium 1.0 moved its wrappers between modules, and removed some."""
    path = wrapper["_target_"]
    if not path.startswith("gymnasium.wrappers."):
        return wrapper
    for candidate in (path, f"gymnasium.wrappers.{path.rpartition('.')[2]}"):
        try:
            locate(candidate, "env_wrapper")
        except (UsageError, gym.error.Error):
            continue
        return wrapper | {"_target_": candidate}
    entry.notes.append(f"env_wrapper: Gymnasium no longer has {path}. Replace it in env.wrappers.")
    return wrapper


def _settle_atari(env: dict[str, Any], entry: Entry) -> None:
    """Zoo preprocesses a game only as far as its entry says."""
    env["atari"] = env["wrappers"][:1] == [_ATARI_WRAPPER]
    env["frame_stack"] = env["frame_stack"] or 1
    if not env["atari"]:
        return
    del env["wrappers"][0]
    if entry.name.endswith("-v5") and "frameskip" not in env["kwargs"]:
        env["kwargs"]["frameskip"] = 4
        entry.notes.append(
            "As in RL Zoo, the game and AtariWrapper both skip frames, 16 in all. "
            "For the usual 4, add env.kwargs.frameskip=1."
        )


def _normalization(entry: Entry) -> dict[str, Any]:
    given = entry.take_expression("normalize")
    if isinstance(given, int | None):
        return {"normalize": True} if given else {}
    env: dict[str, Any] = {"normalize": True}
    for key, value in as_data(as_mapping(given, "normalize"), "normalize").items():
        if key in _NORMALIZE_KEYS:
            env[key] = value
        elif key != "gamma":
            entry.leave_out(f"normalize.{key}", "rlframe has no such setting.")
        elif "gamma" in entry.remaining:
            entry.leave_out("normalize.gamma", "the algorithm's gamma replaces it, as in RL Zoo.")
        else:
            env["norm_gamma"] = value
    return env
