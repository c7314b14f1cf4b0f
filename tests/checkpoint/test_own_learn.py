"""What a user's `learn` keeps in its local variables is in no checkpoint, so its resume is never exact."""

import pytest
from cases import INTERRUPTIBLE, PPO, WALK
from comparing import differences, status
from stable_baselines3 import PPO as StockPPO
from stable_baselines3.common.callbacks import ConvertCallback

from rlframe.errors import RlframeError
from rlframe.runs.status import Status


class Phasic(StockPPO):
    """Its rare second update comes too late for any digest to show that the count was lost."""

    def learn(self, total_timesteps, callback=None, **_):
        total_timesteps, callback = self._setup_learn(total_timesteps, callback)
        callback.on_training_start(locals(), globals())
        iteration = 0
        while self.num_timesteps < total_timesteps:
            self.collect_rollouts(self.env, callback, self.rollout_buffer, self.n_steps)
            iteration += 1
            for _ in range(1 + (iteration % 8 == 0)):
                self.train()
        return self


class TwoPhases(StockPPO):
    def learn(self, total_timesteps, callback=None, **_):
        super().learn(96, callback, log_interval=None)
        self.ent_coef += 0.1
        return super().learn(total_timesteps - 96, callback, log_interval=None, reset_num_timesteps=False)


class AddsCallback(StockPPO):
    def learn(self, total_timesteps, callback=None, **options):
        return super().learn(total_timesteps, [callback, ConvertCallback(lambda *_: True)], **options)


class PassesOn(StockPPO):
    def learn(self, *args, **options):
        self.ent_coef = 0.1
        return super().learn(*args, **options)


class NeverStarts(StockPPO):
    def learn(self, *args, **options):
        return self


def case(name):
    return [*PPO, *WALK, INTERRUPTIBLE, f"algo._target_={__name__}.{name}"]


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("Phasic", "the local variables of Phasic.learn"),
        ("TwoPhases", "how often TwoPhases.learn has called SB3's"),
        ("AddsCallback", "the ConvertCallback that AddsCallback.learn adds"),
    ],
)
@pytest.mark.slow
def test_state_in_learn_is_named_in_advance_and_after_a_resume(name, reason, interrupt, train, capsys):
    assert status(interrupt(150, *case(name)))["exact"]
    assert capsys.readouterr().err.count(f"No checkpoint can hold {reason}") == 1
    assert status(train(*case(name)))["inexact_reasons"] == [f"{reason} could not be saved"]


@pytest.mark.slow
def test_a_learn_that_only_calls_sb3s_resumes_exactly(interrupt, train):
    interrupt(150, *case("PassesOn"))
    run = train(*case("PassesOn"))
    assert status(run)["exact"] and differences(run, train(*case("PassesOn"), out="undisturbed")) == []


def test_a_learn_that_never_starts_its_callbacks_is_told_so(train):
    with pytest.raises(RlframeError, match=r"NeverStarts\.learn never called callback\.on_training_start"):
        train(*case("NeverStarts"))


def test_that_error_is_recorded_after_a_kill_too(interrupt, train, monkeypatch):
    run = interrupt(150, *case("PassesOn"))
    killed = Status.read(run / "status.json")
    killed.mark_running()
    killed.write(run / "status.json")
    monkeypatch.setattr(PassesOn, "learn", NeverStarts.learn)
    with pytest.raises(RlframeError, match="never called"):
        train(*case("PassesOn"))
    assert status(run)["state"] == "failed"
