"""Three ordinary changes to SAC, written as a user would, for timing code that rlframe has never seen."""

from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.sac.policies import SACPolicy
from torch import nn

import rlframe


class DropoutCritics(SACPolicy):
    """DroQ's critics: dropout and LayerNorm after each hidden layer."""

    def make_critic(self, features_extractor=None):
        critic = super().make_critic(features_extractor)
        for network in critic.q_networks:
            for at in range(len(network) - 2, 0, -2):
                network.insert(
                    at, nn.Sequential(nn.Dropout(0.01), nn.LayerNorm(network[at - 1].out_features))
                )
        return critic


class Encoder(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, features_dim=32)
        self.layers = nn.Sequential(nn.Linear(observation_space.shape[0], 32), nn.ELU())

    def forward(self, observations):
        return self.layers(observations)


class SmoothActor(rlframe.algos.SAC):
    """Penalises the change of the mean action from one state to the next, as CAPS does."""

    def actor_loss(self, batch):
        change = self.actor(batch.next_observations, True) - self.actor(batch.observations, True)
        return super().actor_loss(batch) + 0.1 * change.square().mean()
