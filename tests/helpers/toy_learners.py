"""Callbacks, algorithms, buffers and envs of the kinds that users write with torch."""

import os
import signal
from pathlib import Path

import torch
from stable_baselines3 import SAC
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from toys import Walk


class TorchWalk(Walk):
    def noise(self):
        return torch.randn(self.size).double().numpy()


class ShrinkGamma(BaseCallback):
    """Changes what is learned, from a count of its own."""

    def _on_training_start(self):
        self.episodes = 0
        self.scratch = Path(os.devnull).open("w")  # noqa: SIM115

    def _on_step(self):
        self.episodes += int(self.locals["dones"].sum())
        self.model.gamma = 0.99 - 0.001 * self.episodes
        self.logger.record("mine/episodes", self.episodes)
        return True


class StopAt(BaseCallback):
    def __init__(self, step):
        super().__init__()
        self.step = step

    def _on_step(self):
        return self.num_timesteps < self.step


class SignalAt(BaseCallback):
    """Interrupts its own process at the steps in $SIGNAL_AT, which is no part of the run's identity."""

    def _on_step(self):
        steps = map(int, os.environ.get("SIGNAL_AT", "").split())
        if any(self.num_timesteps - self.model.n_envs < step <= self.num_timesteps for step in steps):
            signal.raise_signal(signal.SIGTERM)
        return True


class ScaleOldRewards(BaseCallback):
    def _on_step(self):
        self.model.replay_buffer.rewards *= 0.99
        return True


class AnnealedSAC(SAC):
    def __init__(self, *args, decay=0.99, **kwargs):
        super().__init__(*args, **kwargs)
        self.decay, self.calls = decay, 0

    def train(self, gradient_steps, batch_size=64):
        self.calls += 1
        self.tau = 0.1 * self.decay**self.calls
        super().train(gradient_steps, batch_size)


class FadingBuffer(ReplayBuffer):
    """Rewrites old rows, so it cannot be saved incrementally."""

    def __init__(self, *args, fade=0.999, **kwargs):
        super().__init__(*args, **kwargs)
        self.fade = fade

    def add(self, *args, **kwargs):
        self.rewards *= self.fade
        super().add(*args, **kwargs)
