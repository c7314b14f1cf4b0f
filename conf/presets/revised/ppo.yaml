# With preset=revised, an entry here takes the place of the one in ../ppo.yaml.

# SB3's defaults, normalised. With RL Zoo's gamma of 0.999, the hopper learns to stand still.
Hopper-v5:
  total_timesteps: 1_000_000
  env: {n: 8, normalize: true}
  rollout_size: 2048
  learning_rate: lin_3e-4
  callbacks: {eval: {every: 50_000}, checkpoint: {every: 100_000}}
