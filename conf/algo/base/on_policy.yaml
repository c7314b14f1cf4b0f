# @package algo
defaults: [common, _self_]

on_policy: true
rollout_size: 2048  # transitions per rollout, over all envs
min_horizon: 16  # the rollout grows rather than give an env fewer steps
gamma: 0.99
gae_lambda: 0.95
normalize_advantage: true
policy_kwargs:
  ortho_init: null

# Derived from rollout_size. If you set it, it keeps SB3's meaning: steps for each env.
n_steps: null
