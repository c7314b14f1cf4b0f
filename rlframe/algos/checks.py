"""Combinations that SB3 would reject deep inside, or accept and ignore, explained by key."""

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv

from rlframe.algos.base import Algorithm
from rlframe.algos.schedule import UpdateSchedule
from rlframe.buffers.sizing import BufferPlan
from rlframe.config.algo import AlgoSettings
from rlframe.config.schema import BufferSettings, Settings
from rlframe.envs.vec_wrappers import parts_of
from rlframe.errors import UsageError

_GOAL_KEYS = {"observation", "achieved_goal", "desired_goal"}


def check_schedule_keys(algorithm: type[Algorithm], algo: AlgoSettings) -> None:
    for key in ("replay_ratio", "train_every", "rollout_size"):
        if getattr(algo, key) is not None and key not in algorithm.schedule_keys:
            raise UsageError(f"algo.{key} does not apply to {algorithm.__name__}. Remove it.")


def check_algorithm(
    algorithm: type[Algorithm], settings: Settings, env: VecEnv, schedule: UpdateSchedule
) -> None:
    algo, actions = settings.algo, env.action_space
    pair = f"algo={algo.name} with env.id={settings.env.id}"
    continuous = isinstance(actions, spaces.Box)
    if algorithm.required_action_space is spaces.Discrete and not isinstance(actions, spaces.Discrete):
        others = "sac, td3 or ppo" if continuous else "ppo"
        raise UsageError(f"{pair}: it needs discrete actions, and these are {actions}. Try algo={others}.")
    if algorithm.required_action_space is spaces.Box and not continuous:
        others = "dqn or ppo" if isinstance(actions, spaces.Discrete) else "ppo"
        raise UsageError(f"{pair}: it needs continuous actions, and these are {actions}. Try algo={others}.")
    if isinstance(actions, spaces.Box) and not np.isfinite([actions.low, actions.high]).all():
        raise UsageError(f"{pair}: SB3 needs finite bounds on actions, not {actions}. Bound them in the env.")
    if algo.use_sde and not continuous:
        raise UsageError(f"algo.use_sde needs continuous actions, not {actions}. Set algo.use_sde=false.")
    if algorithm.uses_action_masks and (continuous or not env.has_attr("action_masks")):
        raise UsageError(f"{pair}: it needs discrete actions and an action_masks() method. Try algo=ppo.")
    if settings.device == "mps" and any(
        part.dtype == np.float64 for part in parts_of(env.observation_space).values()
    ):
        raise UsageError(
            "device=mps cannot take this env's float64 observations. Set device=cpu, or add "
            "'env.wrappers=[{_target_:gymnasium.wrappers.DtypeObservation,dtype:float32}]'."
        )
    if not algorithm.supports_many_envs and env.num_envs > 1:
        raise UsageError(f"env.n={env.num_envs}: {algorithm.__name__} plays in a single env. Set env.n=1.")
    if algorithm.on_policy:
        if isinstance(algo.ent_coef, str):
            raise UsageError(f"algo.ent_coef={algo.ent_coef}: {algo.name} cannot tune it. Give a number.")
        if algo.normalize_advantage and 1 in (algo.batch_size, schedule.interval):
            raise UsageError(
                "algo.normalize_advantage needs at least 2 transitions. Raise algo.batch_size and "
                "algo.rollout_size, or set algo.normalize_advantage=false."
            )


def check_buffer(buffer: BufferSettings, settings: Settings, env: VecEnv) -> None:
    algo, space = settings.algo, env.observation_space
    is_dict, n_step = isinstance(space, spaces.Dict), (algo.n_steps or 1) > 1
    if buffer.her:
        if not (
            isinstance(space, spaces.Dict) and space.keys() >= _GOAL_KEYS and env.has_attr("compute_reward")
        ):
            raise UsageError(
                f"buffer.her needs a goal env, with compute_reward() and Dict observations of "
                f"{', '.join(sorted(_GOAL_KEYS))}; {settings.env.id} is not one. Set buffer.her=false."
            )
        if settings.env.frame_stack > 1:
            raise UsageError("buffer.her cannot relabel stacked goals. Set env.frame_stack=1.")
    if n_step and (is_dict or buffer.target):
        obstacle = "buffer._target_" if buffer.target else "Dict observations"
        raise UsageError(
            f"algo.n_steps={algo.n_steps}: SB3 has no n-step returns with {obstacle}. Set it to 1."
        )
    if algo.optimize_memory_usage and (is_dict or n_step):
        obstacle = "Dict observations" if is_dict else "algo.n_steps above 1"
        raise UsageError(f"algo.optimize_memory_usage does not work with {obstacle}. Set it to false.")
    if algo.optimize_memory_usage and buffer.kwargs.get("handle_timeout_termination", True):
        raise UsageError(
            "algo.optimize_memory_usage cannot tell a time limit from a terminal state. "
            "To accept that, add buffer.kwargs.handle_timeout_termination=false."
        )


def check_her_episodes(settings: Settings, plan: BufferPlan, episode_steps: int) -> list[str]:
    """Returns a note for the user if the first update will come late."""
    needed = episode_steps * plan.n_envs
    # HER drops an episode once its first row is overwritten, and the next must have ended by then.
    if plan.rows_per_env < 2 * episode_steps:
        raise UsageError(
            f"buffer: HER needs room for two episodes of {episode_steps} steps an env, and each has only "
            f"{plan.rows_per_env} rows. Set buffer=total buffer.size={2 * needed} or more."
        )
    has_episodes = settings.continue_from or (settings.buffer and settings.buffer.prefill)
    if has_episodes or (settings.algo.learning_starts or 0) >= needed:
        return []
    return [
        f"HER samples whole episodes, so updates wait past algo.learning_starts for the first one to end: "
        f"up to {needed:,} transitions ({episode_steps} steps x {plan.n_envs} envs)."
    ]
