# Pendulum-v1 is rlframe's own setting. The rest are RL Zoo's tuned hyperparameters, with MuJoCo's v4 as v5.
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

MountainCarContinuous-v0:
  total_timesteps: 300_000
  action_noise: {type: ornstein_uhlenbeck, sigma: 0.5}
  callbacks: &long {eval: {every: 25_000}, checkpoint: {every: 50_000}}

HalfCheetah-v5: &mujoco
  total_timesteps: 1_000_000
  learning_starts: 10_000
  action_noise: {type: normal, sigma: 0.1}
  callbacks: *long

Ant-v5: *mujoco
Hopper-v5: *mujoco
Walker2d-v5: *mujoco
Swimmer-v5: {<<: *mujoco, gamma: 0.9999}
Humanoid-v5: {<<: *mujoco, total_timesteps: 2_000_000}

BipedalWalker-v3: &walker {<<: *mujoco, buffer: {size: 200_000}, gamma: 0.98}
LunarLanderContinuous-v3: {<<: *walker, total_timesteps: 300_000}

BipedalWalkerHardcore-v3:
  <<: *mujoco
  total_timesteps: 10_000_000
  learning_rate: lin_7e-4
  callbacks: {eval: {every: 100_000}, checkpoint: {every: 100_000}}
