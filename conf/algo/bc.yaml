# Behavioural cloning of buffer.demonstrations. total_timesteps counts updates.
defaults: [base/common, _self_]

_target_: rlframe.algos.BC
name: bc
learning_rate: 1e-3
batch_size: 256
