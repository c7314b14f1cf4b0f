defaults: [base/q_learning, _self_]

_target_: rlframe.algos.Rainbow
name: rainbow

# The six parts. To switch off the last two, set algo.n_steps=1 and buffer.prioritized=false.
double: true
dueling: true
noisy: true
categorical: true
n_steps: 3
prioritized_by_default: true

learning_rate: 5e-4
learning_starts: 1_000
target_update_interval: 1_000  # transitions
max_grad_norm: 10
exploration_fraction: 0.1  # epsilon-greedy exploration applies only with noisy=false
exploration_final_eps: 0.05
policy_kwargs:
  n_atoms: 51
  v_min: -10  # the atoms must cover the discounted returns
  v_max: 10
  noise_std_init: 0.5
