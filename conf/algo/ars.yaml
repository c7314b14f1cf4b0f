defaults: [base/common, _self_]

_target_: sb3_contrib.ARS
name: ars
on_policy: true
learning_rate: 0.02
delta_std: 0.05
n_delta: 8
n_top: null
zero_policy: true
alive_bonus_offset: 0
n_eval_episodes: 1
