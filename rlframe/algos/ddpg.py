"""Deep Deterministic Policy Gradient (Lillicrap et al., 2016)."""

import stable_baselines3 as sb3

from rlframe.algos.td3 import TD3


class DDPG(TD3, sb3.DDPG):
    """SB3's constructor makes this TD3 with one critic, no policy delay and no target policy smoothing."""
