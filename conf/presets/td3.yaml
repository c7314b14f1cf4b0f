Pendulum-v1:
  total_timesteps: 20_000
  replay_ratio: 0.5
  learning_starts: 2_000
  learning_rate: 3e-3
  gamma: 0.98
  tau: 0.02
  action_noise: {type: normal, sigma: 0.1}
  policy_kwargs: {net_arch: [64, 64]}
  callbacks: {eval: {every: 2_000}}
