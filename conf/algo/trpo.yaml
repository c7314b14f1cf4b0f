defaults: [base/on_policy, base/sde, _self_]

_target_: sb3_contrib.TRPO
name: trpo
learning_rate: 1e-3
batch_size: 128
target_kl: 0.01
cg_max_steps: 15
cg_damping: 0.1
line_search_shrinking_factor: 0.8
line_search_max_iter: 10
n_critic_updates: 10
sub_sampling_factor: 1
rollout_buffer_class: null
rollout_buffer_kwargs: null
