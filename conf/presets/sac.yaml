Pendulum-v1:
  total_timesteps: 20_000
  replay_ratio: 0.25
  learning_starts: 1_000
  learning_rate: 3e-3
  gamma: 0.98
  tau: 0.02
  policy_kwargs: {net_arch: [64, 64]}
  callbacks: {eval: {every: 2_000}}

MountainCarContinuous-v0:
  total_timesteps: 50_000
  buffer: {size: 50_000}
  train_every: 32
  learning_starts: 0
  batch_size: 512
  ent_coef: 0.1
  gamma: 0.9999
  tau: 0.01
  use_sde: true
  policy_kwargs: {net_arch: [64, 64], log_std_init: -3.67, use_expln: true}
  callbacks: {eval: {every: 5_000}}
