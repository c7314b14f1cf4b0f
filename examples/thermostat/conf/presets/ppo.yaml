thermostat.Thermostat:
  total_timesteps: 8_000
  rollout_size: 400
  batch_size: 100
  learning_rate: 3e-3
  gamma: 0.9
  callbacks: {eval: {every: 800}}
