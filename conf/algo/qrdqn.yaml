defaults: [base/q_learning, _self_]

_target_: sb3_contrib.QRDQN
name: qrdqn
learning_rate: 5e-5
exploration_fraction: 0.005
exploration_final_eps: 0.01
max_grad_norm: null
policy_kwargs:
  n_quantiles: null
