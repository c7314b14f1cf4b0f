defaults: [base/on_policy, base/sde, _self_]

_target_: stable_baselines3.A2C
name: a2c
rollout_size: 5
min_horizon: 5
learning_rate: 7e-4
gae_lambda: 1.0
normalize_advantage: false
ent_coef: 0.0
vf_coef: 0.5
max_grad_norm: 0.5
use_rms_prop: true
rms_prop_eps: 1e-5
rollout_buffer_class: null
rollout_buffer_kwargs: null
