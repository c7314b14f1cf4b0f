Pendulum-v1:
  total_timesteps: 20_000
  replay_ratio: 0.25
  learning_starts: 1_000
  learning_rate: 3e-3
  gamma: 0.98
  tau: 0.02
  policy_kwargs: {net_arch: [64, 64]}
  callbacks: {eval: {every: 2_000}}
