"""Callbacks, algorithms, buffers and envs of the kinds that users write with torch."""

import os
import signal
from pathlib import Path

import numpy as np
import torch
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, FlattenExtractor
from stable_baselines3.common.vec_env import VecEnvWrapper
from toys import Curriculum, Walk


class TorchWalk(Walk):
    def noise(self):
        return torch.randn(self.size).double().numpy()


def caps_while_frozen(layer):
    return lambda _, inputs, out: out / 2 if not layer.weight.requires_grad and out.mean() > 0 else None


class FreezeForAWhile(BaseCallback):
    """Also takes a run off the fast engine and back onto it, with a hook that branches on data."""

    def _on_training_start(self):
        self.model.critic.qf1.register_forward_hook(caps_while_frozen(self.model.critic.qf0[0]))

    def _on_step(self):
        if self.num_timesteps in (120, 300):
            self.model.critic.qf0[0].requires_grad_(self.num_timesteps == 300)
        return True


class NewStd(BaseCallback):
    def _on_training_start(self):
        self.model.policy.log_std = torch.nn.Parameter(torch.full_like(self.model.policy.log_std, -5.0))

    def _on_step(self):
        return True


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


class Unsaveable(BaseCallback):
    def _on_training_start(self):
        self.rates = (0.99**step for step in range(10**6))

    def _on_step(self):
        self.model.gamma = next(self.rates)
        return True


class Unfreeze(BaseCallback):
    def _on_training_start(self):
        self.model.policy.mlp_extractor.policy_net.requires_grad_(False)

    def _on_step(self):
        if self.num_timesteps >= 60:
            self.model.policy.mlp_extractor.policy_net.requires_grad_(True)
        return True


class LazyCuriosity(BaseCallback):
    """Makes its network, optimiser and schedule at first use."""

    network = None

    def _on_step(self):
        return True

    def _on_rollout_end(self):
        buffer = self.model.rollout_buffer
        seen = torch.tensor(buffer.observations)
        if self.network is None:
            self.network = torch.nn.Linear(seen.shape[-1], 1)
            self.optimizer = torch.optim.Adam(self.network.parameters(), 1e-2)
            self.schedule = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda epoch: 0.9**epoch)
        surprise = (self.network(seen)[..., 0] - seen.sum(-1)) ** 2
        self.optimizer.zero_grad()
        surprise.mean().backward()
        self.optimizer.step()
        self.schedule.step()
        buffer.advantages += surprise.detach().numpy()


class RunningNorm(BaseFeaturesExtractor):
    """Its statistics are a plain attribute, and move in evaluation too."""

    def __init__(self, space):
        super().__init__(space, space.shape[0])
        self.statistics = RunningMeanStd(shape=space.shape)

    def forward(self, observations):
        self.statistics.update(observations.numpy())
        return (observations - torch.tensor(self.statistics.mean)).float()


class NewHead(BaseCallback):
    """Replaces a layer and the optimiser, and holds on to one of the optimiser's groups."""

    def _on_training_start(self):
        self.group = self.model.policy.optimizer.param_groups[0]

    def _on_step(self):
        policy = self.model.policy
        if self.n_calls == 70:
            policy.value_net = torch.nn.Linear(policy.value_net.in_features, 1)
            policy.optimizer = torch.optim.Adam(policy.parameters(), 1e-3)
            self.group = policy.optimizer.param_groups[0]
        self.group["eps"] = 1e-5 * self.n_calls
        return True


EPISODES = {"seen": 0}


class CountsInTheModule(BaseCallback):
    def _on_step(self):
        EPISODES["seen"] += int(self.locals["dones"].sum())
        self.model.gamma = 0.99 - 0.001 * EPISODES["seen"]
        return True


class Teacher(BaseCallback):
    """Changes its env in every way: by calls, through an object that both hold, and on the class."""

    def _on_step(self):
        if self.n_calls % 25 == 0:
            self.level = self.training_env.env_method("raise_level", by=2)[0]
            self.training_env.set_attr("level", self.level - 1, indices=0)
        if self.n_calls == 5:
            self.goal = [0.1]
            self.training_env.set_attr("goal", self.goal)
        if self.n_calls == 130:
            self.goal[0] += 1
            Curriculum.wind += 0.5
        return True


class CountsInTheEnvironment(BaseCallback):
    """Keeps state where no checkpoint can see it."""

    def _on_step(self):
        os.environ["CALLS"] = str(calls := int(os.environ.get("CALLS", 0)) + 1)
        self.model.policy.optimizer.param_groups[0]["eps"] = 1e-5 * calls
        return True


class ReachesIn(BaseCallback):
    """Changes its envs with no call that a journal could record, and counts in large numbers."""

    operations = 0

    def _on_step(self):
        self.operations += 10**11
        for env in self.training_env.get_attr("unwrapped"):
            env.level = self.operations // 10**12
        return True

    def state_dict(self):
        return None

    def load_state_dict(self, state):
        pass


class HalvesGradients(BaseCallback):
    def _on_step(self):
        if self.n_calls == 20:
            self.model.policy.action_net.weight.register_hook(lambda gradient: gradient * 0.5 + 0.01)
        return True


class AnnealedBuffer(ReplayBuffer):
    samples = 0

    def sample(self, batch_size, env=None):
        AnnealedBuffer.samples += 1
        batch = super().sample(batch_size, env)
        return batch._replace(rewards=batch.rewards * 0.99**AnnealedBuffer.samples)


class Prioritised(ReplayBuffer):
    """Its rows are saved as they come, and its priorities whole."""

    row_attributes = ("serials",)

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.serials, self.added = np.zeros((self.buffer_size, self.n_envs), np.int64), 0
        self.priorities = np.zeros(self.buffer_size)

    def add(self, *args, **kwargs):
        self.serials[self.pos], self.priorities[self.pos] = self.added, 1
        self.added += 1
        super().add(*args, **kwargs)

    def sample(self, batch_size, env=None):
        weights = self.priorities * (1 + self.serials[:, 0] % 3)
        rows = np.random.choice(self.buffer_size, batch_size, p=weights / weights.sum())
        self.priorities[rows] *= 0.5
        return self._get_samples(rows, env)


class SavesItsBuffer(BaseCallback):
    def _on_step(self):
        return True

    def _on_training_end(self):
        self.model.save_replay_buffer("buffer.pkl")


class Doubling(VecEnvWrapper):
    def reset(self):
        return 2 * self.venv.reset()

    def step_wait(self):
        observations, *rest = self.venv.step_wait()
        return 2 * observations, *rest


class Branching(FlattenExtractor):
    def forward(self, observations):
        return observations if observations.abs().sum() == 0 else -5 * observations


class SharesWeights(BaseCallback):
    """As sending them to another process does."""

    def _on_step(self):
        if self.num_timesteps == 120:
            self.model.policy.share_memory()
        return True


class Flipping(VecEnvWrapper):
    def reset(self):
        return self.venv.reset()

    def step_async(self, actions):
        self.venv.step_async(-actions)

    def step_wait(self):
        return self.venv.step_wait()


class ReloadsItsBuffer(BaseCallback):
    def _on_step(self):
        return True

    def _on_rollout_end(self):
        if self.num_timesteps == 30:
            self.model.save_replay_buffer("buffer.pkl")
            self.model.load_replay_buffer("buffer.pkl")


class SavesItself(ReplayBuffer):
    def state_dict(self):
        names = "observations next_observations actions rewards dones timeouts pos full"
        return {name: getattr(self, name) for name in names.split()}

    def load_state_dict(self, state):
        vars(self).update(state)


class SpreadsReturn(BaseCallback):
    """Rewrites rows that a checkpoint has saved already."""

    def _on_step(self):
        if self.locals["dones"][0]:
            buffer = self.model.replay_buffer
            rows = np.arange(buffer.pos - 16, buffer.pos) % buffer.buffer_size
            buffer.rewards[rows, 0] = buffer.rewards[rows, 0].mean()
        return True


class ReadsLastLocals(BaseCallback):
    def _on_step(self):
        return True

    def _on_rollout_start(self):
        if self.num_timesteps:
            assert self.locals["new_obs"] is self.model._last_obs
            self.model.ent_coef = 0.1 * abs(float(self.locals["rewards"].mean()))
            self.locals["rollout_buffer"].gae_lambda *= 0.99


class ReusesRollouts(PPO):
    """Trains on each rollout once more before it collects the next."""

    def collect_rollouts(self, *args, **kwargs):
        if self.rollout_buffer.full:
            self.train()
        return super().collect_rollouts(*args, **kwargs)


class LateSpectralNorm(BaseCallback):
    def _on_step(self):
        if self.num_timesteps == 99:
            torch.nn.utils.parametrizations.spectral_norm(self.model.policy.mlp_extractor.value_net[0])
        return True


class LambdaOnItself(BaseCallback):
    """Gives the model a function through which pickle reaches the whole run."""

    rate = 1e-3

    def _on_training_start(self):
        self.model.lr_schedule = lambda _: self.rate

    def _on_step(self):
        self.rate *= 0.99
        return True
