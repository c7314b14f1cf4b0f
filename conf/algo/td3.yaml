defaults: [base/continuous, _self_]

_target_: stable_baselines3.TD3
name: td3
learning_rate: 1e-3
tau: 0.005
policy_delay: 2
target_policy_noise: 0.2
target_noise_clip: 0.5
