# From RL Zoo's tuned hyperparameters, with replay_ratio = gradient_steps / train_freq.
CartPole-v1:
  total_timesteps: 50_000
  buffer: {size: 100_000}
  replay_ratio: 0.5
  train_every: 256
  learning_starts: 1_000
  batch_size: 64
  learning_rate: 2.3e-3
  target_update_interval: 10
  exploration_fraction: 0.16
  exploration_final_eps: 0.04
  policy_kwargs: {net_arch: [256, 256]}
  callbacks: {eval: {every: 2_000, episodes: 20}}
