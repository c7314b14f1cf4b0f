defaults: [base/continuous, _self_]

_target_: stable_baselines3.DDPG
name: ddpg
learning_rate: 1e-3
tau: 0.005
