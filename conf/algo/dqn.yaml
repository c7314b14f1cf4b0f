defaults: [base/q_learning, _self_]

_target_: stable_baselines3.DQN
name: dqn
learning_rate: 1e-4
exploration_fraction: 0.1
exploration_final_eps: 0.05
max_grad_norm: 10
