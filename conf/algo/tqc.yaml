defaults: [base/continuous, base/sde, _self_]

_target_: sb3_contrib.TQC
name: tqc
learning_rate: 3e-4
tau: 0.005
target_update_interval: 1  # updates
top_quantiles_to_drop_per_net: 2
policy_delay: null  # updates of the critics for each one of the actor; null is 1
ent_coef: auto
target_entropy: auto
use_sde_at_warmup: false
policy_kwargs:
  n_quantiles: null
