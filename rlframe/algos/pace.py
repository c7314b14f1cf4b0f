"""The `env.n` arithmetic: from settings that count transitions to SB3's, which count vector steps.

`plan_pace` works out SB3's arguments. Where whole numbers of vector steps cannot express the settings,
`hold_pace` takes over the model's `train`.
"""

from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from sb3_contrib import QRDQN, TQC
from stable_baselines3 import DQN, SAC, HerReplayBuffer
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.utils import polyak_update

from rlframe.algos.hooks import call_at_boundaries
from rlframe.config.algo import AlgoSettings
from rlframe.errors import UsageError


def multiples_between(interval: int, after: int, until: int) -> int:
    """How many multiples of `interval` lie in (after, until]."""
    return until // interval - after // interval


def updates_between(ratio: Fraction, after: int, until: int) -> int:
    """The updates that transitions (after, until] earn. Fractions carry over with no state to save."""
    return until * ratio.numerator // ratio.denominator - after * ratio.numerator // ratio.denominator


def _nearest(numerator: int, denominator: int) -> int:
    return (2 * numerator + denominator) // (2 * denominator)


@dataclass(frozen=True)
class Pace:
    """How often a model collects, and how many updates it then makes."""

    arguments: dict[str, Any]
    """For SB3's constructor."""
    interval: int | None = None
    """Transitions from one boundary to the next, where that is fixed."""
    ratio: Fraction | None = None
    """Updates per transition, unless SB3's own `gradient_steps` decides."""
    note: str | None = None


def plan_pace(algorithm: type[BaseAlgorithm], algo: AlgoSettings, n: int) -> Pace:
    off_policy = issubclass(algorithm, OffPolicyAlgorithm)
    on_policy = issubclass(algorithm, OnPolicyAlgorithm)
    applies = {"replay_ratio": off_policy, "train_every": off_policy, "rollout_size": on_policy}
    for key in applies:
        if getattr(algo, key) is not None and not applies[key]:
            raise UsageError(f"algo.{key} does not apply to {algorithm.__name__}. Remove it.")
    if off_policy:
        return off_policy_pace(algo, n)
    return on_policy_pace(algo, n) if on_policy else Pace({})


def off_policy_pace(algo: AlgoSettings, n: int) -> Pace:
    train_freq = algo.train_freq or max(1, _nearest(algo.train_every or 1, n))
    count, unit = train_freq if isinstance(train_freq, tuple) else (train_freq, "step")
    interval = count * n if unit == "step" else None
    if algo.gradient_steps is not None:
        return Pace({"train_freq": train_freq, "gradient_steps": algo.gradient_steps}, interval)
    ratio = Fraction(algo.replay_ratio or 1).limit_denominator(10**9)
    # The nearest whole number is what a saved model goes on with in stock SB3.
    gradient_steps = max(1, round(ratio * interval)) if interval else -1
    return Pace({"train_freq": train_freq, "gradient_steps": gradient_steps}, interval, ratio)


def on_policy_pace(algo: AlgoSettings, n: int) -> Pace:
    if algo.n_steps is not None or algo.rollout_size is None:
        return Pace({}, algo.n_steps * n if algo.n_steps else None)
    share, horizon = _nearest(algo.rollout_size, n), min(algo.min_horizon or 1, algo.rollout_size)
    note = None
    if share < horizon:
        note = (
            f"The rollout grew from {algo.rollout_size:,} to {horizon * n:,} transitions, so that each of "
            f"{n} envs has {horizon} steps to estimate returns from (algo.min_horizon)."
        )
    n_steps = max(share, horizon)
    return Pace({"n_steps": n_steps}, n_steps * n, note=note)


def hold_pace(model: OffPolicyAlgorithm, pace: Pace, train_every: int) -> None:
    """Leaves the model untouched where SB3's own schedule already is the right one."""
    if isinstance(model.replay_buffer, HerReplayBuffer):
        _wait_for_an_episode(model, model.replay_buffer)
    if pace.ratio is None:
        return
    if isinstance(model, SAC | TQC) and model.target_update_interval > 1:
        _count_target_updates_across_calls(model)
    if isinstance(model, DQN | QRDQN) and model.target_update_interval % model.n_envs:
        _QLearningUpdates(model, pace.ratio, train_every)
    elif pace.interval is None or (pace.ratio * pace.interval).denominator > 1:
        _FractionalUpdates(model, pace.ratio)


class _FractionalUpdates:
    """Replaces `train` with one that makes the updates which the last collection earned."""

    def __init__(self, model: Any, ratio: Fraction) -> None:
        self._model, self._ratio, self._train = model, ratio, model.train
        self._collection_start = 0
        call_at_boundaries(model, self._note_start)
        model.train = self.train

    def _note_start(self) -> None:
        self._collection_start = self._model.num_timesteps

    def train(self, gradient_steps: int, batch_size: int) -> None:
        self._train_for(self._collection_start, self._model.num_timesteps, batch_size)

    def _train_for(self, after: int, until: int, batch_size: int) -> None:
        if updates := updates_between(self._ratio, after, until):
            self._train(gradient_steps=updates, batch_size=batch_size)


class _QLearningUpdates(_FractionalUpdates):
    """Also updates the target network where a single env would have: between the updates, if need be.

    SB3 rounds `target_update_interval` down to whole vector steps, and to at least one.
    """

    def __init__(self, model: Any, ratio: Fraction, train_every: int) -> None:
        super().__init__(model, ratio)
        self._train_every = train_every
        model._on_step = self._explore_less

    def _explore_less(self) -> None:
        model = self._model
        model._n_calls += 1
        model.exploration_rate = model.exploration_schedule(model._current_progress_remaining)
        model.logger.record("rollout/exploration_rate", model.exploration_rate)

    def train(self, gradient_steps: int, batch_size: int) -> None:
        model, trained_until = self._model, self._collection_start
        end = model.num_timesteps
        # Several vector steps stand for one burst of updates; a single one may stand for many.
        burst = self._train_every if end - trained_until == model.n_envs else end - trained_until
        for start in range(self._collection_start, end, burst):
            if syncs := multiples_between(model.target_update_interval, start, min(start + burst, end)):
                self._train_for(trained_until, start, batch_size)
                trained_until = start
                self._update_target(1 - (1 - model.tau) ** syncs)
        self._train_for(trained_until, end, batch_size)

    def _update_target(self, tau: float) -> None:
        model = self._model
        name = "q_net" if isinstance(model, DQN) else "quantile_net"
        polyak_update(getattr(model, name).parameters(), getattr(model, f"{name}_target").parameters(), tau)
        polyak_update(model.batch_norm_stats, model.batch_norm_stats_target, 1.0)


def _count_target_updates_across_calls(model: SAC | TQC) -> None:
    """SB3 counts from zero in each call of `train`, so the interval's effect would depend on `env.n`."""
    train = model.train

    def train_one_at_a_time(gradient_steps: int, batch_size: int) -> None:
        tau = model.tau
        for _ in range(gradient_steps):
            model.tau = 0.0 if model._n_updates % model.target_update_interval else tau
            train(gradient_steps=1, batch_size=batch_size)
        model.tau = tau

    vars(model)["train"] = train_one_at_a_time


def _wait_for_an_episode(model: OffPolicyAlgorithm, buffer: HerReplayBuffer) -> None:
    """HER samples from whole episodes, and with many envs the first one ends late."""
    train = model.train

    def train_if_possible(gradient_steps: int, batch_size: int) -> None:
        if buffer.ep_length.any():
            train(gradient_steps=gradient_steps, batch_size=batch_size)

    vars(model)["train"] = train_if_possible
