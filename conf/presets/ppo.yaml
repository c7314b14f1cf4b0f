# From RL Zoo's tuned hyperparameters, with rollout_size = n_steps x n_envs.
Pendulum-v1:
  total_timesteps: 100_000
  env: {n: 4}
  rollout_size: 4096
  learning_rate: 1e-3
  gamma: 0.9
  use_sde: true
  sde_sample_freq: 4

CartPole-v1:
  total_timesteps: 100_000
  env: {n: 8}
  rollout_size: 256
  batch_size: 256
  n_epochs: 20
  learning_rate: lin_1e-3
  clip_range: lin_0.2
  gamma: 0.98
  gae_lambda: 0.8

LunarLander-v3:
  total_timesteps: 1_000_000
  env: {n: 16}
  rollout_size: 16_384
  n_epochs: 4
  gamma: 0.999
  gae_lambda: 0.98
  ent_coef: 0.01
  callbacks: {eval: {every: 50_000}, checkpoint: {every: 100_000}}
