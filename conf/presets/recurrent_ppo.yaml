# From RL Zoo's tuned hyperparameters (ppo_lstm), with rollout_size = n_steps x n_envs.
Acrobot-v1:
  total_timesteps: 1_000_000
  env: {n: 16, normalize: true}
  rollout_size: 4096
  n_epochs: 4
  gae_lambda: 0.94
  callbacks: {eval: {every: 50_000}, checkpoint: {every: 100_000}}

BipedalWalker-v3:
  total_timesteps: 5_000_000
  env: {n: 32, normalize: true}
  rollout_size: 8192
  batch_size: 256
  clip_range: 0.18
  gamma: 0.999
  policy_kwargs: {net_arch: {pi: [64], vf: [64]}, activation_fn: relu, ortho_init: false, lstm_hidden_size: 64}
  callbacks: {eval: {every: 250_000}, checkpoint: {every: 500_000}}
