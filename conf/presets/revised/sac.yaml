# With preset=revised, an entry here takes the place of the one in ../sac.yaml.

# SB3's defaults start slowly. These were compared with them over the first 100,000 steps only.
HalfCheetah-v5: &quicker
  total_timesteps: 1_000_000
  learning_starts: 5_000
  learning_rate: 1e-3
  callbacks: {eval: {every: 25_000}, checkpoint: {every: 50_000}}

Hopper-v5: {<<: *quicker, batch_size: 128}
